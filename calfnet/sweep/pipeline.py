"""The sweep: dense training, the search among sparsity and pruning trials, and the finalists."""

import itertools
import math
import random
import time
from dataclasses import asdict, replace
from functools import partial

from calfnet.deploy.latency import device_name
from calfnet.deploy.profiling import load_profile, local_profile
from calfnet.deploy.runtimes import require_runtime
from calfnet.errors import CalfnetError
from calfnet.hardware import on_cpu
from calfnet.models.architectures import is_architecture
from calfnet.models.provenance import unseen
from calfnet.models.weights import weights_digest, weights_file
from calfnet.progress import say
from calfnet.pruning.profile import Profile
from calfnet.pruning.settings import NOTHING
from calfnet.services.resources import Cluster, Share, require_on_workers
from calfnet.store.starting import starting_model
from calfnet.sweep.finalists import conclude
from calfnet.sweep.loading import dataset_of
from calfnet.sweep.opening import open_sweep
from calfnet.sweep.recipe import FEWEST_TRIALS, Range, Recipe
from calfnet.sweep.records import Output, Sweep, Trial
from calfnet.sweep.run_logger import OUT_OF_MEMORY, OUT_OF_TIME, RunLogger
from calfnet.sweep.runner import Work, is_past, run_trials
from calfnet.sweep.search import PruningSearch, reason_to_stop
from calfnet.sweep.selection import accuracy
from calfnet.sweep.space import Space, plan_space, suffix_of
from calfnet.sweep.stages import Context, dense_trial, loaded, pruning_trial
from calfnet.sweep.study import new_database, open_study


def run_sweep(recipe: Recipe) -> Sweep:
    """Run a recipe, or go on with it: no stage that the store holds is computed again."""
    deadline = time.monotonic() + 60 * (recipe.max_minutes or math.inf)
    dataset, goal = dataset_of(recipe), recipe.best
    require_runtime(goal.runtime, goal.shipped_precision)
    start = starting_model(
        recipe.model, recipe.weights, dataset.classes, recipe.imgsz, recipe.dense.seed
    )
    dataset = unseen(dataset, start)
    if not is_architecture(recipe.model):
        recipe = replace(recipe, dense=replace(recipe.dense, epochs=0))
    given = load_profile(goal.profile) if goal.profile else None
    origin = {"model": start.architecture, "imgsz": start.imgsz, "start": weights_digest(start)}
    logger, cluster = open_sweep(
        "sweep", recipe, dataset, origin | {"profile": given and given.rates}
    )
    with logger.closing():
        sweep = logger.sweep
        profile = _profile(sweep, given)
        with on_cpu():
            space = plan_space(start, recipe, profile)
        if goal.shipped_precision == "int8" and goal.runtime != "onnx":
            require_on_workers(partial(require_runtime, goal.runtime, "int8"))
        context = Context(
            cache=logger.cache, dataset=sweep.dataset, recipe=recipe, profile=profile, space=space
        )
        sweep.starts = [logger.cache.add_weights(weights_file(start))]
        dense = _train_dense(context, cluster, logger)
        context = replace(context, dense=Output(weights=dense.weights, metrics=dense.metrics))
        cluster = cluster.packed(partial(loaded, context, dense.weights), recipe.finetune)
        search(partial(pruning_trial, context), space, recipe, cluster, logger, deadline)
        logger.cache.drop_old_checkpoints()
        if {trial.state for trial in sweep.pruned} == {"failed"}:
            raise CalfnetError(f"no trial could be run: {sweep.trials[-1].reason}")
        conclude(logger, dataset)
    return sweep


def search(
    work: Work,
    space: Space,
    recipe: Recipe,
    cluster: Cluster,
    logger: RunLogger,
    deadline: float = math.inf,
) -> None:
    """Let Optuna draw trials until it has had its number, or none is left that could win."""
    sweep, settings = logger.sweep, recipe.search
    sweep.space = {
        k: [asdict(o) if isinstance(o, Range) else o for o in v] for k, v in space.options.items()
    }
    share = cluster.share(min(space.size, settings.trials or math.inf))

    stop = partial(reason_to_stop, sweep=sweep, recipe=recipe)
    while True:
        searcher = PruningSearch(
            sweep, space, recipe, partial(cluster.capacity, share), new_database(sweep)
        )
        if searcher.open_point():
            run_trials(work, searcher, share, logger, stop, deadline)
        crowded = [trial for trial in sweep.trials if trial.reason.startswith(OUT_OF_MEMORY)]
        if not (crowded and 0 < share.gpus < 1):
            break
        say("Trials that ran out of memory on a share of a GPU run again on a whole one.")
        share = Share(share.cpus, 1)
        for trial in crowded:
            trial.state, trial.reason = "waiting", ""
    reason = OUT_OF_TIME if is_past(deadline) else "its parent failed"
    if unfinished := [trial for trial in sweep.trials if trial.state in ("waiting", "running")]:
        for trial in unfinished:
            logger.end(trial, "stopped" if reason == OUT_OF_TIME else "failed", reason)
        open_study(sweep, new_database(sweep))


def _profile(sweep: Sweep, given: Profile | None) -> Profile | None:
    """A sweep keeps the profile that it began with, whichever machine it goes on from."""
    goal = sweep.goal
    if not (goal.is_timed or given):
        return None
    if not sweep.profile:
        sweep.profile = asdict(
            given or local_profile(goal.runtime, goal.shipped_precision, goal.threads)
        )
        # Times taken here say little about another device.
        if given and given.device != device_name(goal.runtime) and goal.objective == "latency":
            sweep.cost = "predicted_ms"
    return Profile(**sweep.profile)


def _train_dense(context: Context, cluster: Cluster, logger: RunLogger) -> Trial:
    """If dense settings are searched, several models are trained and the most accurate is kept."""
    sweep, recipe = logger.sweep, context.recipe
    work, workers = partial(dense_trial, context), recipe.resources.dense_gpus or 1
    own = {
        "sp": 1.0,
        "sr": 0.0,
        "drop": NOTHING,
        "activation": "same",
        "imgsz": context.space.imgsz,
    }

    def config(name: str, point: dict) -> dict:
        trial = sweep.begin(name, "dense", own | point)
        return {} if trial.weights else trial.settings | {"name": name, "start": sweep.starts[0]}

    chosen = {}
    if searched := {k: v for k, v in recipe.search.settings.items() if k.startswith("dense.")}:
        rng, count = (
            random.Random(recipe.dense.seed),
            max(FEWEST_TRIALS, cluster.capacity(cluster.share(math.inf))),
        )
        points = itertools.chain.from_iterable(Space(searched).points(rng) for _ in range(count))
        named = {
            f"dense{suffix_of(point, 'dense.')}": point for point in itertools.islice(points, count)
        }
        configs = [each for name, point in named.items() if (each := config(name, point))]
        run_trials(work, configs, cluster.share(len(named)), logger)
        if finished := [trial for trial in sweep.trials if trial.name in named and trial.weights]:
            chosen, workers = max(finished, key=accuracy).settings, 1
    if todo := config("dense", chosen):
        if not recipe.dense.epochs:  # Scoring a trained model takes less than starting a worker.
            with on_cpu():
                work(todo, logger.record)
        elif workers == 1 or not cluster.train_in_parallel(
            partial(work, todo), workers, logger.record
        ):
            run_trials(work, [todo], cluster.share(1), logger)
    dense = sweep.begin("dense", "dense", own)
    if not dense.weights:
        raise CalfnetError(f"dense training failed: {dense.reason}")
    return dense

"""The sweep: dense training, the search among sparsity and pruning trials, and the finalists."""

import math
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from calfnet.data.dataset import Dataset, fingerprint
from calfnet.deploy.latency import device_name
from calfnet.deploy.profiling import load_profile, local_profile
from calfnet.deploy.runtimes import require_runtime
from calfnet.errors import CalfnetError
from calfnet.hardware import on_cpu
from calfnet.labelling.footage import frames_to_learn_from
from calfnet.models.architectures import is_architecture
from calfnet.models.detector import Detector, is_pruned
from calfnet.models.provenance import new_images, unseen
from calfnet.models.weights import weights_digest, weights_file
from calfnet.progress import say
from calfnet.pruning.profile import Profile
from calfnet.services.resources import Cluster, Share, require_on_workers
from calfnet.store.starting import named_teacher, starting_model
from calfnet.sweep.dense import train_dense, with_footage
from calfnet.sweep.finalists import conclude
from calfnet.sweep.loading import dataset_of
from calfnet.sweep.opening import open_sweep
from calfnet.sweep.recipe import Range, Recipe
from calfnet.sweep.records import Output, Sweep
from calfnet.sweep.run_logger import OUT_OF_MEMORY, OUT_OF_TIME, RunLogger
from calfnet.sweep.runner import Work, is_past, run_trials
from calfnet.sweep.search import PruningSearch, reason_to_stop
from calfnet.sweep.space import Space, plan_space
from calfnet.sweep.stages import Context, loaded, pruning_trial
from calfnet.sweep.study import new_database, open_study
from calfnet.training.settings import ADAPTING

DEFAULT_SP = Range(2, 30)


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
        recipe = _for_trained(recipe, start, dataset)
    given = load_profile(goal.profile) if goal.profile else None
    origin: dict[str, Any] = {
        "model": start.architecture,
        "imgsz": start.imgsz,
        "start": weights_digest(start),
    }
    teacher = named_teacher(recipe.teacher, recipe.classes, dataset.classes)
    footage = frames_to_learn_from(list(map(Path, recipe.footage))) if recipe.footage else []
    if footage:
        origin["footage"] = fingerprint(footage), teacher and (teacher.identity, teacher.sources)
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
        sweep.starts = [weights := logger.cache.add_weights(weights_file(start))]
        if footage:
            weights, context = with_footage(footage, teacher, context, weights, cluster, logger)
        dense = train_dense(context, weights, cluster, logger)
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


def _for_trained(recipe: Recipe, model: Detector, dataset: Dataset) -> Recipe:
    """It trains again only if the data is new to it, and a pruned one need not be cut again."""
    if new := new_images(dataset, model):
        say(f"The model has not seen {len(new)} of the training images, so it trains on first.")
    rate = min(recipe.dense.learning_rate, ADAPTING.learning_rate)
    dense = replace(recipe.dense, learning_rate=rate)
    sp = recipe.search.sp
    if sp == (DEFAULT_SP,) and is_pruned(model):
        sp = (replace(DEFAULT_SP, low=1.0),)
    return replace(
        recipe,
        dense=dense if new or recipe.footage else replace(dense, epochs=0),
        search=replace(recipe.search, sp=sp),
    )

"""The sweep's first step: the unpruned model, whose scores set the margins."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from calfnet.data.dataset import Dataset, Sample
from calfnet.errors import CalfnetError
from calfnet.hardware import on_cpu
from calfnet.labelling.self_training import learn_from
from calfnet.labelling.teacher import Teacher
from calfnet.models.detector import Detector
from calfnet.models.weights import load_detector, weights_file
from calfnet.pruning.settings import NOTHING
from calfnet.services.resources import Cluster
from calfnet.services.tasks import map_on_ray
from calfnet.store.datasets import import_dataset
from calfnet.sweep.recipe import FEWEST_TRIALS
from calfnet.sweep.records import Point, Trial
from calfnet.sweep.run_logger import RunLogger
from calfnet.sweep.runner import run_trials
from calfnet.sweep.selection import accuracy
from calfnet.sweep.space import Space, suffix_of
from calfnet.sweep.stages import Context, dense_trial, loaded
from calfnet.training.settings import Training

UNPRUNED = {"sp": 1.0, "sr": 0.0, "drop": NOTHING, "activation": "same"}


def train_dense(context: Context, start: str, cluster: Cluster, logger: RunLogger) -> Trial:
    """If dense settings are searched, several models are trained and the most accurate is kept."""
    recipe, chosen = context.recipe, dict[str, object]()
    if searched := {k: v for k, v in recipe.search.settings.items() if k.startswith("dense.")}:
        rng = random.Random(recipe.dense.seed)
        count = max(FEWEST_TRIALS, cluster.capacity(cluster.share(math.inf)))
        rounds = itertools.chain.from_iterable(Space(searched).points(rng) for _ in range(count))
        points = {f"dense{suffix_of(p, 'dense.')}": p for p in itertools.islice(rounds, count)}
        chosen = max(_train(points, context, start, cluster, logger), key=accuracy).settings
    return _train({"dense": chosen}, context, start, cluster, logger, alone=not searched)[0]


def with_footage(
    footage: Sequence[Sample],
    teacher: Teacher | None,
    context: Context,
    start: str,
    cluster: Cluster,
    logger: RunLogger,
) -> tuple[str, Context]:
    """The weights to go on from, and a context whose dataset holds the footage, model-labelled."""
    cache, recipe = context.cache, context.recipe

    def train(name: str, model: Detector, data: Dataset, settings: Training) -> Detector:
        version, weights = import_dataset(cache.store, data), cache.add_weights(weights_file(model))
        own = replace(context, dataset=version, recipe=replace(recipe, dense=settings))
        return load_detector(
            cache.weights(_train({name: {}}, own, weights, cluster, logger)[0].weights)
        )

    model, data = loaded(context, start)
    spread = partial(map_on_ray, gpu=recipe.resources.gpus != 0)
    model, data = learn_from(footage, data, model, recipe.dense, train, teacher, spread)
    version = import_dataset(cache.store, data)
    return cache.add_weights(weights_file(model)), replace(context, dataset=version)


def _train(
    points: dict[str, Point],
    context: Context,
    start: str,
    cluster: Cluster,
    logger: RunLogger,
    alone: bool = False,
) -> list[Trial]:
    """The trials of these names that finish. One that runs `alone` may take several GPUs."""
    own = UNPRUNED | {"imgsz": context.space.imgsz}
    trials = [logger.sweep.begin(name, "dense", own | point) for name, point in points.items()]
    configs = [t.settings | {"name": t.name, "start": start} for t in trials if not t.weights]
    work, workers = partial(dense_trial, context), context.recipe.resources.dense_gpus or 1
    if configs and alone and not context.recipe.dense.epochs:
        with on_cpu():  # Scoring a trained model takes less than starting a worker.
            work(configs[0], logger.record)
    elif not (
        configs
        and alone
        and workers > 1
        and cluster.train_in_parallel(partial(work, configs[0]), workers, logger.record)
    ):
        run_trials(work, configs, cluster.share(len(trials)), logger)
    if not (finished := [trial for trial in trials if trial.weights]):
        raise CalfnetError(f"{trials[0].name} training failed: {trials[0].reason}")
    return finished

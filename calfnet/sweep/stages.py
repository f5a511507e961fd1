"""What a trial computes on its worker, as stages that are each stored under a hash."""

import functools
import hashlib
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import distributed

from calfnet.data.dataset import Dataset
from calfnet.data.letterbox import input_shape
from calfnet.deploy.shipping import ship
from calfnet.evaluation.margins import flat_scores
from calfnet.evaluation.predictor import torch_predictor
from calfnet.hardware import best_device, fastest_dtype
from calfnet.models.detector import Detector, size_of
from calfnet.models.weights import load_detector, weights_file
from calfnet.pruning.activation import with_activation
from calfnet.pruning.group_penalty import group_sparsity
from calfnet.pruning.profile import Profile
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import NOTHING, Cut
from calfnet.store.checkpoints import stored_checkpoints
from calfnet.store.datasets import stage_dataset
from calfnet.sweep.cache import StageCache
from calfnet.sweep.recipe import Recipe, ends
from calfnet.sweep.records import Metrics, Output, Point, Progress
from calfnet.sweep.space import SP_STEP, Space, is_grouped
from calfnet.training.fine_tuning import fine_tune
from calfnet.training.loop import fitness, train
from calfnet.training.settings import Training
from calfnet.training.sparsity import Sparsity, near_zero_share, scale_histogram

# Raise this when a change to the code changes what a stage gives for the same settings.
STAGE_VERSION = 2
# Sparsity training goes on for as long as doubling it adds this much to a cut's fitness.
LEAST_GAIN = 0.01

Report = Callable[[Progress], None]


@dataclass(frozen=True, kw_only=True)
class Context:
    """What all of a sweep's trials share."""

    cache: StageCache
    dataset: str
    recipe: Recipe
    profile: Profile | None = None
    space: Space = Space({})  # noqa: RUF009
    dense: Output | None = None


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Change or cut the parent, train it, or export it."""

    dataset: str
    parent: str
    """The digest of a weights file in the store."""
    training: Training | None = None
    sr: float = 0.0
    grouped: bool = False
    fine_tunes: bool = False
    workers: int = 1
    drop: str = NOTHING
    activation: Any = "same"
    imgsz: int = 0
    """At 0, the parent's."""
    cut: Cut | None = None
    profile: Profile | None = None
    seed: int = 0
    """Of the images that a cut or a change is calibrated on."""
    export: tuple[str, str] | None = None
    """The runtime and precision that it is scored in."""

    @property
    def key(self) -> str:
        """On this worker, whose hardware settles a precision of `auto`."""
        fields = asdict(self)
        if self.training and self.training.precision == "auto":
            fields["training"]["precision"] = str(fastest_dtype(best_device())).split(".")[1]
        return digest_of([STAGE_VERSION, fields])


def digest_of(settings: Any) -> str:
    """A hash of plain values, in which 3 and 3.0 are the same."""
    plain = json.loads(json.dumps(settings), parse_int=float)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def dense_trial(context: Context, config: Point, report: Report) -> None:
    training = context.recipe.training("dense", config)
    stage = Stage(
        dataset=context.dataset,
        parent=config["start"],
        training=training if training.epochs else None,
        workers=distributed.get_world_size() if distributed.is_initialized() else 1,
    )
    output = run_stage(stage, context, config["name"], report)
    cost = _predicted(context, output) if output.weights else {}
    report(Progress(trial=config["name"], output=replace(output, metrics=output.metrics | cost)))


def pruning_trial(context: Context, config: Point, report: Report) -> None:
    """Find or train the parent, cut and refit it, fine-tune it, and score it as it would ship."""
    name, recipe, goal = config["name"], context.recipe, context.recipe.best
    parent = config["parent_weights"] or sparsity_run(context, config, report)
    output = _refit(context, config, parent, name, report)
    cost = _predicted(context, output)
    report(Progress(trial=name, epochs=[{"epoch": 0, **output.metrics, **cost}]))

    def qualifies(model: Output) -> bool:
        affordable = cost.get("predicted_ms", 0) <= (goal.max_latency_ms or math.inf)
        return affordable and not goal.shortfalls(model.metrics, context.dense.metrics)  # type: ignore[union-attr]

    # A cut that qualifies as it is leaves its fine-tuning to a deeper one, if there can be one.
    may_end = recipe.search.screens and recipe.search.early_stopping
    may_end &= config["sp"] * SP_STEP < context.space.top_sp(config)
    training = recipe.training("finetune", config)
    if training.epochs and not (
        may_end and qualifies(output) and qualifies(_shipped(context, output, name, report))
    ):
        stage = Stage(
            dataset=context.dataset, parent=output.weights, training=training, fine_tunes=True
        )
        output = run_stage(stage, context, name, report)
    shipped = _shipped(context, output, name, report)
    report(Progress(trial=name, output=replace(shipped, metrics=shipped.metrics | cost)))


def sparsity_run(context: Context, point: Point, report: Report) -> str:
    """Train the point's parent for as long as a cut from it gains, and give its best weights.

    The learning rate falls and restarts at each length, so that each can be cut as it is.
    """
    assert context.dense
    name, training = context.space.parent(point), context.recipe.training("sparse", point)
    low, *_ = sorted(ends(context.space.options["sp"]))
    probe = point | {"sp": round(math.sqrt(low * context.space.top_sp(point)), 1)}
    changes: Point = {key: point[key] for key in ("drop", "activation", "imgsz")}
    lengths, best, best_fitness = context.recipe.sparse_lengths(point), context.dense, -math.inf
    for done, length in zip([0, *lengths], lengths, strict=False):
        part = replace(training, epochs=length - done, seed=training.seed + done)
        stage = Stage(
            dataset=context.dataset,
            parent=best.weights,
            training=part if context.space.trains_parent(point) else None,
            sr=point["sr"],
            grouped=is_grouped(point),
            seed=training.seed,
            **({} if done else changes),
        )
        output, gain = run_stage(stage, context, name, report, done), math.inf
        if len(lengths) > 1:
            cut = fitness(_refit(context, probe, output.weights, name, report).metrics)
            report(Progress(trial=name, epochs=[{"epoch": length, "cut_fitness": cut}]))
            gain, best_fitness = cut - best_fitness, cut
        best = output if gain > 0 else best
        if gain < LEAST_GAIN:
            break
    report(Progress(trial=name, output=best))
    return best.weights


def _shipped(context: Context, model: Output, name: str, report: Report) -> Output:
    """The model with its ONNX export. At INT8, its scores are those of the target runtime."""
    goal = context.recipe.best
    export = (goal.runtime, "int8") if goal.shipped_precision == "int8" else ("onnx", "fp32")
    stage = Stage(dataset=context.dataset, parent=model.weights, export=export)
    made = run_stage(stage, context, name, report)
    return replace(model, onnx=made.onnx, metrics=model.metrics | made.metrics)


def run_stage(stage: Stage, context: Context, name: str, report: Report, done: int = 0) -> Output:
    """Compute a stage, unless the store has its output. Its epochs are reported after `done`."""
    cache, key, history = context.cache, stage.key, list[Metrics]()
    report(Progress(trial=name, stage=key))

    def record(*epochs: Metrics) -> None:
        history.extend(epochs := tuple(each for each in epochs if each["epoch"]))
        report(Progress(trial=name, epochs=[e | {"epoch": done + e["epoch"]} for e in epochs]))

    if output := cache.output(key):
        record(*output.history)
        return output
    dataset, detector = _dataset(cache, stage.dataset), _start_of(stage, cache)
    if stage.export:
        return cache.finish(key, _exported(stage, detector, dataset, cache))
    is_first = not distributed.is_initialized() or distributed.get_rank() == 0
    if stage.training:
        seconds = context.recipe.resources.checkpoint_seconds if is_first else math.inf
        detector = (fine_tune if stage.fine_tunes else train)(
            detector,
            dataset,
            stage.training,
            sparsity=(group_sparsity if stage.grouped else Sparsity)(stage.sr)
            if stage.sr
            else None,
            checkpoints=stored_checkpoints(cache.store, key, seconds),
            report=record,
        )
    if not is_first:  # Data-parallel workers hold the same weights, which the first one stores.
        return Output(weights="", metrics={})
    scores = flat_scores(torch_predictor(detector), dataset, "val")
    output = Output(
        weights=cache.add_weights(weights_file(detector)),
        metrics=size_of(detector)
        | scores
        | {"near_zero_scales": near_zero_share(detector.network)},
        history=history,
        scales=scale_histogram(detector.network),
    )
    return cache.finish(key, output)


def _refit(context: Context, point: Point, parent: str, name: str, report: Report) -> Output:
    profile = context.profile if point["method"] == "reconstruction" else None
    cut, seed = context.space.cut(point), context.recipe.training("finetune", point).seed
    stage = Stage(dataset=context.dataset, parent=parent, cut=cut, profile=profile, seed=seed)
    return run_stage(stage, context, name, report)


def _predicted(context: Context, model: Output) -> Metrics:
    if not context.profile:
        return {}
    detector, dataset = loaded(context, model.weights)
    return {
        "predicted_ms": context.profile.predict(
            detector, input_shape(dataset.sizes, detector.imgsz)
        )
    }


def loaded(context: Context, weights: str) -> tuple[Detector, Dataset]:
    return load_detector(context.cache.weights(weights)), _dataset(context.cache, context.dataset)


def _start_of(stage: Stage, cache: StageCache) -> Detector:
    pruner = functools.partial(_pruner, cache, stage.dataset, stage.parent, stage.seed)
    if stage.cut:
        return pruner(stage.profile).prune(stage.cut)
    if stage.drop != NOTHING:
        detector = pruner(None).shallower(stage.drop)
    else:
        detector = load_detector(cache.weights(stage.parent))
    if stage.activation != "same":
        images = _dataset(cache, stage.dataset).split("train")
        detector = with_activation(detector, stage.activation, images, stage.seed)
    return replace(detector, imgsz=stage.imgsz or detector.imgsz)


def _exported(stage: Stage, detector: Detector, dataset: Dataset, cache: StageCache) -> Output:
    assert stage.export
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        predictor, onnx = ship(detector, *stage.export, dataset, Path(folder))
    scores = flat_scores(predictor, dataset, "val") if stage.export[1] == "int8" else {}
    return Output(weights=stage.parent, onnx=cache.add_export(onnx), metrics=scores)


# A worker runs one trial after another, and these carry over between them.
@functools.lru_cache(1)
def _dataset(cache: StageCache, version: str) -> Dataset:
    return stage_dataset(cache.store, version)


@functools.lru_cache(1)
def _pruner(
    cache: StageCache, data: str, parent: str, seed: int, profile: Profile | None
) -> Pruner:
    images = _dataset(cache, data).split("train")
    return Pruner(load_detector(cache.weights(parent)), images, seed, profile)

"""A stage is one trial's work. Its key is a hash of all that determines its output."""

import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from calfnet.data.dataset import Dataset
from calfnet.evaluation.accuracy import match, score, slices
from calfnet.evaluation.predictor import torch_predictor
from calfnet.models.detector import Detector, size_of
from calfnet.pruning.group_penalty import group_sparsity
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import NOTHING, Cut
from calfnet.store.datasets import stage_dataset
from calfnet.store.objects import Store
from calfnet.sweep.shelf import Output, Shelf
from calfnet.training.fine_tuning import fine_tune
from calfnet.training.loop import Checkpoints, Metrics, train
from calfnet.training.settings import Training
from calfnet.training.sparsity import Sparsity, near_zero_share, scale_sizes

# Raise this when a change to the code changes what a stage gives for the same settings.
STAGE_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Drop layers or cut channels if it says so, then train, with a penalty if `sr` is above 0."""

    dataset: str
    """A version in the store."""
    parent: str
    """The digest of a weights file in the store."""
    training: Training
    sr: float = 0.0
    grouped: bool = False
    drop: str = NOTHING
    imgsz: int = 0
    """At 0, the parent's."""
    cut: Cut | None = None

    @property
    def kind(self) -> str:
        if self.cut:
            return "pruned" if self.training.epochs else "screened"
        return "sparse" if self.sr or self.imgsz or self.drop != NOTHING else "dense"

    def screen(self) -> "Stage":
        """The same cut and refit, and no training."""
        return replace(self, training=Training(epochs=0, seed=self.training.seed))

    @property
    def key(self) -> str:
        return digest_of([STAGE_VERSION, asdict(self)])


def digest_of(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def run_stage(
    stage: Stage,
    store: Store,
    report: Callable[[Metrics], None],
    checkpoints: Checkpoints,
) -> None:
    """Compute a stage, from its checkpoint if it has one, and put its output in the store."""
    shelf, dataset = Shelf(store), _dataset(store, stage.dataset)
    history: list[Metrics] = []

    def record(metrics: Metrics) -> None:
        history.append(metrics)
        report(metrics)

    sparsity = group_sparsity if stage.grouped else Sparsity
    detector = (fine_tune if stage.cut else train)(
        _start_of(stage, shelf),
        dataset,
        stage.training,
        sparsity=sparsity(stage.sr) if stage.sr else None,
        checkpoints=checkpoints,
        report=record,
    )
    output = Output(
        weights=shelf.add(detector),
        metrics={
            **size_of(detector),
            **scores_of(detector, dataset, "val"),
            "near_zero_scales": near_zero_share(detector.network),
        },
        history=history,
        scales=_histogram(detector),
    )
    shelf.finish(stage.key, output)


def _start_of(stage: Stage, shelf: Shelf) -> Detector:
    if stage.cut and (screened := shelf.output(stage.screen().key)):
        return shelf.detector(screened.weights)
    if stage.cut or stage.drop != NOTHING:
        pruner = _pruner(shelf.store, stage.dataset, stage.parent, stage.training.seed)
        detector = pruner.prune(stage.cut) if stage.cut else pruner.shallower(stage.drop)
    else:
        detector = shelf.detector(stage.parent)
    return replace(detector, imgsz=stage.imgsz or detector.imgsz)


def scores_of(detector: Detector, dataset: Dataset, split: Any) -> Metrics:
    """Flat scores: `val_map50`, `val_map50/class/0`, `val_map50/lighting/night` and so on.

    Classes go by number, since MLflow allows few characters in a name.
    """
    matches = match(torch_predictor(detector), dataset.split(split), dataset.classes)
    scores = score(matches, dataset.classes)
    names = ("map50", "map50_95", "precision", "recall", "threshold")
    flat = {name: getattr(scores, name) for name in names}
    for name, each in scores.classes.items():
        flat[f"map50/class/{dataset.classes.index(name)}"] = each.map50
    for name, part in slices(matches).items():
        flat[f"map50/{name}"] = score(part, dataset.classes).map50
        flat[f"images/{name}"] = len(part)
    return {f"{split}_{name}": value for name, value in flat.items()}


def _histogram(detector: Detector) -> list[int]:
    """How many BatchNorm scales fall in each hundredth from 0 up; the last bin holds the rest."""
    sizes = scale_sizes(detector.network).numpy()
    return np.bincount((sizes * 100).clip(0, 299).astype(int), minlength=1).tolist()


# A worker runs one trial after another, and these carry over between them.
@functools.lru_cache(1)
def _dataset(store: Store, version: str) -> Dataset:
    return stage_dataset(store, version)


@functools.lru_cache(1)
def _pruner(store: Store, version: str, parent: str, seed: int) -> Pruner:
    detector = Shelf(store).detector(parent)
    return Pruner(detector, _dataset(store, version).split("train"), seed)

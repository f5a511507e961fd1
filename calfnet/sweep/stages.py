"""A stage is one trial's work. Its key is a hash of all that determines its output."""

import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from calfnet.data.dataset import Dataset
from calfnet.evaluation.accuracy import match, score, slices
from calfnet.evaluation.predictor import torch_predictor
from calfnet.models.detector import Detector, size_of
from calfnet.pruning.group_penalty import group_penalty
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import Cut
from calfnet.store.datasets import stage_dataset
from calfnet.store.objects import Store
from calfnet.sweep.shelf import Output, Shelf
from calfnet.training.loop import Checkpoints, Metrics, train
from calfnet.training.settings import Training
from calfnet.training.sparsity import Sparsity, near_zero_share, scale_penalty, scale_sizes
from calfnet.training.team import ALONE, Team

# Raise this when a change to the code changes what a stage gives for the same settings.
STAGE_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Cut the parent if `cut` says so, then train it, with a penalty if `sr` is above 0."""

    dataset: str
    """A version in the store."""
    parent: str
    """The digest of a weights file in the store."""
    training: Training
    sr: float = 0.0
    grouped: bool = False
    cut: Cut | None = None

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
    team: Team = ALONE,
) -> None:
    """Compute a stage, from its checkpoint if it has one, and put its output in the store."""
    shelf, dataset = Shelf(store), _dataset(store, stage.dataset)
    history: list[Metrics] = []

    def record(metrics: Metrics) -> None:
        history.append(metrics)
        report(metrics)

    if stage.cut:
        pruner = _pruner(store, stage.dataset, stage.parent, stage.training.seed)
        detector = pruner.prune(stage.cut)
        record({"epoch": 0, **scores_of(detector, dataset, "val")})
    else:
        detector = shelf.detector(stage.parent)
    penalty = group_penalty if stage.grouped else scale_penalty
    detector = train(
        detector,
        dataset,
        stage.training,
        sparsity=Sparsity(stage.sr, penalty) if stage.sr else None,
        checkpoints=checkpoints,
        report=record,
        team=team,
    )
    if team.rank:  # The first of a team stores what all of them hold.
        return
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

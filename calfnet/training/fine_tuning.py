"""Training a model that has been cut."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from calfnet.data.dataset import Dataset
from calfnet.evaluation.accuracy import evaluate
from calfnet.evaluation.predictor import torch_predictor
from calfnet.models.detector import Detector
from calfnet.training.loop import LEAST_FITNESS, Metrics, fitness, train, validation_metrics
from calfnet.training.settings import Training

# A model does not overfit if it keeps this share of its training images' fitness on validation.
KEPT_SHARE = 0.9
COMPARED_IMAGES = 64


def fine_tune(
    detector: Detector,
    dataset: Dataset,
    settings: Training,
    *,
    report: Callable[[Metrics], None] = lambda metrics: None,
    **options: Any,
) -> Detector:
    """As `train`, but the detector as it came is epoch 0, and is kept if no later one beats it.

    Augmentation costs a narrow network accuracy, so it is eased for one that does not overfit.
    """
    if not settings.epochs:
        return detector
    if not dataset.split("val"):
        return train(detector, dataset, settings, report=report, **options)
    start = {"epoch": 0, **validation_metrics(detector, dataset)}
    history: list[Metrics] = []
    report(start)
    if settings.ease and not _may_overfit(detector, dataset, fitness(start)):
        augmentation = settings.augmentation
        eased = replace(augmentation, mosaic=False, scale=augmentation.scale / 2)
        settings = replace(settings, augmentation=eased)

    def record(metrics: Metrics) -> None:
        history.append(metrics)
        report(metrics)

    tuned = train(detector, dataset, settings, report=record, **options)
    best = max(fitness(metrics) for metrics in history if "val_map50" in metrics)
    return tuned if best >= fitness(start) else detector


def _may_overfit(detector: Detector, dataset: Dataset, on_validation: float) -> bool:
    if on_validation < LEAST_FITNESS:
        return True
    images = dataset.split("train")
    some = images[:: math.ceil(len(images) / COMPARED_IMAGES)]
    scores = evaluate(torch_predictor(detector), some, dataset.classes)
    return on_validation < KEPT_SHARE * (scores.map50 + scores.map50_95) / 2

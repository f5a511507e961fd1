"""A whole training run: epochs, validation and checkpoints."""

import io
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from calfnet.data.dataset import Dataset, Sample
from calfnet.data.decoded import Frames
from calfnet.errors import CalfnetError
from calfnet.evaluation.accuracy import evaluate
from calfnet.evaluation.predictor import torch_predictor
from calfnet.hardware import best_device
from calfnet.models.detector import Detector
from calfnet.models.pretrained import in_class_order
from calfnet.models.provenance import trained_on
from calfnet.training.process_group import from_rank_zero
from calfnet.training.settings import Training
from calfnet.training.sparsity import Sparsity, near_zero_share
from calfnet.training.trainer import Trainer

CHECKPOINT_VERSION = 2
# One image is validated for this many trained on, which keeps validation under a tenth of a run.
TRAINED_PER_VALIDATED = 25
# With a patience, a run has stopped gaining once its fitness rises by less than this.
LEAST_GAIN = 0.01
# It then skips ahead to this many last epochs, with their low learning rate and no mosaic.
COOLING_EPOCHS = 10
# Below this fitness, a model has learnt too little to tell anything from.
LEAST_FITNESS = 0.25
# How often an image may be shown in one epoch.
MOST_REPEATS = 5

Metrics = dict[str, int | float]


class OutOfMemoryError(CalfnetError):
    """A batch did not fit. The batch size is never changed to make it."""


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """Where a run keeps its state, so that it can go on after being ended."""

    load: Callable[[], bytes | None]
    save: Callable[[bytes], None]
    seconds: float
    """The least time between two checkpoints."""


def train(
    detector: Detector,
    dataset: Dataset,
    settings: Training,
    *,
    sparsity: Sparsity | None = None,
    checkpoints: Checkpoints | None = None,
    report: Callable[[Metrics], None] = lambda metrics: None,
) -> Detector:
    """Train a copy of `detector`, calling `report` for each epoch, resumed ones included.

    Returns the averaged weights of the best validated epoch. It is the last epoch instead if there
    is no validation split, and with `sparsity`, as the best may come before the penalty has acted.
    """
    detector = in_class_order(detector, dataset.classes)
    if not settings.epochs:
        return detector
    detector = replace(trained_on(detector, dataset), synthetic=dataset.synthetic)
    if not dataset.split("train"):
        raise CalfnetError("the data has no training frames. Label some, or give --footage.")
    images = _balanced(dataset.split("train")) if settings.balance else dataset.split("train")
    validation = dataset.split("val")
    device = best_device()
    trainer = Trainer(detector, Frames(images, detector.imgsz), settings, device, sparsity)
    interval = math.ceil(TRAINED_PER_VALIDATED * len(validation) / len(images)) or 1
    if settings.patience:
        interval = min(interval, math.ceil(settings.patience / 3))
    best, best_fitness = detector.copy(), -1.0
    history: list[Metrics] = []
    if checkpoints and (saved := checkpoints.load()):
        state = torch.load(io.BytesIO(saved), "cpu", weights_only=True)
        if state["format_version"] == CHECKPOINT_VERSION:
            trainer.restore(state["trainer"])
            best.network.load_state_dict(state["best"])
            history, best_fitness = state["history"], state["best_fitness"]
            for metrics in history:
                report(metrics)

    saved_at = time.monotonic()
    while (place := len(history) + _skipped_epochs(history, settings)) < settings.epochs:
        began, epoch = time.monotonic(), len(history) + 1
        metrics = {"epoch": epoch, **_run_epoch(trainer, place)}
        metrics["epoch_seconds"] = time.monotonic() - began
        left = settings.epochs - place - 1
        if validation and left % interval == 0 and (not left or epoch > interval / 2):
            candidate = trainer.averaged()
            metrics |= from_rank_zero(validation_metrics(candidate, dataset))
            if sparsity or fitness(metrics) >= best_fitness:
                best, best_fitness = candidate, fitness(metrics)
        history.append(metrics)
        report(metrics)
        if checkpoints and left and time.monotonic() - saved_at >= checkpoints.seconds:
            state = {
                "format_version": CHECKPOINT_VERSION,
                "history": history,
                "trainer": trainer.state(),
                "best": best.network.state_dict(),
                "best_fitness": best_fitness,
            }
            torch.save(state, buffer := io.BytesIO())
            checkpoints.save(buffer.getvalue())
            saved_at = time.monotonic()
    return best if validation else trainer.averaged()


def _balanced(images: Sequence[Sample]) -> list[Sample]:
    """Each kind is repeated by the root of how many times rarer it is than the commonest."""
    counts = Counter((image.camera, image.model_labelled) for image in images)
    repeats = {kind: round(math.sqrt(max(counts.values()) / n)) for kind, n in counts.items()}
    return [
        image
        for image in images
        for _ in range(
            1 if image.model_labelled else min(repeats[image.camera, False], MOST_REPEATS)
        )
    ]


def validation_metrics(detector: Detector, dataset: Dataset) -> Metrics:
    scores = evaluate(torch_predictor(detector), dataset.split("val"), dataset.classes)
    return {
        "val_map50": scores.map50,
        "val_map50_95": scores.map50_95,
        "near_zero_scales": near_zero_share(detector.network),
    }


def fitness(metrics: Metrics) -> float:
    """The mean of mAP50 and mAP50-95, which is steadier than either on a small split."""
    return (metrics["val_map50"] + metrics["val_map50_95"]) / 2


def _skipped_epochs(history: Sequence[Metrics], settings: Training) -> int:
    """How many epochs of the schedule a run passes over, because it had stopped gaining."""
    best, gained_at = -1.0, 0.0
    for metrics in (each for each in history if settings.patience and "val_map50" in each):
        # A network that has learnt next to nothing yet is slow to start, and not done.
        if fitness(metrics) > best + LEAST_GAIN or best < LEAST_FITNESS:
            best, gained_at = max(best, fitness(metrics)), metrics["epoch"]
        elif metrics["epoch"] - gained_at >= settings.patience:
            return max(0, settings.epochs - COOLING_EPOCHS - int(metrics["epoch"]))
    return 0


def _run_epoch(trainer: Trainer, place: int) -> Metrics:
    settings = trainer.settings
    try:
        losses = trainer.run_epoch(place)
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"the GPU ran out of memory at batch {settings.batch}. Lower the batch or imgsz, or"
            " give each trial a larger share of the GPU."
        ) from error
    if not math.isfinite(sum(losses)):
        raise CalfnetError(
            f"training diverged in epoch {place + 1}: the loss is {sum(losses)}. Lower the learning"
            f" rate ({settings.learning_rate}) or the sparsity rate."
        )
    return dict(zip(("box_loss", "class_loss", "dfl_loss"), losses, strict=True))

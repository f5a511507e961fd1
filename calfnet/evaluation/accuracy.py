"""mAP, overall, by class and by slice, with Ultralytics' matching and integration."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from ultralytics.engine.validator import BaseValidator
from ultralytics.utils.metrics import ap_per_class, box_iou, smooth

from calfnet.data.dataset import Sample
from calfnet.data.decoded import Frames
from calfnet.errors import CalfnetError
from calfnet.evaluation.predictor import Predictor, detect_frames
from calfnet.progress import progress

# mAP integrates over all thresholds, so detections are kept down to this one.
LOWEST_CONFIDENCE = 0.001
IOU_THRESHOLDS = torch.linspace(0.5, 0.95, 10)
# Small batches stay in the CPU's cache.
BATCH = 8


class Matches(NamedTuple):
    """One image's detections, matched to its labels. Any set of these can be scored."""

    sample: Sample
    correct: np.ndarray
    """Detections x IoU thresholds."""
    confidence: np.ndarray
    predicted: np.ndarray
    actual: np.ndarray
    boxes: np.ndarray
    """Of the detections, in the image's pixels."""


@dataclass(frozen=True, kw_only=True)
class ClassScores:
    boxes: int
    map50: float
    map50_95: float
    precision: float
    recall: float


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Means over the classes that have boxes. Precision and recall are at `threshold`."""

    images: int
    boxes: int
    map50: float
    map50_95: float
    precision: float
    recall: float
    threshold: float
    """Unless one was given, the confidence with the best mean F1."""
    classes: dict[str, ClassScores]


def match(predictor: Predictor, samples: Sequence[Sample], classes: Sequence[str]) -> list[Matches]:
    """Run a model over labelled images. `classes` names their labels; names pair the two up."""
    if not samples:
        raise CalfnetError("there are no images to score in that split.")
    unknown = [name for name in classes if name not in predictor.classes]
    if unknown:
        raise CalfnetError(
            f"the data has classes that the model does not know: {', '.join(unknown)}."
            f" The model's are {', '.join(predictor.classes)}."
        )
    labels = np.array([classes.index(n) if n in classes else -1 for n in predictor.classes])
    frames = Frames(samples, predictor.imgsz, predictor.shape)
    matches = []
    for start in progress(range(0, len(frames), BATCH), "scoring"):
        indices = range(len(frames))[start : start + BATCH]
        detections = detect_frames(predictor, frames.read(indices), LOWEST_CONFIDENCE)
        for index, rows in zip(indices, detections, strict=True):
            found = np.asarray(rows).copy()
            found[:, :4] = frames.placement_of(samples[index]).unscaled(found[:, :4])
            found[:, 5] = labels[found[:, 5].astype(int)]
            matches.append(match_image(samples[index], found))
    return matches


def match_image(sample: Sample, found: np.ndarray) -> Matches:
    """`found` has rows of left, top, right, bottom, confidence and class, best first."""
    truth = np.array(sample.boxes, np.float32).reshape(-1, 5)
    predicted, correct = found[:, 5].astype(int), np.zeros((len(found), len(IOU_THRESHOLDS)), bool)
    if len(truth) and len(found):
        labels, rows = torch.from_numpy(truth), torch.from_numpy(found)
        validator, overlaps = (
            SimpleNamespace(iouv=IOU_THRESHOLDS),
            box_iou(labels[:, 1:], rows[:, :4]),
        )
        correct = BaseValidator.match_predictions(
            validator, rows[:, 5], labels[:, 0], overlaps
        ).numpy()
    return Matches(sample, correct, found[:, 4], predicted, truth[:, 0], found[:, :4])


def _joined(matches: Sequence[Matches]) -> list[np.ndarray]:
    """`correct`, `confidence`, `predicted` and `actual` of all the images."""
    return list(map(np.concatenate, list(zip(*matches, strict=True))[1:5]))


def precision_curves(matches: Sequence[Matches], classes: Sequence[str]) -> dict[str, np.ndarray]:
    """For each class that has boxes, precision at evenly spaced recalls from 0 to 1."""
    result = ap_per_class(*_joined(matches))
    return {classes[label]: curve for label, curve in zip(result[6], result[11], strict=False)}


def score(
    matches: Sequence[Matches], classes: Sequence[str], threshold: float | None = None
) -> Scores:
    """The scores of a set of images. For a part of a set, give the whole set's `threshold`."""
    correct, confidence, predicted, actual = _joined(matches)
    *_, ap, present, _, _, f1, confidences, _ = ap_per_class(correct, confidence, predicted, actual)
    if threshold is None:
        threshold = round(float(confidences[smooth(f1.sum(0), 0.1).argmax()]), 3)
    shown = (predicted == present[:, None]) & (confidence >= threshold)
    found = (shown & correct[:, 0]).sum(1)
    columns = {
        "map50": ap[:, 0],
        "map50_95": ap.mean(1),
        "precision": found / shown.sum(1).clip(1),
        "recall": found / (actual == present[:, None]).sum(1),
    }
    return Scores(
        images=len(matches),
        boxes=len(actual),
        threshold=threshold,
        **{name: float(column.sum() / max(len(present), 1)) for name, column in columns.items()},
        classes={
            classes[label]: ClassScores(
                boxes=int((actual == label).sum()),
                **{name: float(column[row]) for name, column in columns.items()},
            )
            for row, label in enumerate(present)
        },
    )


def slices(matches: Sequence[Matches]) -> dict[str, list[Matches]]:
    """Images by condition, under names such as `lighting/night` and `camera/gate`."""
    groups: dict[str, list[Matches]] = {}
    for item in matches:
        groups.setdefault(f"lighting/{item.sample.lighting}", []).append(item)
        groups.setdefault(f"occlusion/{item.sample.occlusion}", []).append(item)
        if item.sample.camera:
            groups.setdefault(f"camera/{item.sample.camera}", []).append(item)
    return dict(sorted(groups.items()))


def evaluate(predictor: Predictor, samples: Sequence[Sample], classes: Sequence[str]) -> Scores:
    """Match, then score."""
    return score(match(predictor, samples, classes), classes)

"""What a model gets wrong at the confidence threshold that it should be used with."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from ultralytics.utils.metrics import box_iou

from calfnet.data.dataset import Sample
from calfnet.evaluation.accuracy import Matches

LEAST_OVERLAP = 0.5


class Mistake(NamedTuple):
    sample: Sample
    label: int
    box: np.ndarray
    confidence: float
    """Of the detection; for a miss, of the best detection of that class there, or 0."""
    actual: int | None = None
    """The labelled class of an animal that was found, but taken for `label`."""


class Mistakes(NamedTuple):
    confusion: np.ndarray
    """Labelled classes by detected classes. The last row is background, the last column missed."""
    false_alarms: list[Mistake]
    """The most confident first."""
    confused: list[Mistake]
    """The surest case of each confusion first, so that a common one does not hide the rest."""
    misses: list[Mistake]
    """The most nearly invisible first."""


def mistakes(matches: Sequence[Matches], class_count: int, threshold: float) -> Mistakes:
    """Pair detections with labels one to one: right classes first, then by overlap."""
    result = Mistakes(np.zeros((class_count + 1,) * 2, int), [], [], [])
    for item in matches:
        truth = np.array(item.sample.boxes, np.float32).reshape(-1, 5)[:, 1:]
        actual, predicted = item.actual.astype(int), item.predicted
        overlap = box_iou(torch.from_numpy(truth), torch.from_numpy(item.boxes)).numpy()
        agrees = actual[:, None] == predicted
        shown = (item.confidence >= threshold) & (predicted >= 0)
        merit = (overlap + agrees) * (overlap >= LEAST_OVERLAP) * shown
        unfound, unexplained = set(range(len(actual))), set(np.flatnonzero(shown))
        while merit.any():
            row, column = np.unravel_index(merit.argmax(), merit.shape)
            result.confusion[actual[row], predicted[column]] += 1
            if not agrees[row, column]:
                found = predicted[column], item.boxes[column], item.confidence[column]
                result.confused.append(Mistake(item.sample, *found, actual[row]))
            merit[row], merit[:, column] = 0, 0
            unfound.remove(int(row))
            unexplained.remove(column)
        for column in sorted(unexplained):
            result.confusion[-1, predicted[column]] += 1
            result.false_alarms.append(
                Mistake(item.sample, predicted[column], item.boxes[column], item.confidence[column])
            )
        for index in sorted(unfound):
            result.confusion[actual[index], -1] += 1
            near = item.confidence[agrees[index] & (overlap[index] >= LEAST_OVERLAP)]
            result.misses.append(
                Mistake(item.sample, actual[index], truth[index], near.max(initial=0))
            )
    result.false_alarms.sort(key=lambda mistake: -mistake.confidence)
    result.misses.sort(key=lambda mistake: mistake.confidence)
    result.confused.sort(key=lambda mistake: -mistake.confidence)
    turns: dict[tuple, count[int]] = defaultdict(count)
    result.confused.sort(key=lambda mistake: next(turns[mistake.actual, mistake.label]))
    return result

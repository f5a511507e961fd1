"""From a network's output to boxes: the anchors over a threshold, and non-maximum suppression.

Registered models carry a copy of this file, so it may import nothing of calfnet's.
"""

import numpy as np

NMS_IOU = 0.7
MAX_DETECTIONS = 300
# An untrained network puts every anchor over a low threshold.
MAX_CANDIDATES = 3000
# NMS takes quadratic time, so it goes through this many at once, and ends when it has enough.
CHUNK = 128


def candidates_in(output: np.ndarray, confidence: float) -> np.ndarray:
    """From (4 + classes) x anchors, a row for each anchor that has a score over `confidence`.

    A row has left, top, right and bottom, then each class's score.
    """
    columns = output[:, output[4:].max(0) > confidence]
    centres, halves = columns[:2], columns[2:4] / 2
    return np.concatenate([centres - halves, centres + halves, columns[4:]]).T


def detections(candidates: np.ndarray, confidence: float, iou: float = NMS_IOU) -> np.ndarray:
    """Rows of left, top, right, bottom, confidence and class, best first.

    As in Ultralytics' validator, an anchor may give a box of each class.
    """
    anchors, labels = np.nonzero(candidates[:, 4:] > confidence)
    rows = np.empty((len(anchors), 6), np.float32)
    rows[:, :4] = candidates[:, :4].take(anchors, 0)
    rows[:, 4], rows[:, 5] = candidates[anchors, 4 + labels], labels
    return rows[suppress(rows[:, :4], rows[:, 4], iou, labels)]


def suppress(
    boxes: np.ndarray, scores: np.ndarray, iou: float, labels: np.ndarray | None = None
) -> np.ndarray:
    """The indices of the boxes that no better one overlaps by more than `iou`, best first.

    With `labels`, a box suppresses only those of its own class.
    """
    order = (-scores).argsort(kind="stable")[:MAX_CANDIDATES]
    if len(order) < 2:
        return order
    columns = np.empty((6, len(boxes)), np.float32)
    columns[:4], columns[5] = boxes.T, 0 if labels is None else labels
    columns[4] = (columns[2] - columns[0]) * (columns[3] - columns[1]) * (iou / (1 + iou))
    kept: list[int] = []
    for start in range(0, len(order), CHUNK):
        rivals = order[start : start + CHUNK]
        if kept:
            rivals = rivals[_apart(columns.take(kept, 1), columns.take(rivals, 1)).all(0)]
        own = columns.take(rivals, 1)
        apart, alive = _apart(own, own), np.ones(len(rivals), bool)
        for place, index in enumerate(rivals.tolist()):
            if alive[place]:
                kept.append(index)
                alive &= apart[place]
        if len(kept) >= MAX_DETECTIONS:
            break
    return np.array(kept[:MAX_DETECTIONS])


def _apart(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair of columns, whether both boxes may stay.

    A column has four sides, the box's area times iou / (1 + iou), and its class. The IoU is over
    `iou` just where the shared area is over the sum of those two shares.
    """
    first, second = first[:, :, None], second[:, None]
    shared = np.minimum(first[2:4], second[2:4])
    shared -= np.maximum(first[:2], second[:2])
    width, height = shared
    np.maximum(width, 0, out=width)
    width *= height
    return (width <= first[4] + second[4]) | (first[5] != second[5])

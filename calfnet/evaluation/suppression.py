"""From a network's output to boxes: the anchors over a threshold, and non-maximum suppression.

Registered models carry a copy of this file, so it may import nothing of calfnet's.
"""

import cv2
import numpy as np

NMS_IOU = 0.7
MAX_DETECTIONS = 300
# An untrained network puts every anchor over a low threshold.
MAX_CANDIDATES = 3000
# NMS takes quadratic time, so it goes through this many at once, and ends when it has enough.
CHUNK = 500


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
    rows[:, :4], rows[:, 4], rows[:, 5] = (
        candidates[anchors, :4],
        candidates[anchors, 4 + labels],
        labels,
    )
    return rows[suppress(rows[:, :4], rows[:, 4], iou, labels)]


def suppress(
    boxes: np.ndarray, scores: np.ndarray, iou: float, labels: np.ndarray | None = None
) -> np.ndarray:
    """The indices of the boxes that no better one overlaps by more than `iou`, best first.

    With `labels`, a box suppresses only those of its own class.
    """
    order = np.argsort(-scores)[:MAX_CANDIDATES]
    if len(order) < 2:
        return order
    rectangles = boxes.astype(np.float64)
    rectangles[:, 2:] -= rectangles[:, :2]
    if labels is not None:
        rectangles[:, 0] += labels * 2.0**16  # Each class lies beside the others.
    kept = order[:0]
    for start in range(0, len(order), CHUNK):
        rivals = np.concatenate([kept, order[start : start + CHUNK]])
        kept = rivals[list(cv2.dnn.NMSBoxes(rectangles[rivals], scores[rivals], 0, iou))]
        if len(kept) >= MAX_DETECTIONS:
            break
    return kept[:MAX_DETECTIONS]

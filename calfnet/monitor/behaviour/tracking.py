"""ByteTrack's matching, on boxes of any class, with an alpha-beta filter for their motion."""

import itertools

import lap
import numpy as np

from calfnet.data.overlap import areas, shared_areas
from calfnet.monitor.spans import TOUCHING

# The gains on position and speed that ByteTrack's Kalman filter settles at.
POSITION_GAIN, SPEED_GAIN = 0.65, 0.08
# What a track needs to take a box of low score, and a new track to take its second box.
LOW_SCORE_IOU, NEW_TRACK_IOU = 0.5, 0.3
# ByteTrack's later rounds weigh this much, so they get only what the first one leaves.
LATER_ROUND = 1e-3


def best_pairs(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns, each used once, that sum to the most. Only positive gains count."""
    rows, columns = np.nonzero(gains > 0)
    if len(set(rows.tolist())) == len(rows) == len(set(columns.tolist())):
        return rows, columns  # No two pairs compete.
    columns = lap.lapjv(-np.maximum(gains, 0), extend_cost=True, return_cost=False)[0]
    rows = np.flatnonzero((columns >= 0) & (gains[np.arange(len(gains)), columns] > 0))
    return rows, columns[rows]


class BoxTracker:
    """A track ends after `lost` seconds unseen. A box under `confidence` can only continue one."""

    def __init__(self, lost: float, confidence: float, least_iou: float, widen: float = 1) -> None:
        self._lost, self._confidence, self._least_iou = lost, confidence, least_iou
        # Multiplying by it gives a box `widen` times the size, about the same centre.
        self._widening = np.kron([[1 + widen, 1 - widen], [1 - widen, 1 + widen]], np.eye(2)) / 2
        self._numbering = itertools.count(1)
        self._now: float | None = None
        self._boxes, self._speeds = np.zeros((0, 4)), np.zeros((0, 4))
        self._numbers, self._seen_at, self._is_new = (
            np.zeros(0, int),
            np.zeros(0),
            np.zeros(0, bool),
        )

    def update(self, now: float, boxes: np.ndarray, scores: np.ndarray) -> dict[int, int]:
        """For each track that is seen in the frame that ends `now`, the index of its box."""
        before, self._now = self._now, now
        if not len(boxes) and not len(self._boxes):
            return {}
        step = max(now - (now if before is None else before), TOUCHING)
        boxes, is_sure = boxes @ self._widening, scores >= self._confidence
        self._boxes += step * self._speeds
        tracks, found = best_pairs(self._gains(boxes, is_sure, self._seen_at == before))
        errors = boxes[found] - self._boxes[tracks]
        self._boxes[tracks] += POSITION_GAIN * errors
        self._speeds[tracks] += SPEED_GAIN * errors / (now - self._seen_at[tracks, None] + TOUCHING)
        self._seen_at[tracks], self._is_new[tracks], is_sure[found] = now, False, False
        seen = dict(zip(self._numbers[tracks].tolist(), found.tolist(), strict=True))
        kept, fresh = ~self._is_new & (self._seen_at >= now - self._lost - TOUCHING), boxes[is_sure]
        if len(fresh) or not kept.all():
            numbers = np.fromiter(self._numbering, int, len(fresh))
            seen.update(zip(numbers.tolist(), np.flatnonzero(is_sure).tolist(), strict=True))
            self._boxes = np.concatenate([self._boxes[kept], fresh])
            self._speeds = np.concatenate([self._speeds[kept], 0 * fresh])
            self._numbers = np.concatenate([self._numbers[kept], numbers])
            self._seen_at = np.concatenate([self._seen_at[kept], np.full(len(fresh), now)])
            self._is_new = np.concatenate([self._is_new[kept], numbers * (before is not None) > 0])
        return seen

    def alive(self) -> list[int]:
        return self._numbers.tolist()

    def _gains(self, boxes: np.ndarray, is_sure: np.ndarray, in_sight: np.ndarray) -> np.ndarray:
        shared = shared_areas(self._boxes, boxes)
        iou = shared / (abs(areas(self._boxes))[:, None] + areas(boxes) - shared + 1e-12)
        is_new = self._is_new[:, None]
        sure = np.where(is_new, LATER_ROUND * (iou - NEW_TRACK_IOU), iou - self._least_iou)
        unsure = LATER_ROUND * (iou - LOW_SCORE_IOU) * (in_sight[:, None] & ~is_new)
        return np.where(is_sure, sure, unsure)

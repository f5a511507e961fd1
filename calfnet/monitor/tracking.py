"""Ultralytics' ByteTrack, on boxes whatever their class. All that uses its internals is here."""

import math
from types import SimpleNamespace

import numpy as np
from ultralytics.engine.results import Boxes
from ultralytics.trackers.byte_tracker import BYTETracker


class Tracker:
    """For frames `every` seconds apart. A box scoring under `confidence` can only continue."""

    def __init__(
        self, every: float, lost: float, confidence: float, least_iou: float, widen: float = 1
    ) -> None:
        self._widen = widen
        self._tracker = BYTETracker(
            SimpleNamespace(
                track_high_thresh=confidence,
                new_track_thresh=confidence,
                track_low_thresh=0,
                track_buffer=math.ceil(lost / every),
                match_thresh=1 - least_iou,
                fuse_score=False,
            )
        )

    def update(self, boxes: np.ndarray, scores: np.ndarray) -> dict[int, int]:
        """For each track that is seen in this frame, the index of its box."""
        margins = (boxes[:, 2:] - boxes[:, :2]) * (self._widen - 1) / 2
        wide = 1000 * (boxes + np.hstack([-margins, margins]))
        self._tracker.update(Boxes(np.column_stack([wide, scores, 0 * scores]), (1000, 1000)))
        # What `update` returns lacks each track's first frame.
        return {track.track_id: int(track.idx) for track in self._tracker.tracked_stracks}

    def alive(self) -> set[int]:
        tracks = self._tracker.tracked_stracks + self._tracker.lost_stracks
        return {track.track_id for track in tracks}

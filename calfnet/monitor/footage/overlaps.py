"""Files of one camera that claim the same time: a repeat counts once, and nothing else may."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from calfnet.data.video.sampling import Video
from calfnet.errors import CalfnetError
from calfnet.monitor import spans
from calfnet.monitor.clock import time_text
from calfnet.monitor.footage.cameras import NAMES_ERR_BY
from calfnet.monitor.records import Camera, Recording
from calfnet.monitor.storage.database import ResultsDatabase

THUMBNAIL = (32, 18)
SAME_PICTURE = 32
"""The most by which any cell of two thumbnails of one moment differs, in grey levels."""
PRE_RECORDING = 30.0
"""Seconds that a recorder may repeat from its last file, when motion starts the next."""
CLOSED_WITHIN = 300.0
"""Seconds after a recording's end by which its file was last changed."""


def in_repeated_hour(
    recordings: dict[Recording, float], fixed: Sequence[Recording]
) -> list[Recording]:
    """Each at its `start`, or at the later one that it is given, when the clock read the same.

    A file's time of change tells which. If copying has lost that, files follow one another.
    """
    placed, unsure = [], []
    for recording, later in sorted(recordings.items(), key=lambda item: item[0].start):
        both = [
            recording,
            replace(recording, start=later, end=recording.end + later - recording.start),
        ]
        changed = Path(recording.path).stat().st_mtime
        fitting = [r for r in both if r.start - NAMES_ERR_BY <= changed <= r.end + CLOSED_WITHIN]
        if len(fitting) == 1:
            placed += fitting
        else:
            unsure.append(both)
    for both in unsure:
        others = [other for other in (*fixed, *placed) if other.camera == both[0].camera]

        def misfit(each: Recording, others: list[Recording] = others) -> tuple[bool, float]:
            rivals = [other for other in others if _shared(each, other) > NAMES_ERR_BY]
            gaps = (abs(each.start - other.end) for other in others)
            return not all(_is_repeat(each, r) for r in rivals), min([NAMES_ERR_BY, *gaps])

        placed.append(min(both, key=misfit))
    return placed


def check_overlaps(new: Sequence[Recording], database: ResultsDatabase) -> None:
    """Refuse footage that would be passed over as observed, though it shows something else."""
    by_camera: dict[Camera, list[Recording]] = defaultdict(list)
    for recording in new:
        by_camera[recording.camera].append(recording)
    for camera, recordings in by_camera.items():
        observed, fresh = database.observed(camera), set(recordings)
        # A stream's camera is one that the user named, so its files only fill its gaps.
        known = [r for r in database.recordings(camera) if r.path]
        open_ones: list[Recording] = []
        for later in sorted({*known, *recordings}, key=lambda r: (r.start, r.path, r.identity)):
            open_ones = [r for r in open_ones if r.end > later.start + NAMES_ERR_BY]
            for earlier in open_ones:
                first, second = (earlier, later) if later in fresh else (later, earlier)
                if second not in fresh or first.identity == second.identity:
                    continue
                span = (later.start, min(earlier.end, later.end))
                taken = [span] if first in fresh else spans.within(observed, *span)
                if spans.length(taken) > NAMES_ERR_BY and not _is_repeat(second, first):
                    raise _clash(first, second, later.start)
            open_ones.append(later)


def _clash(first: Recording, second: Recording, start: float) -> CalfnetError:
    camera = second.camera
    other = "the file that had its name" if first.path == second.path else first.path
    cause = "show different footage"
    if not Path(first.path).exists():
        cause = "cannot be compared, since the latter is gone"
    return CalfnetError(
        f"{second.path} and {other} both claim {camera.name} at {time_text(camera, start)[:-2]}, "
        f"but {cause}. If they are two cameras, name them with NAME=PATH. If they are parts, or "
        "their names are misread, give --pattern. If the clock was wrong, rename one."
    )


def _shared(first: Recording, second: Recording) -> float:
    return min(first.end, second.end) - max(first.start, second.start)


def _is_repeat(new: Recording, other: Recording) -> bool:
    """Whether each second of `new` in their common time looks like `other` at about that time."""
    if new.path == other.path:
        return other.opening in ("", new.opening)
    start, end = max(new.start, other.start), min(new.end, other.end)
    try:
        times, pictures = _thumbnails(other, start - NAMES_ERR_BY, end + NAMES_ERR_BY, 0.01)
    except CalfnetError:
        return end - start <= PRE_RECORDING
    margin = min(NAMES_ERR_BY, (end - start) / 10)
    for now, picture in zip(*_thumbnails(new, start + margin, end - margin, 1), strict=True):
        first, last = np.searchsorted(times, [now - NAMES_ERR_BY, now + NAMES_ERR_BY])
        differences = abs(pictures[first:last] - picture.astype(int)).max(1)
        if last > first and differences.min() > SAME_PICTURE:
            return False
    return True


def _thumbnails(
    recording: Recording, start: float, end: float, every: float
) -> tuple[np.ndarray, np.ndarray]:
    origin = recording.start
    found = Video(Path(recording.path)).sampled(
        every, start - origin, lambda *_: THUMBNAIL, end - origin
    )
    pairs = [(origin + now, pixels.ravel()) for now, pixels in found]
    pictures = np.reshape([pixels for _, pixels in pairs], (-1, 3 * THUMBNAIL[0] * THUMBNAIL[1]))
    return np.array([now for now, _ in pairs]), pictures

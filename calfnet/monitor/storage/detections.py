"""Scans as bytes: all that the model saw, from which results are recomputed without the video."""

import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from calfnet.monitor.records import Packed, Scan

BOX_STEPS, SCORE_STEPS = 2000, 250
FRAME = np.dtype([("start", "<f8"), ("end", "<f8"), ("animals", "<u2"), ("mounts", "<u2")])


def rounded(rows: np.ndarray) -> np.ndarray:
    """Rows of a box and its scores, as they are stored. So recomputing gives the same results."""
    steps = _steps(rows.shape[1])
    return np.rint(rows * steps) / steps


def pack(scans: Sequence[Scan]) -> Packed:
    frames = np.array([(s.start, s.end, len(s.boxes), len(s.mounts)) for s in scans], FRAME)
    animals = np.concatenate([np.hstack([scan.boxes, scan.scores]) for scan in scans])
    mounts = np.concatenate([scan.mounts for scan in scans])
    # Column by column, like values lie together, and compress better.
    columns = [np.rint(r * _steps(r.shape[1])).astype("<u2").T.tobytes() for r in (animals, mounts)]
    return Packed(scans[0].start, len(scans), zlib.compress(frames.tobytes() + b"".join(columns)))


def unpack(packed: Packed, classes: int) -> Iterator[Scan]:
    content = zlib.decompress(packed.content)
    frames = np.frombuffer(content, FRAME, packed.frames)
    values = np.frombuffer(content, "<u2", offset=frames.nbytes)
    size = (4 + classes) * int(frames["animals"].sum())
    animals = np.ascontiguousarray(values[:size].reshape(4 + classes, -1).T) / _steps(4 + classes)
    mounts = np.ascontiguousarray(values[size:].reshape(5, -1).T) / _steps(5)
    for start, end, animal_count, mount_count in frames.tolist():
        rows = animals[:animal_count]
        yield Scan(start, end, rows[:, :4], rows[:, 4:], mounts[:mount_count])
        animals, mounts = animals[animal_count:], mounts[mount_count:]


def _steps(columns: int) -> np.ndarray:
    return np.array([BOX_STEPS] * 4 + [SCORE_STEPS] * (columns - 4), float)

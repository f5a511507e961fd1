"""What watching a recording finds. Times are seconds on its camera's clock."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import av
import numpy as np

from calfnet.monitor.spans import Span

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of the upright frame."""

TICK = 10
"""Seconds in a step of the stored time budget."""
SAME_PLACE_IOU = 0.5


class Camera(NamedTuple):
    number: int
    name: str
    dated: bool
    """Whether its clock is the Unix epoch's. Otherwise it starts with the camera's one file."""


@dataclass(frozen=True, kw_only=True)
class Recording:
    """One file, or one connection to a stream."""

    identity: str
    camera: Camera
    path: str
    """Empty for a stream."""
    start: float
    end: float
    rate: float = 0.0
    """Frames a second, as stated."""
    faults: tuple[str, ...] = ()
    is_damaged: bool = False
    """The fault may have been the disk's or the network's, so the file gets another try."""
    opening: str = ""
    """A hash of a file's first frame."""


@dataclass(frozen=True, kw_only=True)
class ModelUse:
    """A model, and how it was run on some of the footage."""

    name: str
    """As the user gave it."""
    file: str
    """The results' own copy, relative to their folder."""
    sha256: str
    synthetic: bool
    architecture: str = ""
    every: float
    mounting: str
    least_score: float | None
    """Of the detections that are kept. Format 1 kept none."""


class Scan(NamedTuple):
    """One frame that the model saw, and the time that it stands for."""

    start: float
    end: float
    boxes: np.ndarray
    scores: np.ndarray
    """Of every class, for each box."""
    mounts: np.ndarray
    """Rows of a box and its score, for the class of mounts alone."""
    frame: av.VideoFrame | None = None
    """Kept only where a picture may be made of it."""


class Packed(NamedTuple):
    """Scans that follow one another in one recording, as they are stored."""

    start: float
    frames: int
    content: bytes


@dataclass(kw_only=True)
class Bout:
    track: str
    """Ties bouts together. It is no animal's identity."""
    behaviour: str
    start: float
    end: float
    first: Box
    last: Box
    cut_start: bool = True
    """Whether it came into sight under way, rather than being seen to begin."""
    cut_end: bool = True


@dataclass(kw_only=True)
class Event(Bout):
    confidence: float
    box: Box
    """At the moment of the highest score, which the snapshot shows."""
    snapshot: str = ""
    """Like `clip`, relative to the results' folder. Empty if recomputed without the video."""
    clip: str = ""
    clip_seconds: float = 0.0
    """Where in the clip the snapshot was taken."""


class Alert(NamedTuple):
    """A mount that has just become sure."""

    camera: Camera
    start: float
    confidence: float
    picture: np.ndarray


@dataclass
class Behaviour:
    """All that depends on zones and thresholds. What is under way comes again later, longer."""

    zones: list[str] = field(default_factory=list)
    tallies: dict[int, np.ndarray] = field(default_factory=dict)
    """By tick, a row for the pen and each zone: observed seconds, then animal-seconds by class."""
    bouts: list[Bout] = field(default_factory=list)
    stays: list[Bout] = field(default_factory=list)
    """Bouts of being in a zone, whose name stands for their behaviour."""
    events: list[Event] = field(default_factory=list)


@dataclass
class Findings:
    recording: Recording
    observed: list[Span] = field(default_factory=list)
    behaviour: Behaviour = field(default_factory=Behaviour)
    detections: list[Packed] = field(default_factory=list)
    origin: float = 0.0
    """When the file or the connection that they come from began."""


def iou(first: Box, second: Box) -> float:
    """In plain Python, which for one pair is many times quicker than NumPy."""
    width, height = (min(first[n + 2], second[n + 2]) - max(first[n], second[n]) for n in (0, 1))
    shared = max(0, width) * max(0, height)
    both = sum((right - left) * (bottom - top) for left, top, right, bottom in (first, second))
    return shared / (both - shared + 1e-12)


def joined[Joinable: Bout](
    bouts: Iterable[Joinable], gap: float, pause: float = 0
) -> Iterator[Joinable]:
    """Bouts in order of start, with those made one that go on in the same place.

    That is across `gap` seconds out of sight, as between two files, or `pause` on one track.
    """
    held: deque[Joinable] = deque()
    recent: list[Joinable] = []

    def goes_on(earlier: Bout, later: Bout) -> bool:
        apart = later.start - earlier.end
        unseen = earlier.cut_end and later.cut_start and apart <= gap
        paused = earlier.track == later.track and apart <= pause
        return earlier.behaviour == later.behaviour and apart > -0.01 and (unseen or paused)

    for bout in bouts:
        since = bout.start - max(gap, pause)
        while held and held[0].end < since:
            yield held.popleft()
        recent = [earlier for earlier in recent if earlier.end >= since]
        fits = [(iou(each.last, bout.first), each) for each in recent if goes_on(each, bout)]
        fit, earlier = max(fits, key=lambda pair: pair[0], default=(0, bout))
        if fit >= SAME_PLACE_IOU:
            earlier.end, earlier.last, earlier.cut_end = bout.end, bout.last, bout.cut_end
            earlier.track = bout.track
        else:
            held.append(bout)
            recent.append(bout)
    yield from held

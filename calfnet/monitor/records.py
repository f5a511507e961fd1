"""What watching a recording finds. Times are seconds on its camera's clock."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import av
import numpy as np

from calfnet.data.overlap import areas, shared_areas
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
    """Like `clip`, relative to the results' folder."""
    clip: str = ""
    clip_seconds: float = 0.0
    """Where in the clip the snapshot was taken."""


@dataclass
class Findings:
    """A bout or an event that is still under way comes again in later findings, longer."""

    recording: Recording
    observed: list[Span] = field(default_factory=list)
    tallies: dict[int, np.ndarray] = field(default_factory=dict)
    """For each tick, the observed seconds and then the animal-seconds of each class."""
    bouts: list[Bout] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)


def iou(first: Box, second: Box) -> float:
    boxes = np.array([first, second])
    shared = shared_areas(boxes[:1], boxes[1:]).item()
    return shared / (areas(boxes).sum() - shared + 1e-12)


Joinable = TypeVar("Joinable", bound=Bout)


def joined(bouts: Iterable[Joinable], gap: float, pause: float = 0) -> Iterator[Joinable]:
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

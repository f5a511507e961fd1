"""Which camera took each image, judged by its size and its background."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mode

import cv2
import numpy as np

from calfnet.data.dataset import Sample
from calfnet.data.splitting.recordings import FrameSeries, series_of

# The correlation of two backgrounds' edges, above which they are one view.
SAME_VIEW = 0.3
FEWEST_IMAGES = 20
# Unrelated stills would each be a view, and take quadratic time.
MOST_VIEWS = 200
BACKGROUND_FRAMES = 15


@dataclass
class _View:
    """What one camera shows in one lighting."""

    size: tuple[int, int]
    lighting: str
    stated: str
    edges: np.ndarray
    frames: list[int] = field(default_factory=list)

    def likeness(self, other: "_View") -> float:
        is_apart = self.size != other.size or len({self.stated, other.stated} - {""}) > 1
        lengths = np.linalg.norm(self.edges) * np.linalg.norm(other.edges)
        return -np.inf if is_apart else float(self.edges @ other.edges / (lengths + 1e-9))


def find_cameras(
    samples: Sequence[Sample], thumbnails: Sequence[np.ndarray], recordings: Sequence[FrameSeries]
) -> list[str]:
    """A name for each sample. A stated one holds. With just one camera, the names are empty."""
    views: list[_View] = []
    strays: list[_View] = []
    for part in sorted(_parts(samples, thumbnails, recordings), key=lambda v: -len(v.frames)):
        alike = [view for view in views if view.lighting == part.lighting]
        if (view := max(alike, key=part.likeness, default=None)) and (
            part.likeness(view) >= SAME_VIEW
        ):
            view.frames += part.frames
            view.edges, view.stated = view.edges + part.edges, view.stated or part.stated
        else:
            (views if len(views) < MOST_VIEWS else strays).append(part)
    cameras = _joined(views + strays)
    names = [sample.camera for sample in samples]
    if len(cameras) > 1 or any(names):
        taken = Counter(set(names))
        for camera in cameras:
            frames = sorted(index for view in camera for index in view.frames)
            name = next((v.stated for v in camera if v.stated), "") or _name(samples, frames, taken)
            for index in frames:
                names[index] = names[index] or name
    return names


def _joined(views: list[_View]) -> list[list[_View]]:
    """By night a camera may look like no other view, so it goes with the likeliest of its size."""
    large = [view for view in views if len(view.frames) >= FEWEST_IMAGES]
    cameras = [[view] for view in large if view.lighting == "day"]

    def likeness(view: _View, among: list[list[_View]]) -> float:
        return max((view.likeness(camera[0]) for camera in among), default=-np.inf)

    nights = [view for view in large if view.lighting != "day"]
    nights.sort(key=lambda view: -likeness(view, cameras))
    for view in nights + [view for view in views if len(view.frames) < FEWEST_IMAGES]:
        is_small = len(view.frames) < FEWEST_IMAGES
        free = [each for each in cameras if is_small or each[-1].lighting == "day"]
        if likeness(view, free) > -np.inf:
            max(free, key=lambda camera: view.likeness(camera[0])).append(view)
        elif not is_small:
            cameras.append([view])
    return cameras


def _parts(
    samples: Sequence[Sample], thumbnails: Sequence[np.ndarray], recordings: Sequence[FrameSeries]
) -> list[_View]:
    parts = []
    for recording in recordings:
        alike = defaultdict(list)
        for index in recording.frames:
            alike[samples[index].size, samples[index].camera].append(index)
        for (size, stated), frames in alike.items():
            some = [thumbnails[i] for i in frames[:: -(-len(frames) // BACKGROUND_FRAMES)]]
            background = np.log1p(np.median(some, axis=0), dtype=np.float32)
            edges = cv2.GaussianBlur(background, (0, 0), 1) - cv2.GaussianBlur(
                background, (0, 0), 3
            )
            edges = np.tanh(edges.ravel() / (edges.std() + 1e-6)) * len(frames)
            lighting = mode(samples[index].lighting for index in frames)
            lighting = "night" if lighting == "night" else "day"
            parts.append(_View(size, lighting, stated, edges, frames))
    return parts


def _name(samples: Sequence[Sample], frames: Sequence[int], taken: Counter[str]) -> str:
    """What its images' names begin with, or else their size."""
    names = [series_of(samples[index].name) for index in frames]
    start = os.path.commonprefix(names)  # noqa: RUF071
    name = re.sub(r"-[0-9a-f]{6}_t#ms$|#.*", "", start)[:40].strip("/_-. ")
    name = name or "{1}x{0}".format(*samples[frames[0]].size)
    taken[name] += 1
    return f"{name} {taken[name]}" if taken[name] > 1 else name

"""Pictures from a video file, at intervals or at given times."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from calfnet.data.video.decoding import chosen_frames, frame_pixels
from calfnet.data.video.files import open_video, shortfall, stated_seconds
from calfnet.data.video.reel import Group, Look, Reel, seconds_of

MILLISECOND = 1e-3
Picture = tuple[float, np.ndarray]
"""Seconds from the first frame, to the millisecond, and upright RGB bytes."""
Resize = Callable[[int, int], tuple[int, int]]
"""From a frame's width and height to those that are wanted."""


class Video:
    """Gives pictures in order. Each core decodes one keyframe interval at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.faults: list[str] = []
        """What was wrong with the file, once it has been read to its end."""

    def sampled(
        self, every: float, after: float = -math.inf, resize: Resize | None = None
    ) -> Iterator[Picture]:
        """For each `every` seconds, the frame that is cheapest to reach."""

        def looks(group: Group) -> list[Look]:
            return [look for look in group.looks if round(look.start, 3) > after]

        return self._pictures(every, looks, resize)

    def at(self, times: Collection[float]) -> Iterator[Picture]:
        """The frames at `times`, less those that are damaged or missing."""

        def looks(group: Group) -> list[Look]:
            near = [time for time in times if group.start - MILLISECOND < time < group.end]
            return [
                look
                for look in group.looks
                if any(abs(look.start - time) < MILLISECOND for time in near)
            ]

        return self._pictures(MILLISECOND, looks, None)

    def _pictures(
        self, every: float, looks: Callable[[Group], list[Look]], resize: Resize | None
    ) -> Iterator[Picture]:
        pending: deque[Future[list[Picture]]] = deque()
        threads, missing, end = torch.get_num_threads(), 0, 0.0

        def decoded(group: Group) -> list[Picture]:
            size = resize and resize(reel.stream.width, reel.stream.height)
            return [
                (round(seconds_of(frame), 3), frame_pixels(frame, reel.turns, size))
                for _, frame in chosen_frames(group, reel.stream)
            ]

        def done(most: int) -> Iterator[Picture]:
            nonlocal missing
            while len(pending) > most:
                missing -= len(pictures := pending.popleft().result())
                yield from pictures

        with open_video(self.path) as container, ThreadPoolExecutor(threads) as pool:
            reel = Reel(container, every)
            for group in reel.groups():
                end = group.end
                if wanted := looks(group):
                    missing += len(wanted)
                    pending.append(pool.submit(decoded, group._replace(looks=wanted)))
                yield from done(threads)
            yield from done(0)
        self.faults = reel.faults + shortfall(end, stated_seconds(self.path))
        self.faults += [f"{missing} damaged frames were passed over"] * bool(missing)

"""Pictures from a video file, at intervals or at given times."""

import math
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from calfnet.data.video.decoding import chosen_frames, frame_pixels
from calfnet.data.video.demuxer import Demuxer, Group, SampledFrame, seconds_of
from calfnet.data.video.files import open_video, shortfall, stated_seconds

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
        self,
        every: float,
        after: float = -math.inf,
        resize: Resize | None = None,
        until: float = math.inf,
    ) -> Iterator[Picture]:
        """For each `every` seconds, the frame that is cheapest to reach."""

        def samples(group: Group) -> list[SampledFrame]:
            return [sample for sample in group.samples if after < round(sample.start, 3) < until]

        return self._pictures(every, samples, resize)

    def at(self, times: Collection[float]) -> Iterator[Picture]:
        """The frames at `times`, less those that are damaged or missing."""

        def samples(group: Group) -> list[SampledFrame]:
            near = [time for time in times if group.start - MILLISECOND < time < group.end]
            return [
                sample
                for sample in group.samples
                if any(abs(sample.start - time) < MILLISECOND for time in near)
            ]

        return self._pictures(MILLISECOND, samples, None)

    def _pictures(
        self, every: float, samples: Callable[[Group], list[SampledFrame]], resize: Resize | None
    ) -> Iterator[Picture]:
        pending: deque[Future[list[Picture]]] = deque()
        threads, missing, end = int(os.environ["OMP_NUM_THREADS"].split(",")[0] or 1), 0, 0.0

        def decoded(group: Group) -> list[Picture]:
            size = resize and resize(demuxer.stream.cctx.width, demuxer.stream.cctx.height)
            return [
                (round(seconds_of(frame), 3), frame_pixels(frame, demuxer.turns, size))
                for _, frame in chosen_frames(group, demuxer.stream)
            ]

        def done(most: int) -> Iterator[Picture]:
            nonlocal missing
            while len(pending) > most:
                missing -= len(pictures := pending.popleft().result())
                yield from pictures

        with open_video(self.path) as container, ThreadPoolExecutor(threads) as pool:
            demuxer = Demuxer(container, every)
            for group in demuxer.groups():
                end = group.end
                if wanted := samples(group):
                    missing += len(wanted)
                    pending.append(pool.submit(decoded, group._replace(samples=wanted)))
                yield from done(threads)
            yield from done(0)
        self.faults = demuxer.faults + shortfall(end, stated_seconds(self.path))
        self.faults += [f"{missing} damaged frames were passed over"] * bool(missing)

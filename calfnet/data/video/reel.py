"""A file or a stream as groups of packets, each of which can be decoded on its own.

Time and the choice of frames are settled here, before decoding, so that the decoder can be spared
every packet that no chosen frame depends on.
"""

import itertools
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import av

from calfnet.data.letterbox import Shape

RATE = 90_000
"""Each packet's `pts` is rewritten to count this many a second, from the recording's start."""
LONGEST_FRAME = 2.0
"""Frames further apart than this many seconds, and than the video's usual, leave a gap."""
MOST_REORDERED = 16


class Look(NamedTuple):
    """A stretch of time that one frame stands for."""

    start: float
    end: float
    packet: int
    """The first of its frames in decoding order: the cheapest to reach."""


class Group(NamedTuple):
    packets: list[av.Packet]
    """In decoding order, from a keyframe."""
    borrowed: list[av.Packet]
    """The next group's first packets, which hold this one's last frames in an open GOP."""
    looks: list[Look]
    start: float
    end: float


def seconds_of(packet: av.Packet | av.VideoFrame) -> float:
    return (packet.pts or 0) / RATE


class Reel:
    """Frames are chosen `every` so many seconds, to the end or for as long as `going_on` holds."""

    def __init__(
        self,
        container: av.container.InputContainer,
        every: float,
        going_on: Callable[[], bool] = lambda: True,
    ) -> None:
        self.container, self.every, self.going_on = container, every, going_on
        self.stream = container.streams.video[0]
        self.step = 1 / float(self.stream.guessed_rate or 25)
        self.turns = 0
        """Quarter turns that set a frame upright. Known once a group has been read."""
        self.faults: list[str] = []
        self._untimed = 0

    @property
    def size(self) -> Shape:
        """Of an upright frame."""
        size = (self.stream.height or 1, self.stream.width or 1)
        return size[::-1] if self.turns % 2 else size

    def groups(self) -> Iterator[Group]:
        packets: list[av.Packet] = []
        coming: list[av.Packet] = []
        for packet in self._timed():
            if coming and seconds_of(packet) < seconds_of(coming[0]):
                coming.append(packet)
                continue
            if coming:
                yield self._group(packets, coming)
                packets, coming = coming, []
            if not packets:
                if packet.is_keyframe:
                    self._find_turns(packet)
                    packets = [packet]
            elif packet.is_keyframe and self._slot(packet) > self._slot(packets[0]):
                coming = [packet]
            else:
                packets.append(packet)
        if packets:
            yield self._group(packets, coming)
        if coming:
            yield self._group(coming, [])
        if self._untimed > MOST_REORDERED:
            self.faults.append(
                f"it lacks timestamps, so {1 / self.step:g} frames a second are assumed"
            )

    def _timed(self) -> Iterator[av.Packet]:
        unit = float(self.stream.time_base or 0)
        recent = deque([-self.step], MOST_REORDERED)
        offset = None
        try:
            for packet in self.container.demux(self.stream):
                if not self.going_on():
                    return
                if not packet.size:
                    continue
                stamp = packet.dts if packet.pts is None else packet.pts
                now = max(recent) + self.step
                if stamp is None:
                    self._untimed += 1
                else:
                    if packet.is_discard and offset is None:  # A trimmed MP4 starts before zero.
                        offset = -(self.stream.start_time or 0) * unit
                    # Joined recordings start their timestamps again.
                    if offset is None or (
                        packet.is_keyframe
                        and stamp * unit + offset < recent[-1]
                        and not packet.is_discard
                    ):
                        offset = now - stamp * unit
                    now = stamp * unit + offset
                recent.append(now)
                packet.pts, packet.dts, packet.time_base = (
                    round(now * RATE),
                    None,
                    Fraction(1, RATE),
                )
                yield packet
        except av.FFmpegError as error:
            self.faults.append(f"it ends early: {error.strerror}")

    def _find_turns(self, keyframe: av.Packet) -> None:
        """Only the container's own decoder tells the rotation, and only with a frame."""
        decoder = self.stream.codec_context
        with suppress(av.FFmpegError):
            for frame in decoder.decode(av.Packet(bytes(keyframe))) or decoder.decode(None):
                self.turns = round(frame.rotation / 90)

    def _slot(self, packet: av.Packet) -> int:
        return int((seconds_of(packet) + 1e-3) // self.every)

    def _group(self, packets: list[av.Packet], coming: list[av.Packet]) -> Group:
        start = max(0.0, seconds_of(packets[0]))
        limit = seconds_of(coming[0]) if coming else float("inf")
        frames = sorted(
            (seconds_of(packet), index, self._slot(packet))
            for index, packet in enumerate(packets + coming)
            if start <= seconds_of(packet) < limit
        )
        steps = [b - a for a, b in itertools.pairwise([*(frame[0] for frame in frames), limit])]
        longest = max(LONGEST_FRAME, 2.5 * self.step)
        usual = statistics.median([step for step in steps if step <= longest] or [self.step])
        looks: list[Look] = []
        previous = None
        for (now, index, slot), step in zip(frames, steps, strict=True):
            end = now + (step if step <= longest else usual)
            # The next keyframe serves its slot more cheaply than the frames before it.
            served = bool(coming) and slot == self._slot(coming[0])
            if previous is not None and (slot == previous or served):
                first = looks[-1].packet
                looks[-1] = Look(looks[-1].start, end, first if served else min(first, index))
            else:
                looks.append(Look(now, end, index))
            previous = slot if step <= longest else None
        return Group(packets, coming, looks, start, looks[-1].end if looks else start)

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
from av.bitstream import BitStreamFilterContext

from calfnet.data.letterbox import Shape

RATE = 90_000
"""Each packet's `pts` is rewritten to count this many a second, from the recording's start."""
TIME_BASE = Fraction(1, RATE)
LONGEST_FRAME = 2.0
"""Frames further apart than this many seconds, and than the video's usual, leave a gap."""
MOST_REORDERED = 16


class SampledFrame(NamedTuple):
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
    samples: list[SampledFrame]
    start: float
    end: float
    is_whole: bool = True
    """False if it comes again with more packets, and the sampled frames that follow these."""


def seconds_of(packet: av.Packet | av.VideoFrame) -> float:
    return (packet.pts or 0) / RATE


class Demuxer:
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
        self.ended_early = False
        self._untimed = 0

    @property
    def size(self) -> Shape:
        """Of an upright frame."""
        size = (self.stream.cctx.height or 1, self.stream.cctx.width or 1)
        return size[::-1] if self.turns % 2 else size

    def groups(self, promptly: bool = False) -> Iterator[Group]:
        """`promptly` gives each sampled frame as its time ends, and not at the next keyframe."""
        packets: list[av.Packet] = []
        coming: list[av.Packet] = []
        given, latest = 0, 0.0
        for packet in self._timed():
            if coming and seconds_of(packet) < seconds_of(coming[0]):
                coming.append(packet)
                continue
            if coming:
                yield self._group(packets, given, coming)
                earlier = [] if coming[0].is_keyframe else packets
                packets, given, coming = earlier + coming, len(earlier), []
            if not packets:
                if packet.is_keyframe:
                    self._find_turns(packet)
                    packets = [packet]
            elif (packet.is_keyframe or (promptly and seconds_of(packet) > latest)) and (
                self._slot(packet) > self._slot(packets[given]) or (packet.is_keyframe and given)
            ):
                coming = [packet]
            else:
                packets.append(packet)
            latest = max(latest, seconds_of(packet))
        if packets:
            yield self._group(packets, given, coming)
        if coming and coming[0].is_keyframe:
            yield self._group(coming, 0, [])
        if self._untimed > MOST_REORDERED:
            self.faults.append(
                f"it lacks timestamps, so {1 / self.step:g} frames a second are assumed"
            )

    def _packets(self) -> Iterator[av.Packet]:
        """A raw stream has no timestamps, so its frames are timed by their order of showing."""
        packets = self.container.demux(self.stream)
        if self.container.format.name not in ("h264", "hevc"):
            yield from packets
            return
        ordered = BitStreamFilterContext("dts2pts", self.stream)
        duration, first = round(self.step / (self.stream.time_base or 1)), None
        for packet in packets:
            if packet.size:
                packet.pts, packet.dts, packet.duration = None, self._untimed * duration, duration
                self._untimed += 1
            try:
                ready = ordered.filter(packet if packet.size else None)
            except av.FFmpegError:  # The decoder finds the gap that damage leaves.
                continue
            for each in ready:
                first = each.pts if first is None else first
                if each.pts is None and not packet.size:  # The filter misses the very last frame.
                    each.pts = (first or 0) + (self._untimed - 1) * duration
                yield each

    def _timed(self) -> Iterator[av.Packet]:
        unit = float(self.stream.time_base or 0)
        recent = deque([-self.step], MOST_REORDERED)
        offset = None
        try:
            for packet in self._packets():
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
                packet.pts, packet.dts, packet.time_base = round(now * RATE), None, TIME_BASE
                yield packet
        except av.FFmpegError as error:
            self.faults.append(f"it ends early: {error.strerror}")
            self.ended_early = True

    def _find_turns(self, keyframe: av.Packet) -> None:
        """Only the container's own decoder tells the rotation, and only with a frame."""
        decoder = self.stream.cctx
        with suppress(av.FFmpegError):
            for frame in decoder.decode(av.Packet(bytes(keyframe))) or decoder.decode(None):
                self.turns = round(frame.rotation / 90)

    def _slot(self, packet: av.Packet) -> int:
        return int((seconds_of(packet) + 1e-3) // self.every)

    def _group(self, packets: list[av.Packet], given: int, coming: list[av.Packet]) -> Group:
        """With the sampled frames of all but the first `given` packets."""
        start = max(0.0, seconds_of(packets[given]))
        limit = seconds_of(coming[0]) if coming else float("inf")
        frames = sorted(
            (seconds_of(packet), index, self._slot(packet))
            for index, packet in enumerate(packets[given:] + coming, given)
            if start <= seconds_of(packet) < limit
        )
        steps = [b - a for a, b in itertools.pairwise([*(frame[0] for frame in frames), limit])]
        longest = max(LONGEST_FRAME, 2.5 * self.step)
        usual = statistics.median([step for step in steps if step <= longest] or [self.step])
        samples: list[SampledFrame] = []
        previous = None
        for (now, index, slot), step in zip(frames, steps, strict=True):
            end = now + (step if step <= longest else usual)
            # The next keyframe serves its slot more cheaply than the frames before it.
            served = bool(coming) and slot == self._slot(coming[0])
            if previous is not None and (slot == previous or served):
                first = samples[-1].packet
                samples[-1] = SampledFrame(
                    samples[-1].start, end, first if served else min(first, index)
                )
            else:
                samples.append(SampledFrame(now, end, index))
            previous = slot if step <= longest else None
        end, is_whole = samples[-1].end if samples else start, not coming or coming[0].is_keyframe
        return Group(packets, coming, samples, max(0.0, seconds_of(packets[0])), end, is_whole)

"""The chosen frames of one group of packets."""

import bisect
import itertools
from collections.abc import Iterator

import av
import numpy as np

from calfnet.data.video.demuxer import Group, SampledFrame, seconds_of


def chosen_frames(
    group: Group, stream: av.VideoStream
) -> Iterator[tuple[SampledFrame, av.VideoFrame]]:
    """Each sampled frame, as far as the first damage: what follows it depends on it."""
    return Decoder(stream).chosen_frames(group)


class Decoder:
    """Goes on from where it stopped when a group that was not whole comes again."""

    def __init__(self, stream: av.VideoStream) -> None:
        self._stream = stream
        self._packets: list[av.Packet] = []
        self._needed: set[int] = set()
        self._frames: Iterator[av.VideoFrame] = iter(())

    def chosen_frames(self, group: Group) -> Iterator[tuple[SampledFrame, av.VideoFrame]]:
        packets = group.packets + group.borrowed
        wanted = {sample.packet for sample in group.samples}
        starts = [sample.start - 1e-6 for sample in group.samples]
        enough = packets[: max(wanted) + 1] if group.is_whole else packets
        done = -1
        # Some streams refer to frames that they mark as unreferenced. They are decoded in full.
        for some, needed in ((enough, wanted), (packets, set(range(len(packets))))):
            if not self._packets or self._packets[0] is not packets[0]:
                self._packets, self._needed = [], set()
                self._frames = _decode(self._packets, self._needed, self._stream)
            self._packets += some[len(self._packets) :]
            self._needed |= needed
            for frame in self._frames:
                index = bisect.bisect(starts, seconds_of(frame)) - 1
                if index > done and seconds_of(frame) < group.samples[index].end - 1e-6:
                    done = index
                    yield group.samples[index], frame
                    if done == len(starts) - 1:
                        return
            self._packets = []


def _decode(
    packets: list[av.Packet], needed: set[int], stream: av.VideoStream
) -> Iterator[av.VideoFrame]:
    """`packets` and `needed` may grow between one frame and the next."""
    source = stream.cctx
    decoder = av.CodecContext.create(source.codec, "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.extradata, decoder.thread_count = source.extradata, 1
    decoder.width, decoder.height = source.width, source.height
    if source.name == "hevc":  # Unlike H.264's decoder, it would conceal damage without a sign.
        decoder.options = {"err_detect": "explode"}
    if source.name == "rawvideo" and source.pix_fmt:
        decoder.pix_fmt = source.pix_fmt
    for index, packet in enumerate(itertools.chain(packets, [None])):
        damaged = packet is not None and packet.is_corrupt
        decoder.skip_frame = "DEFAULT" if index in needed else "NONREF"
        try:
            frames = decoder.decode(None if damaged else packet)
        except av.FFmpegError:
            if packet is not None and seconds_of(packet) < seconds_of(packets[0]):
                continue  # It refers to the group before, which has decoded it.
            return
        for frame in frames:
            if frame.is_corrupt:
                return
            yield frame
        if damaged:
            return


def frame_pixels(
    frame: av.VideoFrame, turns: int, size: tuple[int, int] | None = None
) -> np.ndarray:
    """The frame as RGB bytes, scaled to the width and height `size`, then given quarter `turns`."""
    width, height = size or (frame.width, frame.height)
    pixels = frame.to_ndarray(
        width=width, height=height, format="rgb24", interpolation="AREA", threads=1
    )
    return np.ascontiguousarray(np.rot90(pixels, turns))

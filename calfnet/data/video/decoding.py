"""The chosen frames of one group of packets."""

import bisect
from collections.abc import Iterator

import av
import numpy as np

from calfnet.data.video.reel import Group, Look, seconds_of


def chosen_frames(group: Group, stream: av.VideoStream) -> Iterator[tuple[Look, av.VideoFrame]]:
    """A frame for each look, as far as the first damage: what follows it depends on it."""
    packets = group.packets + group.borrowed
    wanted = {look.packet for look in group.looks}
    starts = [look.start - 1e-6 for look in group.looks]
    done = -1
    # Some streams refer to frames that they mark as unreferenced. They are then decoded in full.
    for some, needed in ((packets[: max(wanted) + 1], wanted), (packets, set(range(len(packets))))):
        for frame in _decode(some, needed, stream):
            index = bisect.bisect(starts, seconds_of(frame)) - 1
            if index > done and seconds_of(frame) < group.looks[index].end - 1e-6:
                done = index
                yield group.looks[index], frame
        if done == len(starts) - 1:
            return


def _decode(
    packets: list[av.Packet], needed: set[int], stream: av.VideoStream
) -> Iterator[av.VideoFrame]:
    source = stream.codec_context
    decoder = av.CodecContext.create(source.codec, "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.extradata, decoder.thread_count = source.extradata, 1
    decoder.width, decoder.height = source.width, source.height
    if source.name == "hevc":  # Unlike H.264's decoder, it would conceal damage without a sign.
        decoder.options = {"err_detect": "explode"}
    if source.name == "rawvideo":
        decoder.pix_fmt = source.pix_fmt
    for index, packet in enumerate([*packets, None]):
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

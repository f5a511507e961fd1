"""Synthetic video of the benchmark pen, with the truth of its simulation."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from benchmarks.pen import SCENE
from calfnet.data.pen import LIGHTINGS, Pen, moments
from calfnet.data.pen_pictures import Camera
from calfnet.data.video.files import stated_seconds
from calfnet.environment import home
from calfnet.files import replacing

MILLISECOND = Fraction(1, 1000)
TRUTH_STEP = 0.05
H264 = ("libx264", {"preset": "veryfast", "crf": "23"})
H265 = ("libx265", {"preset": "veryfast", "crf": "23", "x265-params": "log-level=none"})
# As a barn camera writes it: 4 Mbit/s at 25 fps, with a keyframe every 2 s.
CAMERA_H265 = "log-level=none:bitrate=4000:keyint=50:min-keyint=50:scenecut=0:open-gop=0"
PIECE_SECONDS = 12

Pictures = Iterable[tuple[float, np.ndarray]]


class Mount(NamedTuple):
    start: float
    end: float
    x: float
    y: float
    """A point on the pair, in the pen's units."""


def scene(seed: int) -> Pen:
    return Pen(seed=seed, lighting=LIGHTINGS[seed % len(LIGHTINGS)], **SCENE)


def pictures(pen: Pen, seconds: float, fps: int, width: int = 640) -> Pictures:
    camera = Camera(pen, width)
    for now, animals in itertools.islice(moments(pen, 1 / fps), round(seconds * fps)):
        yield now, camera.picture(now, animals).pixels


def truth(pen: Pen, seconds: float) -> tuple[Counter[str], Counter[str], list[Mount]]:
    """Each behaviour's animal-ticks and bouts, and every mount. Hidden animals count too."""
    ticks = list(itertools.islice(moments(pen, TRUTH_STEP), round(seconds / TRUTH_STEP)))
    budget: Counter[str] = Counter()
    bouts: Counter[str] = Counter()
    mounts = []
    for index in range(pen.animals):
        life = ((now, animals[index]) for now, animals in ticks)
        for behaviour, run in itertools.groupby(life, lambda tick: tick[1].behaviour):
            times, (animal, *_) = zip(*run, strict=True)
            budget[behaviour] += len(times)
            bouts[behaviour] += 1
            if behaviour == "mounting":
                body = (animal.x, animal.y - 0.35 * pen.length)
                mounts.append(Mount(times[0], times[-1] + TRUTH_STEP, *body))
    return budget, bouts, mounts


def write_video(
    path: Path, frames: Pictures, fps: int, codec: tuple[str, dict[str, str]] = H264
) -> Path:
    """Encode RGB pictures at their own times, in the container that `path` names."""
    with av.open(path, "w") as container:
        stream: Any = None
        for now, pixels in frames:
            if stream is None:
                height, width = pixels.shape[:2]
                stream = container.add_stream(codec[0], fps, codec[1], width=width, height=height)
                stream.cctx.time_base = MILLISECOND
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = round(now * 1000), MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def cached(name: str, frames: Pictures, fps: int, codec: tuple[str, dict[str, str]]) -> Path:
    path = home() / "cache" / "benchmark-video" / name
    if not path.exists():
        with replacing(path) as draft:
            write_video(draft.with_suffix(path.suffix), frames, fps, codec).replace(draft)
    return path


def pen_video(seed: int, seconds: int, fps: int) -> Path:
    """640 x 360 H.264, with a keyframe every 2 s."""
    codec = (H264[0], H264[1] | {"g": str(2 * fps)})
    return cached(
        f"pen-{seed}-{seconds}s-{fps}.mp4", pictures(scene(seed), seconds, fps), fps, codec
    )


def camera_video(seconds: int, b_frames: int) -> Path:
    """1080p H.265. One piece is encoded, and repeated to the length."""
    codec = (H265[0], {"preset": "veryfast", "x265-params": f"{CAMERA_H265}:bframes={b_frames}"})
    frames = pictures(scene(30_000), PIECE_SECONDS, 25, 1920)
    return looped(cached(f"1080p-b{b_frames}.mp4", frames, 25, codec), seconds)


def substream_video(seconds: int, b_frames: int) -> Path:
    """640 x 360 H.264 at 512 kbit/s, likewise."""
    settings = f"bitrate=512:keyint=50:min-keyint=50:scenecut=0:force-cfr=1:bframes={b_frames}"
    codec = (H264[0], {"preset": "veryfast", "x264-params": settings})
    frames = pictures(scene(30_000), PIECE_SECONDS, 25)
    return looped(cached(f"360p-b{b_frames}.mp4", frames, 25, codec), seconds)


def looped(piece: Path, seconds: int) -> Path:
    """A video at 25 fps, repeated to the length."""
    path = piece.with_stem(f"{piece.stem}-{seconds}s")
    if not path.exists():
        with replacing(path) as draft, av.open(draft, "w", "mp4") as out, av.open(piece) as first:
            stream = out.add_stream_from_template(first.streams.video[0])
            for packet in itertools.islice(repeated(piece), seconds * 25):
                packet.stream = stream
                out.mux(packet)
    return path


def repeated(piece: Path) -> Iterator[av.Packet]:
    """The file's packets, over and over, with times that go on."""
    for start in itertools.count(0, stated_seconds(piece)):
        with av.open(piece) as container:
            for packet in container.demux(video=0):
                if packet.pts is not None and packet.dts is not None:
                    shift = round(start / packet.time_base)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    yield packet

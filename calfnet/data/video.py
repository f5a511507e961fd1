"""A video file as timed frames. Recorders vary their frame rate, so time comes from timestamps."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np

from calfnet.data.formats.folder import list_files, with_suffix
from calfnet.data.inspection import MAX_PIXELS
from calfnet.errors import CalfnetError

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mkv", ".avi", ".mov", ".ts", ".mts", ".webm", ".flv", ".mpg", ".wmv"),
    *(".asf", ".dav", ".h264", ".h265", ".264", ".265", ".hevc"),  # As recorders write them.
)
END_BYTES = 2**20


def video_files(path: Path) -> list[Path]:
    """The file itself, or the videos below a folder."""
    if not path.exists():
        raise CalfnetError(f"{path} does not exist.")
    return with_suffix(list_files(path), *VIDEO_SUFFIXES) if path.is_dir() else [path]


def identity_of(path: Path) -> str:
    """A hash of a file's size and both its ends: hashing hours of video would take minutes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(END_BYTES)
        file.seek(max(0, size - END_BYTES))
        return hashlib.sha256(head + file.read() + str(size).encode()).hexdigest()


class Video:
    """Yields each frame with its seconds since the first, in order, past any damaged packets."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.faults: list[str] = []
        """What was wrong with the file, once it has been read to its end."""

    def __iter__(self) -> Iterator[tuple[float, av.VideoFrame]]:
        with self.open() as container:
            stream = container.streams.video[0]
            stream.thread_type = "AUTO"
            step = 1 / float(stream.guessed_rate or 25)
            now, previous = -step, None
            for frame in self._decode(container):
                # A raw stream has no timestamps, and joined recordings start theirs again.
                stamp = None if frame.pts is None else frame.time
                advanced = stamp is not None and previous is not None and stamp >= previous
                now += stamp - previous if advanced else step  # type: ignore[operator]
                previous = stamp
                yield now, frame
            self.faults += shortfall(now + step, _seconds(container))

    def stated_seconds(self) -> float | None:
        """The length that the file's header claims."""
        with self.open() as container:
            return _seconds(container)

    def open(self) -> av.container.InputContainer:
        try:
            container = av.open(str(self.path.absolute()), metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            raise CalfnetError(
                f"{self.path} does not open as a video: {error.strerror}. "
                "A recording that was cut off may lack its index."
            ) from error
        return with_video(container, str(self.path))

    def _decode(self, container: av.container.InputContainer) -> Iterator[av.VideoFrame]:
        stream, damaged = container.streams.video[0], 0
        try:
            for packet in container.demux(stream):
                try:
                    frames = stream.decode(packet)
                except av.FFmpegError:
                    damaged += 1
                    continue
                yield from (frame for frame in frames if not frame.is_corrupt)
        except av.FFmpegError as error:
            self.faults.append(f"it ends early: {error.strerror}")
        if damaged:
            self.faults.append(f"{damaged} damaged packets were passed over")


def with_video(container: av.container.InputContainer, name: str) -> av.container.InputContainer:
    """The container, if it holds video that can be decoded. Otherwise it is closed."""
    streams = container.streams.video
    if streams and streams[0].codec_context and streams[0].width * streams[0].height <= MAX_PIXELS:
        return container
    container.close()
    raise CalfnetError(
        f"{name} holds no video of a known codec and up to {MAX_PIXELS // 10**6} MP."
    )


def shortfall(decoded: float, stated: float | None) -> list[str]:
    """The fault of a file that ends well before its header says."""
    if stated and decoded < 0.95 * stated - 1:
        return [f"only {decoded:.0f} s of its {stated:.0f} s could be decoded"]
    return []


def _seconds(container: av.container.InputContainer) -> float | None:
    return container.duration / av.time_base if container.duration else None


def frame_pixels(
    frame: av.VideoFrame, size: tuple[int, int] | None = None, turns: int | None = None
) -> np.ndarray:
    """The upright frame as RGB bytes. `size` is a width and height before any rotation."""
    width, height = size or (frame.width, frame.height)
    pixels = frame.to_ndarray(
        width=width, height=height, format="rgb24", interpolation="AREA", threads=1
    )
    return np.ascontiguousarray(np.rot90(pixels, quarter_turns(frame) if turns is None else turns))


def quarter_turns(frame: av.VideoFrame) -> int:
    return round(frame.rotation / 90)

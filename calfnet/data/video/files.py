"""Finding, identifying and opening video files."""

import hashlib
from pathlib import Path

import av

from calfnet.data.formats.folder import list_files, with_suffix
from calfnet.data.inspection import MAX_PIXELS
from calfnet.data.video.demuxer import Demuxer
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


def opening_of(path: Path) -> str:
    """A hash of the first frame, which tells a file that has grown from one that was replaced."""
    with open_video(path) as container:
        return hashlib.sha256(bytes(next(container.demux(video=0)))).hexdigest()


def open_video(path: Path) -> av.container.InputContainer:
    try:
        container = av.open(str(path.absolute()))
    except (av.FFmpegError, OSError) as error:
        raise CalfnetError(
            f"{path} does not open as a video: {error.strerror}. "
            "A recording that was cut off may lack its index."
        ) from error
    return with_video(container, str(path))


def stated_seconds(path: Path) -> float:
    """The length that the file's header claims, or 0."""
    with open_video(path) as container:
        return (container.duration or 0) / av.time_base


def seconds_in(path: Path) -> float:
    """Its stated length or, where there is none, as in a raw stream, that of its packets."""
    if stated := stated_seconds(path):
        return stated
    with open_video(path) as container:
        return max((group.end for group in Demuxer(container, 1).groups()), default=0.0)


def with_video(container: av.container.InputContainer, name: str) -> av.container.InputContainer:
    """The container, if it holds video that can be decoded. Otherwise it is closed."""
    streams = container.streams.video
    if streams and (codec := streams[0].cctx) and codec.width * codec.height <= MAX_PIXELS:
        return container
    container.close()
    raise CalfnetError(
        f"{name} holds no video of a known codec and up to {MAX_PIXELS // 10**6} MP."
    )


def shortfall(decoded: float, stated: float) -> list[str]:
    """The fault of a file that ends well before its header says."""
    if decoded < 0.95 * stated - 1:
        return [f"only {decoded:.0f} s of its {stated:.0f} s could be decoded"]
    return []

"""Videos and stills without labels."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from calfnet.data.checks.problems import Problem
from calfnet.data.dataset import Sample
from calfnet.data.formats.folder import IMAGE_SUFFIXES
from calfnet.data.images import as_jpeg
from calfnet.data.inspection import Inspection
from calfnet.data.stills import files_in, inspect_stills, is_still
from calfnet.data.video.files import VIDEO_SUFFIXES, identity_of, seconds_in, stated_seconds
from calfnet.data.video.sampling import Video
from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.progress import progress, say

# To learn from, frames are taken evenly from all the footage: this many, and this close, at most.
MOST_FRAMES, LEAST_SECONDS = 5000, 0.25
LONGEST_SIDE = 1280


@dataclass(frozen=True)
class VideoFile:
    path: Path
    identity: str

    def frame_name(self, seconds: float) -> str:
        """Distinct for namesakes from other cameras."""
        stem = _safe(self.path.stem) or "video"
        return f"{stem}-{self.identity[:6]}_t{round(seconds * 1000):09}ms.jpg"


class Footage(NamedTuple):
    videos: list[VideoFile]
    stills: dict[Path, Inspection]
    problems: list[Problem]


def open_footage(paths: Sequence[Path]) -> Footage:
    """Each distinct video and still that opens. One that does not is reported."""
    files = files_in(paths, *VIDEO_SUFFIXES, *IMAGE_SUFFIXES)
    stills, faults = inspect_stills(filter(is_still, files))
    problems = [Problem("note", "unreadable image", fault) for fault in faults]
    videos: dict[str, VideoFile] = {}
    for path in (file for file in files if not is_still(file)):
        try:
            stated_seconds(path)
        except CalfnetError as error:
            problems.append(Problem("note", "unreadable video", str(error).rstrip(".")))
        else:
            videos.setdefault(identity := identity_of(path), VideoFile(path.resolve(), identity))
    if not (videos or stills):
        raise CalfnetError(
            f"{problems[0]}." if problems else f"{paths[0]} holds no video or image."
        )
    distinct = {image.digest: path for path, image in reversed(list(stills.items()))}
    return Footage(
        sorted(videos.values(), key=lambda video: video.frame_name(0)),
        {path: stills[path] for path in sorted(distinct.values())},
        problems,
    )


def still_name(path: Path) -> str:
    """Its name among stills from other folders, which may have namesakes."""
    place = hashlib.sha256(bytes(path.parent) + path.suffix.encode()).hexdigest()[:6]
    return f"{_safe(path.parent.name)[:20]}-{place}_{_safe(path.stem[-60:])}{path.suffix}"


def frames_to_learn_from(paths: Sequence[Path]) -> list[Sample]:
    """Samples without boxes. A video's frames are kept in the cache."""
    videos, stills, problems = open_footage(paths)
    for problem in problems:
        say(f"Note: {problem}.")
    most = MOST_FRAMES // 2 if videos and stills else MOST_FRAMES
    every = max(LEAST_SECONDS, math.floor(sum(seconds_in(video.path) for video in videos) / most))
    sampled = [f for video in progress(videos, "Sampling videos") for f in _sampled(video, every)]
    frames, _ = inspect_stills(_thinned(sampled, most))
    named = {path: path.name for path in frames}
    for path in _thinned(list(stills), most):
        roots = (r.absolute() for r in paths if r.is_dir() and path.is_relative_to(r.absolute()))
        named[path] = path.relative_to(next(roots, path.parent)).as_posix()
    images = {**frames, **stills}
    return [images[path].sample(name, path) for path, name in named.items()]


def _sampled(video: VideoFile, every: float) -> list[Path]:
    folder = home() / "cache" / "footage" / f"{video.identity[:24]}-{every:g}"

    def shrunk(width: int, height: int) -> tuple[int, int]:
        scale = min(1, LONGEST_SIDE / max(width, height))
        return round(width * scale), round(height * scale)

    if not (folder / "complete").exists():
        for seconds, pixels in (source := Video(video.path)).sampled(every, resize=shrunk):
            with replacing(folder / video.frame_name(seconds)) as draft:
                draft.write_bytes(as_jpeg(pixels))
        with replacing(folder / "complete") as draft:
            draft.write_text("\n".join(source.faults))
    for fault in (folder / "complete").read_text().splitlines():
        say(f"Note: {video.path}: {fault}.")
    return sorted(folder.glob("*.jpg"))


def _thinned(paths: Sequence[Path], most: int) -> list[Path]:
    count = min(most, len(paths))
    return [paths[index * len(paths) // count] for index in range(count)]


def _safe(text: str) -> str:
    """For a file's name and a spreadsheet's cell."""
    return re.sub(r"[^\w.-]", "_", text).lstrip(".-")[:60]

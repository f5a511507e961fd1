"""From videos to a folder of frames to label, with a manifest of where each came from."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from calfnet.data.formats.folder import Folder
from calfnet.data.frames.candidates import (
    Candidates,
    Footage,
    embed_footage,
    save_candidates,
    saved_candidates,
)
from calfnet.data.frames.clusters import nearest_to_centres
from calfnet.data.frames.proposals import Proposer, write_proposals
from calfnet.data.problems import Problem
from calfnet.data.threads import Spread
from calfnet.data.video.files import stated_seconds, video_files
from calfnet.data.video.sampling import Video
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.progress import progress, say

MANIFEST = "frames.csv"


class Frame(NamedTuple):
    footage: Footage
    seconds: float

    @property
    def name(self) -> str:
        return f"{self.footage.name}_t{round(self.seconds * 1000):09}ms.jpg"


class Chosen(NamedTuple):
    frames: list[Frame]
    sampled: int
    problems: list[Problem]


def choose_frames(
    videos: Sequence[Path],
    count: int,
    out: Path,
    *,
    every: float,
    embedder: str,
    proposer: Proposer | None = None,
    spread: Spread = map,
    spread_embedding: Spread = map,
) -> Chosen:
    """Write `count` frames that cover what the videos show. No file in `out` is replaced."""
    embedder = str(Path(embedder).resolve()) if Path(embedder).is_dir() else embedder
    footage, problems = _open_all(videos, every, embedder)
    _write_manifest(out, [])  # Fails now, rather than after the work, if `out` cannot be written.
    found = _embed_all(footage, embedder, spread_embedding)
    for video, candidates in found.items():
        problems += [
            Problem("note", "damaged video", str(f), str(video.path)) for f in candidates.faults
        ]
    owners = [video for video, candidates in found.items() for _ in candidates.seconds]
    if not owners:
        raise CalfnetError(f"{problems[0]}.")
    seconds = np.concatenate([candidates.seconds for candidates in found.values()])
    embeddings = np.concatenate([c.embeddings for c in found.values() if len(c.seconds)])
    frames = [Frame(owners[i], float(seconds[i])) for i in nearest_to_centres(embeddings, count)]
    if len(frames) < count:
        message = f"there are only {len(frames)} different frames, {every:g} s apart: lower --every"
        problems.append(Problem("note", "few frames", message))
    _write_frames(frames, out, spread)
    _write_manifest(out, frames)
    if proposer:
        for frame in progress(frames, "Proposing boxes"):
            write_proposals(out / frame.name, proposer)
    return Chosen(frames, len(owners), problems)


def _open_all(
    videos: Sequence[Path], every: float, embedder: str
) -> tuple[list[Footage], list[Problem]]:
    """Each distinct video that opens. One that does not is reported, and the rest go on."""
    paths = [file for path in videos for file in video_files(path)]
    footage: dict[str, Footage] = {}
    problems = []
    for path in paths:
        try:
            stated_seconds(path)
        except CalfnetError as error:
            problems.append(Problem("note", "unreadable video", str(error).rstrip(".")))
        else:
            video = Footage.of(path, every, embedder)
            footage.setdefault(video.identity, video)
    if not footage:
        raise CalfnetError(f"{problems[0]}." if problems else f"{videos[0]} holds no video files.")
    return sorted(footage.values(), key=lambda video: video.name), problems


def _embed_all(footage: list[Footage], embedder: str, spread: Spread) -> dict[Footage, Candidates]:
    found = {v: saved for v in footage if (saved := saved_candidates(v)) and saved.complete}
    if left := [video for video in footage if video not in found]:
        source = "" if Path(embedder).is_dir() else ", which its first use downloads"
        say(f"Embedding {len(left)} of {len(footage)} videos with {embedder}{source}.")
    for video, candidates in zip(
        left, progress(spread(embed_footage, left), "Videos", len(left)), strict=True
    ):
        save_candidates(video, candidates)
        found[video] = candidates
    return {video: found[video] for video in footage}


def _write_frames(frames: Sequence[Frame], out: Path, spread: Spread) -> None:
    by_video: dict[Footage, list[Frame]] = {}
    for frame in frames:
        if not (out / frame.name).exists():
            by_video.setdefault(frame.footage, []).append(frame)
    for pictures in progress(
        spread(_encode, list(by_video.values())), "Writing frames", len(by_video)
    ):
        for name, content in pictures.items():
            with replacing(out / name) as draft:
                draft.write_bytes(content)


def _encode(frames: Sequence[Frame]) -> dict[str, bytes]:
    """Frames of one video as JPEG."""
    path, names = frames[0].footage.path, {frame.seconds: frame.name for frame in frames}
    quality = [cv2.IMWRITE_JPEG_QUALITY, 95]
    pictures = {
        names[now]: cv2.imencode(".jpg", pixels[..., ::-1], quality)[1].tobytes()
        for now, pixels in Video(path).at(names)
        if now in names
    }
    if len(pictures) < len(names):
        raise CalfnetError(f"{path} changed while it was read. Run the command again.")
    return pictures


def _write_manifest(out: Path, frames: Sequence[Frame]) -> None:
    """Add rows for frames that the manifest does not name yet, and leave the others as they are."""
    manifest = out / MANIFEST
    try:
        out.mkdir(parents=True, exist_ok=True)
        before = Folder(out).read_text(manifest) if manifest.exists() else ""
        if before.strip() and not re.match(r"\W*image\W+video\W+seconds\b", before):
            raise CalfnetError(f"{manifest} is no list of calfnet's frames. Choose another --out.")
        # The byte order mark makes Excel read accents and Chinese as they are.
        with manifest.open("a", encoding="utf-8-sig", errors="replace", newline="") as file:
            if not before.endswith("\n"):
                file.write("\r\n" if before else "image,video,seconds\r\n")
            rows = ((f.name, f.footage.path, f.seconds) for f in frames if f.name not in before)
            csv.writer(file).writerows(rows)
    except OSError as error:
        raise CalfnetError(f"Cannot write to {out}: {error.strerror}.") from error

"""The sampled frames of one video and their embeddings, kept on disk so that work resumes."""

import hashlib
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calfnet.data.video.files import identity_of, stated_seconds
from calfnet.data.video.sampling import Video
from calfnet.environment import home
from calfnet.files import replacing
from calfnet.progress import progress

STAGE_VERSION = 1
BATCH = 16
CHECKPOINT_SECONDS = 30


@dataclass(frozen=True)
class Footage:
    """One video, and how it is sampled."""

    path: Path
    identity: str
    every: float
    embedder: str
    embedder_identity: str

    @classmethod
    def of(cls, path: Path, every: float, embedder: str) -> "Footage":
        weights = [
            (f.name, f.stat().st_size, f.stat().st_mtime) for f in sorted(Path(embedder).glob("*"))
        ]
        return cls(path.resolve(), identity_of(path), every, embedder, f"{embedder} {weights}")

    @property
    def name(self) -> str:
        """Safe in a file name and a spreadsheet, and distinct for namesakes from other cameras."""
        stem = re.sub(r"[^\w.-]", "_", self.path.stem).lstrip(".-")
        return f"{stem[:60] or 'video'}-{self.identity[:6]}"

    @property
    def checkpoint(self) -> Path:
        key = f"{STAGE_VERSION} {self.identity} {self.every} {self.embedder_identity}"
        return (
            home() / "cache" / "embeddings" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npz"
        )


class Candidates(NamedTuple):
    seconds: np.ndarray
    embeddings: np.ndarray
    faults: np.ndarray
    """Messages about damage to the video."""
    complete: bool


def saved_candidates(footage: Footage) -> Candidates | None:
    if not footage.checkpoint.exists():
        return None
    with np.load(footage.checkpoint) as arrays:
        return Candidates(*(arrays[name] for name in Candidates._fields))


def save_candidates(footage: Footage, candidates: Candidates) -> None:
    with replacing(footage.checkpoint) as draft, draft.open("wb") as file:
        np.savez(file, **candidates._asdict())


def embed_footage(footage: Footage) -> Candidates:
    """Embed the sampled frames a batch at a time, going on from any checkpoint."""
    from calfnet.data.frames.dino import Dino

    dino, video, saved = Dino(footage.embedder), Video(footage.path), saved_candidates(footage)
    seconds: list[float] = saved.seconds.tolist() if saved else []
    embeddings = [saved.embeddings] if saved else []
    batch: list[np.ndarray] = []
    saved_at = time.monotonic()

    def so_far(complete: bool) -> Candidates:
        if batch:
            embeddings.append(dino.embed(batch))
            batch.clear()
        return Candidates(
            np.array(seconds), np.concatenate(embeddings), np.array(video.faults, str), complete
        )

    pictures = video.sampled(footage.every, max(seconds, default=-1), dino.input_size)
    left = round(stated_seconds(footage.path) / footage.every) - len(seconds)
    for now, pixels in progress(pictures, f"Embedding {footage.path.name}", max(left, 0) or None):
        seconds.append(now)
        batch.append(pixels)
        if len(batch) == BATCH:
            embeddings.append(dino.embed(batch))
            batch.clear()
            if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                save_candidates(footage, so_far(complete=False))
                saved_at = time.monotonic()
    if not seconds:
        return Candidates(
            np.zeros(0), np.zeros((0, 0)), np.array(["no frame could be decoded"]), True
        )
    return so_far(complete=True)

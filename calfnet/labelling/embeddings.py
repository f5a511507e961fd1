"""Embeddings of a video's sampled frames and of stills, kept on disk so that work resumes."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from calfnet.data.images import read_image
from calfnet.data.threads import Spread
from calfnet.data.video.files import stated_seconds
from calfnet.data.video.sampling import Picture, Video
from calfnet.environment import home
from calfnet.files import replacing
from calfnet.labelling.dino import Dino
from calfnet.progress import progress, say

STAGE_VERSION = 1
BATCH = 16
CHECKPOINT_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class Embedding:
    """One task: a video that is sampled `every` so many seconds, or else some stills."""

    paths: tuple[Path, ...]
    identity: str
    every: float | None
    embedder: str
    embedder_identity: str

    @property
    def checkpoint(self) -> Path:
        key = f"{STAGE_VERSION} {self.identity} {self.every} {self.embedder_identity}"
        name = hashlib.sha256(key.encode()).hexdigest()[:24]
        return home() / "cache" / "embeddings" / f"{name}.npz"


class Embedded(NamedTuple):
    seconds: np.ndarray
    """Or, for stills, their places in the task."""
    embeddings: np.ndarray
    faults: np.ndarray
    """Messages about damage to the video."""
    complete: bool


def embed_all(tasks: Sequence[Embedding], spread: Spread) -> list[Embedded]:
    found = {task: saved for task in tasks if (saved := _saved(task)) and saved.complete}
    if left := [task for task in tasks if task not in found]:
        name, files = left[0].embedder, sum(len(task.paths) for task in left)
        source = "" if Path(name).is_dir() else ", which its first use downloads"
        say(f"Embedding {files} files with {name}{source}.")
    results = progress(spread(_embed, left), "Embedding", len(left))
    for task, embedded in zip(left, results, strict=True):
        _save(task, embedded)
        found[task] = embedded
    return [found[task] for task in tasks]


def _saved(task: Embedding) -> Embedded | None:
    if not task.checkpoint.exists():
        return None
    with np.load(task.checkpoint) as arrays:
        return Embedded(*(arrays[name] for name in Embedded._fields))


def _save(task: Embedding, embedded: Embedded) -> None:
    with replacing(task.checkpoint) as draft, draft.open("wb") as file:
        np.savez(file, **embedded._asdict())


def _embed(task: Embedding) -> Embedded:
    """A batch at a time, going on from any checkpoint."""
    dino, video, saved = Dino(task.embedder), Video(task.paths[0]), _saved(task)
    seconds: list[float] = saved.seconds.tolist() if saved else []
    embeddings, saved_at = [saved.embeddings] if saved else [], time.monotonic()
    pictures: Iterable[Picture] = _stills(task.paths, len(seconds), dino)
    if task.every:
        left = round(stated_seconds(video.path) / task.every) - len(seconds)
        pictures = video.sampled(task.every, max(seconds, default=-1), dino.input_size)
        pictures = progress(pictures, f"Embedding {video.path.name}", max(left, 0) or None)

    def so_far(complete: bool) -> Embedded:
        faults = np.array(video.faults, str)
        return Embedded(np.array(seconds), np.concatenate(embeddings), faults, complete)

    for _, alike in groupby(pictures, lambda picture: picture[1].shape):
        for batch in batched(alike, BATCH):
            embeddings.append(dino.embed([pixels for _, pixels in batch]))
            seconds += (now for now, _ in batch)
            if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                _save(task, so_far(complete=False))
                saved_at = time.monotonic()
    if not seconds:
        faults = np.array(["no frame could be decoded"])
        return Embedded(np.zeros(0), np.zeros((0, 0)), faults, True)
    return so_far(complete=True)


def _stills(paths: Sequence[Path], first: int, dino: Dino) -> Iterator[Picture]:
    for place in range(first, len(paths)):
        size = dino.input_size(*(pixels := read_image(paths[place])).shape[1::-1])
        yield place, cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)

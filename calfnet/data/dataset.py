"""The one dataset type that every reader produces and every stage consumes."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Box(NamedTuple):
    """One object, in pixels of the upright image. `label` indexes `Dataset.classes`."""

    label: int
    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    """One labelled image."""

    name: str
    """The image's path within its source, for messages and reports."""
    path: Path
    """Where this node reads the image."""
    digest: str
    """SHA-256 of the image file."""
    width: int
    height: int
    boxes: tuple[Box, ...]
    split: Split
    recording: str
    """Frames that are not independent of each other share this name."""
    lighting: str
    """day, overexposed or night."""
    occlusion: str
    """light, medium or heavy."""
    supplied_split: Split | None = None
    """Where its source put it, whatever calfnet made of that: train if it was listed for train at
    all. A model that was trained elsewhere has probably seen those. None if the source holds
    nothing out. It is no part of the version."""
    camera: str = ""
    """Empty if the dataset has only one."""
    model_labelled: bool = False
    """Such an image only ever trains."""

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Checked, split and ready to train on."""

    classes: tuple[str, ...]
    samples: tuple[Sample, ...]
    synthetic: bool = False
    left_out: tuple[Sample, ...] = ()
    """Images that would leak between splits. Nothing trains or is scored on them."""

    def split(self, name: Split) -> tuple[Sample, ...]:
        return tuple(sample for sample in self.samples if sample.split == name)

    @cached_property
    def sizes(self) -> frozenset[tuple[int, int]]:
        """The heights and widths that its images come in."""
        return frozenset(sample.size for sample in self.samples)

    @cached_property
    def version(self) -> str:
        """A hash of the content, wherever the files lie and whatever they are called."""
        rows = (
            (*_content(s), s.split, s.recording, s.lighting, s.occlusion)
            # Format 1 has neither of these, and its versions stay as they are.
            + ((s.camera, s.model_labelled) if s.camera or s.model_labelled else ())
            for s in self.samples
        )
        return _hash(chain([(self.classes, self.synthetic)], rows))


def count_boxes(classes: Sequence[str], samples: Iterable[Sample]) -> dict[str, int]:
    counts = Counter(box.label for sample in samples for box in sample.boxes)
    return {name: counts[label] for label, name in enumerate(classes)}


def fingerprint(samples: Sequence[Sample]) -> str:
    """A hash of these images and their boxes, in order."""
    return _hash(map(_content, samples))


def _content(sample: Sample) -> tuple[Any, ...]:
    return sample.digest, [(int(label), *map(float, corners)) for label, *corners in sample.boxes]


def _hash(rows: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row).encode())
    return digest.hexdigest()[:16]

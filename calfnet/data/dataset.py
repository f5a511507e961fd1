"""The one dataset type that every reader produces and every stage consumes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

Split = Literal["train", "val", "test"]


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


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Checked, split and ready to train on."""

    classes: tuple[str, ...]
    samples: tuple[Sample, ...]
    synthetic: bool = False

    def split(self, name: Split) -> tuple[Sample, ...]:
        return tuple(sample for sample in self.samples if sample.split == name)

"""The settings of one training run."""

import math
from dataclasses import dataclass, field
from typing import Literal

from calfnet.errors import check_ranges

Precision = Literal["auto", "float32", "bfloat16", "float16"]

# The default learning rate for weights that are already trained.
FINE_TUNING_RATE = 0.01
FINE_TUNING_EPOCHS = 30


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Each range is the most that a random draw departs from no change."""

    mosaic: bool = True
    """Join four images into each one."""
    plain_share: float = 0.15
    """The share of the epochs, at the end and ten at most, that go without mosaic."""
    scale: float = 0.5
    translate: float = 0.1
    """As a share of the image's side."""
    degrees: float = 0.0
    flip_horizontal: float = 0.5
    """A probability."""
    flip_vertical: float = 0.0
    hue: float = 0.015
    """As a share of a full turn."""
    saturation: float = 0.7
    brightness: float = 0.4

    def __post_init__(self) -> None:
        check_ranges(self, 0, 0.9, "scale", "translate")
        check_ranges(self, 0, 1, "plain_share", "flip_horizontal", "flip_vertical")
        check_ranges(self, 0, 1, "hue", "saturation", "brightness")


@dataclass(frozen=True, kw_only=True)
class Training:
    """The same settings serve dense, sparsity and fine-tune runs."""

    epochs: int = 100
    patience: int = 0
    """After this many epochs with no gain on validation, skip to the last ones. At 0, never."""
    batch: int = 16
    accumulate: int = 1
    """Batches to each optimiser step."""
    optimizer: Literal["muon", "sgd"] = "muon"
    learning_rate: float = 0.05
    final_rate: float = 0.01
    """The last learning rate, as a share of the first."""
    schedule: Literal["linear", "cosine"] = "linear"
    momentum: float = 0.9
    weight_decay: float = 0.0005
    warmup_epochs: float = 3.0
    """A tenth of the run at most."""
    label_smoothing: float = 0.0
    precision: Precision = "auto"
    augmentation: Augmentation = field(default_factory=Augmentation)
    ease: bool = True
    """In fine-tuning, ease the augmentation for a model that does not overfit."""
    balance: bool = True
    """Show a camera with few frames more often, and likewise labelled frames among footage."""
    rescale_penalty: bool = True
    """In sparsity training, give a short run the whole penalty of the paper's 500 epochs."""
    seed: int = 0

    def __post_init__(self) -> None:
        check_ranges(self, 0, math.inf, "epochs", "patience", "seed")
        check_ranges(self, 0, math.inf, "weight_decay", "warmup_epochs")
        check_ranges(self, 2, math.inf, "batch")
        check_ranges(self, 1, math.inf, "accumulate")
        check_ranges(self, 1e-9, math.inf, "learning_rate")
        check_ranges(self, 0.01, 0.999, "momentum")
        check_ranges(self, 0, 1, "final_rate", "label_smoothing")


# For a model that has lost layers, or must learn which channels it can spare.
ADAPTING = Training(epochs=10, learning_rate=0.02)

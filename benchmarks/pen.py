"""The benchmark pen: synthetic, and harder than the demo's. Its settings are frozen.

It has twice the demo's animals at two thirds of the length, so they are small, crowd at the
troughs, and often cross without mounting.
"""

from typing import Any

from calfnet.data.dataset import Dataset
from calfnet.data.pen_dataset import pen_dataset
from calfnet.environment import home

SCENE: dict[str, Any] = {"animals": 10, "length": 1.9, "posts": 3}
# The stills' recordings have the seeds from 10,000 to 10,089.
SEED = 1


def benchmark_pen() -> Dataset:
    """900 stills of 640 x 360, from 90 recordings."""
    folder = home() / "cache" / "benchmark-pen"
    return pen_dataset(folder, {"train": 60, "val": 15, "test": 15}, 10, 640, SEED, **SCENE)

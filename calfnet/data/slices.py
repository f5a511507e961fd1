"""Estimates of lighting and occlusion, for images that the user's table does not describe."""

from collections.abc import Sequence

import numpy as np

from calfnet.data.dataset import Box
from calfnet.data.overlap import areas, shared_areas

LIGHTING = ("day", "overexposed", "night")
OCCLUSION = ("light", "medium", "heavy")


def estimate_lighting(pixels: np.ndarray) -> str:
    """Night is dark, or colourless as under infrared lamps. Overexposed is partly burnt out."""
    first, second, third = pixels.transpose(2, 0, 1).astype(np.int16)
    if (np.maximum(np.maximum(first, second), third) >= 245).mean() >= 0.15:
        return "overexposed"
    colour = (abs(first - second) + abs(second - third)).mean()
    return "night" if pixels.mean() < 60 or colour < 3 else "day"


def estimate_occlusion(boxes: Sequence[Box]) -> str:
    """By the largest share of any box that one other box covers: under 10%, under 40%, or more."""
    if len(boxes) < 2:
        return "light"
    corners = np.array(boxes, np.float32)[:, 1:]
    shared = shared_areas(corners, corners)
    np.fill_diagonal(shared, 0)
    covered = (shared / areas(corners)).max()
    return OCCLUSION[int(covered >= 0.1) + int(covered >= 0.4)]

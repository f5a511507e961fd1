"""Estimates of lighting and occlusion, for images that the user's table does not describe."""

from collections.abc import Sequence

import numpy as np

from calfnet.data.dataset import Box
from calfnet.data.overlap import areas, shared_areas

LIGHTING = ("day", "overexposed", "night")
OCCLUSION = ("light", "medium", "heavy")


def estimate_lighting(pixels: np.ndarray) -> str:
    """The lighting of a small picture in OpenCV's order of colours, blue first."""
    blue, green, red = pixels.transpose(2, 0, 1).astype(np.int16)
    # Under sodium and heat lamps, even what is white has little blue.
    if np.percentile(blue, 99) < 0.4 * np.percentile(red, 99):
        return "night"
    if (pixels.max(2) >= 245).mean() >= 0.15:
        return "overexposed"
    brightness = 0.114 * blue + 0.587 * green + 0.299 * red
    is_infrared = (abs(blue - green) + abs(green - red)).mean() < 3
    # By day a camera exposes for mid grey, and falls short only against a bright door or sky.
    # Under lamps it falls short although little but the lamps is bright.
    is_lamplit = brightness.mean() < 85 and np.percentile(brightness, 95) < 150
    return "night" if brightness.mean() < 60 or is_infrared or is_lamplit else "day"


def estimate_occlusion(boxes: Sequence[Box]) -> str:
    """By the largest share of any box that one other box covers: under 10%, under 40%, or more."""
    if len(boxes) < 2:
        return "light"
    corners = np.array(boxes, np.float32)[:, 1:]
    shared = shared_areas(corners, corners)
    np.fill_diagonal(shared, 0)
    covered = (shared / areas(corners)).max()
    return OCCLUSION[int(covered >= 0.1) + int(covered >= 0.4)]

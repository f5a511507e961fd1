"""Areas of boxes, given as rows of left, top, right and bottom."""

import numpy as np


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The area that each box of `first` shares with each of `second`."""
    starts = np.maximum(first[:, None, :2], second[:, :2])
    return (np.minimum(first[:, None, 2:], second[:, 2:]) - starts).clip(0).prod(2)

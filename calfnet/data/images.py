"""Image files as pixels."""

from pathlib import Path

import cv2
import numpy as np


def read_image(path: str | Path, size: tuple[int, int] | None = None) -> np.ndarray:
    """The upright image as height x width x 3 RGB bytes, resized to `size` (width, height)."""
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
    return pixels if size is None else cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)

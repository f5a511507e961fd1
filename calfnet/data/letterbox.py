"""Where an image and its boxes go in a network's input."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

Shape = tuple[int, int]
"""Height and width, in pixels."""

STRIDE = 32
PADDING = 114


class Placement(NamedTuple):
    """An image of `size`, scaled to `height` x `width`, with its corner at `left`, `top`."""

    size: Shape
    height: int
    width: int
    left: int
    top: int

    def to_frame(self, boxes: np.ndarray) -> np.ndarray:
        return boxes * self._scale() + (self.left, self.top) * 2

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        return self.unscaled(boxes).clip(0, self.size[::-1] * 2)

    def unscaled(self, boxes: np.ndarray) -> np.ndarray:
        """In the image's pixels, but not clipped to it, as Ultralytics' validator scores them."""
        return (boxes - (self.left, self.top) * 2) / self._scale()

    def _scale(self) -> tuple[float, ...]:
        return (self.width / self.size[1], self.height / self.size[0]) * 2


def input_shape(sizes: Iterable[Shape], imgsz: int) -> Shape:
    """The smallest input that holds each of `sizes` with its longer side scaled to `imgsz`."""
    height, width = np.max([np.divide(size, max(size)) for size in set(sizes)], axis=0) * imgsz
    return math.ceil(round(height) / STRIDE) * STRIDE, math.ceil(round(width) / STRIDE) * STRIDE


def placement(size: Shape, shape: Shape, imgsz: int) -> Placement:
    """Centre an image of `size` in an input of `shape`."""
    scale = min(imgsz / max(size), shape[0] / size[0], shape[1] / size[1])
    height, width = (max(1, round(side * scale)) for side in size)
    return Placement(size, height, width, (shape[1] - width) // 2, (shape[0] - height) // 2)


def letterbox(
    image: np.ndarray, shape: Shape, imgsz: int, out: np.ndarray | None = None
) -> np.ndarray:
    """Scale and pad an image as Ultralytics' predictor does, so that exports see the same."""
    _, height, width, left, top = placement((image.shape[0], image.shape[1]), shape, imgsz)
    frame = np.empty((*shape, 3), np.uint8) if out is None else out
    frame.fill(PADDING)
    frame[top : top + height, left : left + width] = cv2.resize(image, (width, height))
    return frame

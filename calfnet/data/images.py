"""Image files as pixels."""

from pathlib import Path

import cv2
import numpy as np


def read_image(path: str | Path, size: tuple[int, int] | None = None) -> np.ndarray:
    """The upright image as height x width x 3 RGB bytes, resized to `size` (width, height)."""
    pixels = decode_image(Path(path).read_bytes())
    return pixels if size is None else cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)


def decode_image(content: bytes) -> np.ndarray:
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)


def as_jpeg(pixels: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes()

"""One pass over an image file for all that the checks need."""

import hashlib
import io
import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from calfnet.data.dataset import Sample
from calfnet.data.slices import estimate_lighting

MAX_PIXELS = 50_000_000
MAX_BYTES = 200_000_000
THUMBNAIL = 48
# JPEG decodes several times faster at a fraction of its size.
REDUCTIONS = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4}

# MAX_PIXELS is the lower limit, and gives a clearer message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True, slots=True)
class Inspection:
    digest: str
    width: int
    """Of the upright image, like `height`."""
    height: int
    orientation: int
    """The EXIF tag: 1 is upright, and 5 to 8 swap width and height."""
    lighting: str
    thumbnail: np.ndarray
    """Grey, THUMBNAIL pixels a side."""

    def sample(self, name: str, path: Path) -> Sample:
        """The image with no boxes and no recording, for training."""
        return Sample(
            name=name,
            path=path,
            digest=self.digest,
            width=self.width,
            height=self.height,
            boxes=(),
            split="train",
            recording="",
            lighting=self.lighting,
            occlusion="light",
        )


def thumbnail_of(sample: Sample) -> np.ndarray | None:
    """None for an image that an imported dataset left out, since the store does not hold those."""
    return _read_thumbnail(sample.path, sample.digest) if sample.path.exists() else None


@lru_cache(maxsize=20_000)
def _read_thumbnail(path: Path, digest: str) -> np.ndarray | None:
    image = inspect(path)
    return None if isinstance(image, str) else image.thumbnail


def inspect(path: Path) -> Inspection | str:
    """The facts about an image, or the reason that it cannot be used."""
    too_large = f"over the limit of {MAX_PIXELS // 10**6} megapixels and {MAX_BYTES // 10**6} MB"
    try:
        if path.stat().st_size > MAX_BYTES:
            return too_large
        content = path.read_bytes()
        with Image.open(io.BytesIO(content)) as header:
            width, height = header.size
            if width * height > MAX_PIXELS:
                return f"{width} x {height} pixels, {too_large}"
            # The base class reads the header alone; PNG's own method decodes every pixel.
            orientation = Image.Image.getexif(header).get(ExifTags.Base.Orientation, 1)
    except Image.DecompressionBombError:
        return too_large
    except ImportError:  # Ultralytics patches Image.open to try a HEIF plugin after any failure.
        return f"corrupt, not an image, or {too_large}"
    except (OSError, ValueError, SyntaxError) as error:
        return getattr(error, "strerror", None) or "corrupt, or not an image"
    # The reduced image must still show which side is longer.
    margin = min(width // THUMBNAIL, height // THUMBNAIL, abs(width - height) or 8)
    fits = (flag for factor, flag in REDUCTIONS.items() if factor <= margin)
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), next(fits, cv2.IMREAD_COLOR))
    if pixels is None:
        return "corrupt or cut short"
    if (width > height) != (pixels.shape[1] > pixels.shape[0]):  # The decoder turned it upright.
        width, height = height, width
    small = cv2.resize(pixels, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA)
    digest = hashlib.sha256(content).hexdigest()
    grey = cv2.cvtColor(small, cv2.COLOR_BGR2GRAY)
    return Inspection(digest, width, height, orientation, estimate_lighting(small), grey)

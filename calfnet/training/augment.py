"""Augmentation of whole batches: boxes on the host, pixels on the training device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from calfnet.data.letterbox import PADDING
from calfnet.hardware import upload
from calfnet.training.settings import Augmentation

# A box is dropped when a crop leaves less than this share of it, or a side shorter than this.
LEAST_VISIBLE = 0.1
LEAST_SIDE = 2

# RGB to luma and two chroma axes. In that space hue is a rotation and saturation a scale.
YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def augment(
    frames: Tensor,
    boxes: Sequence[np.ndarray],
    side: int,
    settings: Augmentation,
    rng: np.random.Generator,
    part: slice = slice(None),
) -> tuple[Tensor, np.ndarray]:
    """Turn each run of `side` x `side` frames into one training image.

    Returns the images (N x 3 x H x W, channels last, 0 to 1) and one row for each box: image,
    class, left, top, right and bottom.

    With `part`, only those images of the batch are made, just as they would be in the whole.
    `frames` then holds only theirs, and `boxes` the whole batch's.
    """
    _, height, width, _ = frames.shape
    batch = len(boxes) // side**2
    first, end, _ = part.indices(batch)
    count, boxes = end - first, boxes[first * side**2 : end * side**2]
    size = np.array([width, height])
    linear, shift = (each[part] for each in _geometry(batch, size, side, settings, rng))

    def on_device(array: np.ndarray) -> Tensor:
        return upload(array.astype(np.float32), frames.device)

    # Both ends of the map are measured from the centre; the sampler's run from -1 to 1.
    back = np.linalg.inv(linear)
    theta = np.concatenate([back * size, -2 * back @ shift[..., None]], 2) / (side * size[:, None])
    columns, rows = ((2 * np.arange(pixels) + 1) / pixels - 1 for pixels in size)
    # `affine_grid` would multiply thin matrices, which is several times slower than this sum.
    across = on_device(theta[..., 0, None, None] * columns + theta[..., 2, None, None])
    down = on_device(theta[..., 1, None, None] * rows[:, None])
    colours = on_device(_colours(batch, settings, rng)[part] / 255)

    images = colours.new_empty(count, height, width, 3).permute(0, 3, 1, 2)
    tiled = frames.view(count, side, side, height, width * 3).transpose(2, 3)
    # A CPU takes an image for each thread at a time, which keeps the canvas in its cache.
    step = count if frames.is_cuda else torch.get_num_threads()
    for chunk in (slice(start, start + step) for start in range(0, count, step)):
        grid = (across[chunk] + down[chunk]).permute(0, 2, 3, 1).contiguous()
        canvas = tiled[chunk].to(torch.float32, memory_format=torch.contiguous_format)
        canvas = canvas.view(-1, side * height, side * width, 3).permute(0, 3, 1, 2)
        # The sampler pads with zeros, so grey is taken off before it and put back after.
        warped = functional.grid_sample(canvas.sub_(PADDING), grid, align_corners=False)
        pixels = colours[chunk] @ warped.add_(PADDING).flatten(2)
        images[chunk] = pixels.clamp_(0, 1).view_as(warped)
    return images, _move_boxes(boxes, size, side, linear, shift)


def _geometry(
    count: int, size: np.ndarray, side: int, settings: Augmentation, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each image, the matrix and shift from its canvas to itself, in pixels from the centre."""
    zoom = 1 + settings.scale * rng.uniform(-1, 1, (count, 1))
    chances = (settings.flip_horizontal, settings.flip_vertical)
    flips = np.where(rng.random((count, 2)) < chances, -1, 1)
    angles = np.radians(settings.degrees) * rng.uniform(-1, 1, count)
    linear = _rotations(angles) * (zoom * flips)[:, None, :]
    shift = settings.translate * rng.uniform(-1, 1, (count, 2))
    junction = (side - 1) * zoom * rng.uniform(-0.5, 0.5, (count, 2))
    return linear, (shift + junction) * size


def _colours(count: int, settings: Augmentation, rng: np.random.Generator) -> np.ndarray:
    """For each image, a 3 x 3 matrix that changes hue, saturation and brightness."""
    ranges = (settings.hue, settings.saturation, settings.brightness)
    hue, saturation, brightness = (rng.uniform(-1, 1, (count, 3)) * ranges).T
    change = np.tile(np.eye(3), (count, 1, 1))
    change[:, 1:, 1:] = _rotations(2 * np.pi * hue) * (1 + saturation)[:, None, None]
    return np.linalg.inv(YIQ) @ change @ YIQ * (1 + brightness)[:, None, None]


def _rotations(angles: np.ndarray) -> np.ndarray:
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2)


def _move_boxes(
    boxes: Sequence[np.ndarray], size: np.ndarray, side: int, linear: np.ndarray, shift: np.ndarray
) -> np.ndarray:
    rows = np.concatenate(boxes)
    image, tile = np.divmod(np.repeat(np.arange(len(boxes)), [len(b) for b in boxes]), side**2)
    origin = (np.stack([tile % side, tile // side], 1) - side / 2) * size
    centre = origin + (rows[:, 1:3] + rows[:, 3:]) / 2
    centre = np.einsum("nij,nj->ni", linear[image], centre) + shift[image] + size / 2
    extent = np.einsum("nij,nj->ni", np.abs(linear[image]), rows[:, 3:] - rows[:, 1:3])
    low, high = (centre - extent / 2).clip(0, size), (centre + extent / 2).clip(0, size)
    visible = high - low
    kept = (visible > LEAST_SIDE).all(1) & (visible.prod(1) > LEAST_VISIBLE * extent.prod(1))
    return np.column_stack([image, rows[:, 0], low, high])[kept].astype(np.float32)

import numpy as np
import pytest
import torch

from calfnet.training.augment import augment
from calfnet.training.settings import Augmentation

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
NO_COLOUR = {"hue": 0, "saturation": 0, "brightness": 0}


def rectangles(count, rng):
    """Black frames with one rectangle each, drawn in the colour channel of its class."""
    frames, boxes = torch.zeros(count, 64, 96, 3, dtype=torch.uint8), []
    for frame in frames:
        label, left, top, width, height = rng.integers((0, 6, 6, 16, 16), (3, 50, 26, 40, 32))
        frame[top : top + height, left : left + width, label] = 255
        boxes.append(np.array([[label, left, top, left + width, top + height]], np.float32))
    return frames, boxes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("side", [1, 2])
@pytest.mark.parametrize("degrees", [0, 20])
def test_boxes_still_cover_their_objects(device, side, degrees):
    rng = np.random.default_rng(side)
    frames, boxes = rectangles(33 * side**2, rng)
    settings = Augmentation(degrees=degrees, flip_vertical=0.5, **NO_COLOUR)
    images, targets = augment(frames.to(device), boxes, side, settings, rng)
    assert images.shape == (33, 3, 64, 96)
    objects = (images > 0.6).cpu().numpy()
    uncovered = objects.copy()
    for image, label, left, top, right, bottom in targets.round().astype(int):
        inside = objects[image, label, top:bottom, left:right]
        if not degrees:
            assert inside[1:-1, 1:-1].all()
        uncovered[image, label, max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = False
    assert len(targets) >= 33
    # All that may go without a box is the slivers of objects that the crop cut.
    assert uncovered.sum() < 0.02 * objects.sum()


def test_no_augmentation_changes_nothing():
    frames, boxes = rectangles(3, rng := np.random.default_rng(0))
    still = Augmentation(scale=0, translate=0, flip_horizontal=0, **NO_COLOUR)
    images, targets = augment(frames, boxes, 1, still, rng)
    torch.testing.assert_close(images, frames.permute(0, 3, 1, 2) / 255, atol=1e-4, rtol=0)
    np.testing.assert_allclose(targets[:, 1:], np.concatenate(boxes))


def test_colour_changes_keep_grey_grey_and_vary_its_brightness():
    frames = torch.full((64, 32, 32, 3), 114, dtype=torch.uint8)
    boxes = [np.zeros((0, 5), np.float32)] * 64
    images, targets = augment(frames, boxes, 1, Augmentation(), np.random.default_rng(0))
    assert not len(targets)
    assert (images - images[:, :1]).abs().max() < 1e-4
    gains = images.mean((1, 2, 3)) * 255 / 114
    assert 0.6 <= gains.min() < 0.7 < 1.3 < gains.max() <= 1.4

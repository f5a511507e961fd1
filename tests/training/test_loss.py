import numpy as np
import pytest
import torch
from ultralytics.cfg import get_cfg
from ultralytics.utils.loss import v8DetectionLoss
from ultralytics.utils.ops import xyxy2xywh

from calfnet.models.detector import new_detector
from calfnet.models.outputs import distances
from calfnet.training.loss import DetectionLoss

SHAPE, BATCH, CLASSES = (96, 128), 3, 4


def crowded_boxes(count, rng):
    """Overlapping boxes, from smaller than a cell to most of the image."""
    size = np.array(SHAPE[::-1])
    centres, extents = rng.uniform(0, size, (count, 2)), np.exp(rng.uniform(1, 4.6, (count, 2)))
    corners = np.hstack([centres - extents / 2, centres + extents / 2]).clip(0, [*size, *size])
    images = np.sort(rng.integers(BATCH, size=count))
    return np.column_stack([images, rng.integers(CLASSES, size=count), corners]).astype(np.float32)


@pytest.mark.parametrize("architecture", ["yolov8n-p2", "yolov8n", "yolo26n"])
@pytest.mark.parametrize("count", [0, 1, 12, 60])
def test_value_and_gradient_equal_ultralytics(architecture, count):
    network = new_detector(architecture, "abcd").network
    network.args = get_cfg()
    strides, bins = network.stride.int().tolist(), network.model[-1].reg_max
    grids = [torch.empty(BATCH, 1, SHAPE[0] // stride, SHAPE[1] // stride) for stride in strides]
    anchors = sum(grid[0].numel() for grid in grids)
    torch.manual_seed(count)
    spread = torch.randn(BATCH, anchors, 4, bins) - 0.5 * torch.arange(bins)
    sides = (spread if bins > 1 else spread.abs() + 0.5).flatten(2).requires_grad_()
    logits = torch.randn(BATCH, anchors, CLASSES, requires_grad=True)
    targets = crowded_boxes(count, np.random.default_rng(count))

    loss = DetectionLoss(strides, SHAPE, BATCH, torch.device("cpu"))
    ours = loss(sides.flatten(0, 1), logits.flatten(0, 1), targets) * BATCH
    rows = torch.from_numpy(targets)
    boxes = xyxy2xywh(rows[:, 2:]) / torch.tensor(SHAPE[::-1] * 2)
    theirs, _ = v8DetectionLoss(network)(
        {"boxes": sides.mT, "scores": logits.mT, "feats": grids},
        {"batch_idx": rows[:, 0], "cls": rows[:, 1], "bboxes": boxes},
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    gradients = (torch.autograd.grad(each.sum(), [sides, logits]) for each in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_label_smoothing_is_cross_entropy_against_smoothed_targets():
    torch.manual_seed(0)
    sides, logits = torch.randn(12 * 16, 64), torch.zeros(12 * 16, CLASSES, requires_grad=True)
    targets = np.array([[0, 2, 10, 10, 90, 80]], np.float32)

    def aims(smoothing):
        loss = DetectionLoss([8], SHAPE, 1, torch.device("cpu"), smoothing)(sides, logits, targets)
        (gradient,) = torch.autograd.grad(loss[1], logits)
        return 0.5 - 0.5 * gradient / gradient.max()  # The gradient is sigmoid(0) less the aim.

    plain = aims(0)
    assert plain[:, 2].max() > 0.1
    expected = plain[:, 2:3] * torch.tensor([0.1, 0.1, 0.9, 0.1])
    torch.testing.assert_close(aims(0.2), expected)


def test_distances_in_bfloat16_are_those_in_float32():
    sides = (8 * torch.randn(500, 64, generator=torch.Generator().manual_seed(0))).bfloat16()
    torch.testing.assert_close(distances(sides), distances(sides.float()), rtol=0.015, atol=0.01)

"""YOLOv8's detection loss, equal to Ultralytics' in value and gradient, and cheaper."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from ultralytics.utils.loss import DFLoss
from ultralytics.utils.metrics import bbox_iou
from ultralytics.utils.tal import bbox2dist, dist2bbox, make_anchors

from calfnet.data.letterbox import Shape
from calfnet.models.outputs import distances
from calfnet.training.assignment import assign
from calfnet.training.process_group import average, world_size

BOX_GAIN, CLASS_GAIN, DFL_GAIN = 7.5, 0.5, 1.5


class DetectionLoss:
    """The box, class and distribution losses for batches of one shape."""

    def __init__(
        self,
        strides: Sequence[int],
        shape: Shape,
        batch: int,
        device: torch.device,
        smoothing: float = 0,
    ) -> None:
        self.strides, self.shape, self.smoothing = strides, shape, smoothing
        grids = [torch.empty(1, 1, *(-(-side // stride) for side in shape)) for stride in strides]
        self.points, self.steps = (
            column.repeat(batch, 1).to(device) for column in make_anchors(grids, strides)
        )
        self.size = torch.tensor(shape[::-1] * 2, device=device)

    def __call__(self, sides: Tensor, logits: Tensor, targets: np.ndarray) -> Tensor:
        """The three losses of `RawOutputs`' result, given rows as `augment` makes them."""
        logits = logits.float()
        # Cross-entropy against a target t is softplus(x) - t x, and t is zero nearly everywhere.
        background = functional.softplus(logits).sum()
        if not len(targets):
            nothing = sides[:0].float().sum()
            losses = [nothing, CLASS_GAIN * background, nothing]
            return torch.stack(losses) / _normaliser(logits.new_zeros(()))
        with torch.no_grad():
            predicted = dist2bbox(distances(sides), self.points, xywh=False) * self.steps
        anchor, label, box, weight = assign(logits, predicted, targets, self.shape, self.strides)

        sides, points, steps = sides[anchor].float(), self.points[anchor], self.steps[anchor]
        box = box / steps
        overlap = bbox_iou(dist2bbox(distances(sides), points, xywh=False), box, False, CIoU=True)
        bins = sides.shape[1] // 4
        if bins > 1:
            misses = DFLoss(bins)(sides.view(-1, bins), bbox2dist(points, box, bins - 1))
        else:
            misses = ((sides - bbox2dist(points, box)) * steps / self.size).abs().mean(1)
        # As in YOLOv5: an object's own class aims for 1 - smoothing / 2, the others for the rest.
        spread = logits[anchor].sum(1) * self.smoothing / 2
        aimed = logits[anchor, label] * (1 - self.smoothing) + spread
        losses = [
            BOX_GAIN * (weight * (1 - overlap.flatten())).sum(),
            CLASS_GAIN * (background - (weight * aimed).sum()),
            DFL_GAIN * (weight * misses.flatten()).sum(),
        ]
        return torch.stack(losses) / _normaliser(weight.sum())


def _normaliser(weight: Tensor) -> Tensor:
    """An equal share of the whole batch's weight, so that the workers' mean loss is the batch's.

    Divided by its own weight, a worker with few objects would count as much as one with many.
    """
    average([weight])
    return weight.clamp(min=1 / world_size())

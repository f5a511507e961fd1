"""A network's outputs before they are decoded, for training and pruning."""

import torch
from torch import Tensor, nn
from ultralytics.nn.tasks import DetectionModel

# This many anchors' box logits stay in a CPU's cache.
CACHED_ROWS = 16_384


class RawOutputs(nn.Module):
    """A network up to its last convolutions: box and class logits, one row for each anchor."""

    def __init__(self, network: DetectionModel) -> None:
        super().__init__()
        self.layers = network.model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        *body, head = self.layers
        outputs = [images]
        for layer in body:
            if isinstance(layer.f, int):
                outputs.append(layer(outputs[layer.f + (layer.f >= 0)]))
            else:
                outputs.append(layer([outputs[index + (index >= 0)] for index in layer.f]))
        levels = [outputs[index + 1] for index in head.f]

        def rows(towers: nn.ModuleList) -> Tensor:
            maps = (tower(level) for tower, level in zip(towers, levels, strict=True))
            return torch.cat([m.permute(0, 2, 3, 1).flatten(1, 2) for m in maps], 1).flatten(0, 1)

        return rows(head.cv2), rows(head.cv3)


def distances(sides: Tensor) -> Tensor:
    """From each anchor to the four sides of its box: the mean of each side's distribution."""
    bins = sides.shape[1] // 4
    if bins == 1:
        return sides.float()
    values = torch.arange(bins, dtype=sides.dtype, device=sides.device)
    if sides.is_cuda or sides.dtype != torch.bfloat16:
        return (sides.view(-1, 4, bins).softmax(2) @ values).float()
    # The CPU's bfloat16 softmax is slow on short rows. One product gives both of its sums.
    weights = torch.stack([values, torch.ones_like(values)], 1)
    weights = torch.block_diag(*[weights] * 4)
    parts = sides.split(CACHED_ROWS)
    sums = torch.cat([part.clamp(-60, 60).exp_() @ weights for part in parts]).float()
    return sums[:, ::2] / sums[:, 1::2]

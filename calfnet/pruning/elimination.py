"""Channels ranked by the error that the refit could not repair without them.

A channel that its neighbours can stand in for is cheap to lose, however large its weights. One
at a time, the channel that costs the detections least for the FLOPs it saves is taken out, and
the layers that read it are re-solved in closed form (as in Optimal Brain Surgeon).
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from ultralytics.nn.tasks import DetectionModel

from calfnet.pruning.calibration import Calibration
from calfnet.pruning.costs import Costs
from calfnet.pruning.groups import ChannelGroup
from calfnet.pruning.layers import droppable_blocks, last_block_width

DAMPING = 1e-2
# Channels leave a group an eighth of its width at a time; one at a time would be slow.
STEP = 8


class _Reader:
    """A convolution's regression on the input channels that it has left."""

    def __init__(self, layer: nn.Conv2d, covariance: Tensor, sensitivity: Tensor) -> None:
        gram = covariance.clone()
        gram.diagonal().add_(DAMPING * gram.diagonal().mean() + 1e-8)
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        costs, directions = torch.linalg.eigh(sensitivity.cpu().double())
        root = (directions * costs.clamp(min=0).sqrt()).float()
        self.kernel = layer.weight.flatten(1).T.cpu() @ root
        self.present = torch.arange(layer.in_channels)
        self.taps = len(gram) // layer.in_channels
        self.errors = torch.zeros(layer.in_channels)
        """For each input channel, the error that losing it would add."""
        self._price()

    def remove(self, channels: Tensor) -> None:
        going = torch.isin(self.present, channels)
        out, stay = (mask.repeat_interleave(self.taps).nonzero()[:, 0] for mask in (going, ~going))
        rows = self.inverse[out]
        cover = torch.linalg.solve(rows[:, out], rows[:, stay]).T
        self.kernel = self.kernel[stay] - cover @ self.kernel[out]
        self.inverse = (
            self.inverse.index_select(0, stay)
            .index_select(1, stay)
            .addmm_(cover, rows[:, stay], alpha=-1)
        )
        self.present = self.present[~going]
        self._price()

    def error_without_last(self, channels: int) -> float:
        """The error that losing its last `channels` inputs together would add."""
        last = slice(-channels * self.taps, None)
        kernel = self.kernel[last]
        return (kernel * torch.linalg.solve(self.inverse[last, last], kernel)).sum().item()

    def _price(self) -> None:
        count = len(self.present)
        blocks = self.inverse.view(count, self.taps, count, self.taps).diagonal(0, 0, 2)
        kernel = self.kernel.view(count, self.taps, -1)
        weighted = torch.linalg.inv(blocks.permute(2, 0, 1)) @ kernel
        self.errors[self.present] = (kernel * weighted).sum((1, 2))


@torch.no_grad()
def elimination_order(
    network: DetectionModel,
    groups: Sequence[ChannelGroup],
    calibration: Calibration,
    costs: Costs,
    coupled: bool,
) -> tuple[list[Tensor], list[np.ndarray]]:
    """For each group, when each channel would go, and the group's error at each width from 0 up.

    The later a channel goes, the more it matters. Unless `coupled`, the errors in a layer's
    outputs are taken to be independent of each other.
    """
    readers = _readers(network, calibration, calibration.layers, coupled)
    reading = [[m for m in group.members if m.is_input and m.name in readers] for group in groups]
    order = [torch.full((group.width,), torch.inf) for group in groups]
    added = [np.zeros(group.width + 1) for group in groups]
    widths = costs.full.copy()

    def offer(index: int) -> tuple[float, Tensor]:
        """The group's cheapest channels, and their mean error."""
        errors = torch.where(order[index].isinf(), 0, torch.inf)
        for member in reading[index]:
            errors.index_add_(0, member.channels, readers[member.name].errors[member.positions])
        cheapest, channels = errors.topk(max(1, widths[index] // STEP), largest=False)
        return (cheapest.mean().item() if widths[index] > 1 else np.inf), channels

    offers = [offer(index) for index in range(len(groups))]
    while widths.max() > 1:
        index = int(np.argmin([error for error, _ in offers] / costs.savings(widths)))
        error, channels = offers[index]
        added[index][widths[index] - len(channels) : widths[index]] = error
        order[index][channels] = (costs.full - widths).sum() + torch.arange(len(channels)).float()
        widths[index] -= len(channels)
        for member in reading[index]:
            readers[member.name].remove(member.positions[torch.isin(member.channels, channels)])
        touched = {member.name for member in reading[index]}
        for other, members in enumerate(reading):
            if other == index or any(member.name in touched for member in members):
                offers[other] = offer(other)
    return order, [each[::-1].cumsum()[::-1] for each in added]


@torch.no_grad()
def weakest_blocks(network: DetectionModel, calibration: Calibration) -> list[int]:
    """The half of `droppable_blocks` whose last bottlenecks the refit can best do without."""
    names = {layer: f"model.{layer}.cv2.conv" for layer in droppable_blocks(network)}
    readers = _readers(network, calibration, names.values(), coupled=False)

    def error(layer: int) -> float:
        return readers[names[layer]].error_without_last(last_block_width(network, layer))

    return sorted(names, key=error)[: (len(names) + 1) // 2]


def _readers(
    network: DetectionModel, calibration: Calibration, names: Iterable[str], coupled: bool
) -> dict[str, _Reader]:
    def reader(name: str) -> _Reader:
        whole = calibration.layers[name].sensitivity
        sensitivity = whole if coupled else whole.diagonal().diag()
        return _Reader(network.get_submodule(name), calibration.inputs[name], sensitivity)

    return {name: reader(name) for name in names if name in calibration.inputs}

"""What a network would cost at other widths, without cutting it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from ultralytics.nn.tasks import DetectionModel

from calfnet.models.detector import REFERENCE_SIZE
from calfnet.pruning.groups import TRACE_SIZE, ChannelGroup


class Costs:
    """The convolutions' FLOPs at 640 x 640, as a function of each group's width."""

    def __init__(self, network: DetectionModel, groups: Sequence[ChannelGroup]) -> None:
        areas: dict[str, float] = {}
        layers = {n: layer for n, layer in network.named_modules() if isinstance(layer, nn.Conv2d)}
        hooks = [
            layer.register_forward_hook(
                lambda _, __, output, name=name: areas.update({name: output[0, 0].numel()})
            )
            for name, layer in layers.items()
        ]
        with torch.no_grad():
            network(next(network.parameters()).new_zeros(1, 3, TRACE_SIZE, TRACE_SIZE))
        for hook in hooks:
            hook.remove()

        self.full = np.array([group.width for group in groups])
        rows = {name: row for row, name in enumerate(layers)}
        # For inputs and outputs: how many of a layer's channels go with one of each group's.
        self._ties = np.zeros((2, len(layers), len(groups)))
        for column, group in enumerate(groups):
            for member in group.members:
                if member.name in rows:
                    tie = len(member.positions) / group.width
                    self._ties[1 - member.is_input, rows[member.name], column] += tie
        self._sides = np.array([(c.weight.shape[1], c.out_channels) for c in layers.values()]).T
        self._kernel = np.array([np.prod(layer.kernel_size) for layer in layers.values()])
        self._area = np.array([areas[name] for name in layers]) * (REFERENCE_SIZE / TRACE_SIZE) ** 2

    def flops(self, widths: np.ndarray) -> float:
        return float(2 * (self._area * self._kernel) @ self._channels(widths).prod(0))

    def savings(self, widths: np.ndarray) -> np.ndarray:
        """For each group, the FLOPs that one channel fewer saves."""
        inputs, outputs = self._channels(widths) * 2 * self._area * self._kernel
        return outputs @ self._ties[0] + inputs @ self._ties[1]

    def _channels(self, widths: np.ndarray) -> np.ndarray:
        return self._sides - self._ties @ (self.full - widths)

"""C2f-Faster-EMA, which the calf paper compares pruning with."""

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import C2f, Conv

PARTIAL_SHARE = 4
ATTENTION_GROUPS = 8


class PartialConv(nn.Module):
    """FasterNet's convolution over a quarter of the channels. The rest pass through."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.sizes = [channels // PARTIAL_SHARE, channels - channels // PARTIAL_SHARE]
        self.conv = nn.Conv2d(self.sizes[0], self.sizes[0], 3, padding=1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        filtered, passed = features.split(self.sizes, 1)
        return torch.cat([self.conv(filtered), passed], 1)


class MultiScaleAttention(nn.Module):
    """EMA (Ouyang and others, 2023). In each group of channels, a branch gated by rows and
    columns and a 3 x 3 branch score each other's positions.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.width = channels // ATTENTION_GROUPS
        self.gates = nn.Conv2d(self.width, self.width, 1)
        self.norm = nn.GroupNorm(self.width, self.width)
        self.local = nn.Conv2d(self.width, self.width, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        groups = features.reshape(-1, self.width, *features.shape[2:])
        rows, columns = (self.gates(groups.mean(axis, keepdim=True)).sigmoid() for axis in (3, 2))
        gated, local = self.norm(groups * rows * columns), self.local(groups)

        def scored(query: Tensor, keys: Tensor) -> Tensor:
            return (query.mean((2, 3), keepdim=True).softmax(1) * keys).sum(1, keepdim=True)

        weights = (scored(gated, local) + scored(local, gated)).sigmoid()
        return (groups * weights).reshape(features.shape)


class FasterBlock(nn.Module):
    """A partial convolution, two pointwise ones and EMA, around a shortcut."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            PartialConv(channels),
            Conv(channels, 2 * channels),
            nn.Conv2d(2 * channels, channels, 1),
            MultiScaleAttention(channels),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features)


def c2f_faster_ema(inputs: int, outputs: int, repeats: int) -> nn.Module:
    block = C2f(inputs, outputs, repeats)
    block.m = nn.ModuleList(FasterBlock(block.c) for _ in range(repeats))
    return block

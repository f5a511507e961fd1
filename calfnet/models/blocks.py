"""Blocks that stand in for Ultralytics' own."""

import copy

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import C2, C2f


class SplitC2f(nn.Module):
    """C2f with its first convolution as two, so that each half can have its own width.

    `cv0` makes the half that bypasses the bottlenecks, and `cv1` the half that feeds them.
    """

    def __init__(self, block: C2f) -> None:
        super().__init__()
        self.cv0 = _outputs_of(block.cv1, slice(None, block.c))
        self.cv1 = _outputs_of(block.cv1, slice(block.c, None))
        self.m = block.m
        self.cv2 = block.cv2
        # The layer's place in the network and its inputs, as Ultralytics' forward pass reads them.
        self.i, self.f = block.i, block.f

    def forward(self, features: Tensor) -> Tensor:
        parts = [self.cv0(features), self.cv1(features)]
        for bottleneck in self.m:
            parts.append(bottleneck(parts[-1]))
        return self.cv2(torch.cat(parts, 1))


class SplitC2(nn.Module):
    """As `SplitC2f`, for the C2 blocks in the neck of YOLOv8-P6."""

    def __init__(self, block: C2) -> None:
        super().__init__()
        self.cv0 = _outputs_of(block.cv1, slice(block.c, None))
        self.cv1 = _outputs_of(block.cv1, slice(None, block.c))
        self.m, self.cv2, self.i, self.f = block.m, block.cv2, block.i, block.f

    def forward(self, features: Tensor) -> Tensor:
        return self.cv2(torch.cat([self.m(self.cv1(features)), self.cv0(features)], 1))


class TrimmedConcat(nn.Module):
    """Joins an upsampled map to a finer one, less the row or column that halving rounded up.

    So a network of stride 64 takes any multiple of 32, as the others do.
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.i, self.f = block.i, block.f

    def forward(self, maps: list[Tensor]) -> Tensor:
        grown, *others = maps
        height, width = others[0].shape[2:]
        if grown.shape[2:] != (height, width):
            grown = grown[..., :height, :width]
        return torch.cat([grown, *others], 1)


def prunable(block: nn.Module) -> nn.Module:
    """The block, or one that computes the same and can be given any widths."""
    if isinstance(block, C2f):
        return SplitC2f(block)
    return SplitC2(block) if isinstance(block, C2) else block


def _outputs_of(unit: nn.Module, channels: slice) -> nn.Module:
    # A copy keeps BatchNorm's eps and momentum, and the activation.
    part = copy.deepcopy(unit)
    state = {
        key: value[channels] if value.ndim else value for key, value in unit.state_dict().items()
    }
    load_resized(part, state)
    return part


def load_resized(module: nn.Module, state: dict[str, Tensor]) -> None:
    """Load `state` into `module`, whose layers take on its tensors' widths and kernels."""
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Conv2d):
            outputs, inputs_a_group, height, width = state[f"{name}.weight"].shape
            if layer.kernel_size != (height, width):
                layer.kernel_size, layer.padding = (height, width), (height // 2, width // 2)
            if 1 < layer.groups == layer.in_channels == layer.out_channels:
                layer.groups = outputs
            layer.out_channels, layer.in_channels = outputs, inputs_a_group * layer.groups
        elif isinstance(layer, nn.BatchNorm2d):
            layer.num_features = len(state[f"{name}.weight"])
    for key, tensor in module.state_dict(keep_vars=True).items():
        tensor.data = state[key].to(tensor).clone(memory_format=torch.contiguous_format)

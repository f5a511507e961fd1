"""BatchNorm and SiLU for narrow layers on the CPU.

PyTorch's channels-last kernels vectorise along the channels, 32 at a time, and handle a
remainder one by one. A pruned network is mostly remainders. Viewing several pixels as one wide
pixel fills the vectors, and their statistics are then pooled, so the result is the same.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.nn.modules import Conv, DWConv

LANES = 32
# Below this many values, the extra calls cost more than the wide view saves.
LEAST_VALUES = 250_000


class NarrowConv(Conv):
    """Stands in for Ultralytics' convolution, BatchNorm and SiLU during training."""

    def forward(self, images: Tensor) -> Tensor:
        features, norm = self.conv(images), self.bn
        fold = LANES // math.gcd(LANES, norm.num_features)
        if features.numel() < LEAST_VALUES or features.numel() % (fold * norm.num_features):
            return self.act(norm(features))
        return _WideNorm.apply(features, norm.weight, norm.bias, norm, fold)


def widen_norms(network: nn.Module) -> None:
    """Switch the layers that would leave a remainder over to `NarrowConv`."""
    unit: Any
    for unit in network.modules():
        is_plain = type(unit) in (Conv, DWConv) and isinstance(unit.act, nn.SiLU)
        if is_plain and unit.conv.out_channels % LANES:
            unit.__class__ = NarrowConv


def _wide(features: Tensor, fold: int) -> Tensor:
    return features.permute(0, 2, 3, 1).contiguous().view(-1, fold * features.shape[1])


def _narrow(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(like.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)


class _WideNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, features: Tensor, weight: Tensor, bias: Tensor, norm: Any, fold: int
    ) -> Tensor:
        rows = _wide(features, fold)
        # Running statistics in float32 make the kernel give its results in float32.
        scratch = weight.new_zeros(2, rows.shape[1])
        means, variances = torch.batch_norm_update_stats(rows, scratch[0], scratch[1], 0.0)
        spread, mean = torch.var_mean(means.view(fold, -1), 0, correction=0)
        variance = variances.view(fold, -1).mean(0) + spread
        count = len(rows) * fold
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        tiled = torch.stack([weight, bias, mean, variance]).repeat(1, fold)
        normalised = functional.batch_norm(
            rows, tiled[2], tiled[3], tiled[0], tiled[1], eps=norm.eps
        )
        context.save_for_backward(rows, normalised, tiled)
        context.fold, context.eps = fold, norm.eps
        return _narrow(functional.silu(normalised), features)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, normalised, (weight, _, mean, variance) = context.saved_tensors
        fold = context.fold
        incoming = torch.ops.aten.silu_backward(_wide(gradients[0], fold), normalised)
        _, *sums = torch.ops.aten.native_batch_norm_backward(
            incoming,
            rows,
            weight,
            mean,
            variance,
            None,
            None,
            False,
            context.eps,
            [False, True, True],
        )
        totals = torch.stack(sums).view(2, fold, -1).sum(1)
        along, level = totals.repeat(1, fold) / (len(rows) * fold)
        inverse = (variance + context.eps).rsqrt()
        gain, slope = weight * inverse, along * inverse
        terms = (torch.stack([mean * slope - level, -slope, torch.ones_like(gain)]) * gain).to(
            rows.dtype
        )
        outgoing = torch.addcmul(terms[0], rows, terms[1]).addcmul_(incoming, terms[2])
        return _narrow(outgoing, gradients[0]), *totals, None, None

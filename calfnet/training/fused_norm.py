"""BatchNorm and its activation as one operation, for training on the CPU.

PyTorch's kernels pass over each layer's values seven times, and take a pruned layer's channels
beyond a multiple of 32 one by one.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Conv, DWConv

from calfnet.training import norm_kernels

ACTIVATIONS: dict[type, int] = {
    nn.Identity: norm_kernels.IDENTITY,
    nn.ReLU: norm_kernels.RELU,
    nn.SiLU: norm_kernels.SILU,
}


class FusedConv(Conv):
    """Stands in for Ultralytics' convolution, BatchNorm and activation during training."""

    def forward(self, images: Tensor) -> Tensor:
        norm, activation = self.bn, ACTIVATIONS[type(self.act)]
        return _ActivatedNorm.apply(self.conv(images), norm.weight, norm.bias, norm, activation)


def fuse_norms(network: nn.Module) -> None:
    """Switch a float32 network, which may run under bfloat16 autocast, over to `FusedConv`."""
    threads = torch.get_num_threads()
    # Numba would prefer TBB, whose threads would compete with PyTorch's.
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    # The two share OpenMP's threads, for which Numba's start has just asked for every core.
    torch.set_num_threads(threads)
    unit: Any
    for unit in network.modules():
        if (
            type(unit) in (Conv, DWConv)
            and type(unit.act) in ACTIVATIONS
            and isinstance(unit.bn, nn.BatchNorm2d)
        ):
            unit.__class__ = FusedConv


def _flat(maps: Tensor) -> np.ndarray:
    """A view of maps that have their channels last, or else a copy."""
    bits = maps.view(torch.uint16) if maps.dtype == torch.bfloat16 else maps
    return bits.permute(0, 2, 3, 1).contiguous().numpy().ravel()


class _ActivatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, maps: Tensor, weight: Tensor, bias: Tensor, norm: Any, activation: int
    ) -> Tensor:
        out = torch.empty_like(maps, memory_format=torch.channels_last)
        running = norm.running_mean.numpy(), norm.running_var.numpy()
        arrays = _flat(maps), _flat(out), weight.numpy(), bias.numpy()
        threads = torch.get_num_threads()
        context.terms = norm_kernels.forward(
            *arrays, running, norm.momentum, norm.eps, activation, threads
        )
        context.activation = activation
        context.save_for_backward(maps)
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (maps,) = context.saved_tensors
        out = torch.empty_like(maps, memory_format=torch.channels_last)
        arrays = _flat(maps), _flat(gradients[0]), _flat(out)
        sums = norm_kernels.backward(
            *arrays, context.terms, maps.shape[1], context.activation, torch.get_num_threads()
        )
        bias, weight = map(torch.from_numpy, sums.astype(np.float32))
        return out, weight, bias, None, None

"""Muon: momentum, orthogonalised for each convolution.

PyTorch's and Ultralytics' both iterate in bfloat16 on every device, which is slow without
hardware for it, and PyTorch's takes only matrices.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

# Jordan's quintic for the Newton-Schulz iteration. Kernels are small, so three rounds do.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
ROUNDS = 3
# A product of fewer multiplications than this is quicker in float32, whose calls cost less.
SMALL_PRODUCT = 3_000_000
# The sum of squares of one output's weights, as PyTorch initialises them.
FRESH_ROW_SQUARES = 1 / 3


class Muon(torch.optim.Optimizer):
    """For kernels in channels-last layout. Large ones are iterated in `dtype`."""

    def __init__(
        self,
        kernels: Iterable[Tensor],
        lr: float,
        momentum: float,
        decay: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(kernels, {"lr": lr, "momentum": momentum, "decay": decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for kernel in group["params"]:
            by_shape[len(kernel), kernel[0].numel()].append(kernel)
        for kernels in by_shape.values():
            gradient = torch.stack([_matrix(kernel.grad) for kernel in kernels])
            matrices = [_matrix(kernel) for kernel in kernels]
            state = self.state[kernels[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradient)
                # BatchNorm makes a kernel's size arbitrary, so steps are relative to its first.
                squares = torch.stack(matrices).square().sum(2, keepdim=True).mean(1, keepdim=True)
                state["size"] = (squares / FRESH_ROW_SQUARES).sqrt()
            state["momentum"].lerp_(gradient, 1 - group["momentum"])
            update = _orthogonalised(
                gradient.lerp_(state["momentum"], group["momentum"]), self.dtype
            )
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["decay"])
            torch._foreach_add_(matrices, (update * state["size"]).unbind(), alpha=-group["lr"])


def _matrix(kernel: Tensor) -> Tensor:
    """One row for each output: a view, for a kernel in channels-last layout."""
    return kernel.permute(0, 2, 3, 1).flatten(1)


def _orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    if matrices.numel() * matrices.shape[1] < SMALL_PRODUCT:
        dtype = torch.float32
    matrices = matrices.div_(matrices.norm(dim=(1, 2), keepdim=True) + 1e-12).to(dtype)
    for _ in range(ROUNDS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=LINEAR)
    return matrices

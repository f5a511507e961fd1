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
        self._stacks = _stacks(self.param_groups[0]["params"])

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for kernels, stack, places in self._stacks:
            matrices = [_matrix(kernel) for kernel in kernels]
            gradients = [_matrix(kernel.grad) for kernel in kernels]  # type: ignore[arg-type]
            states = [self.state[kernel] for kernel in kernels]
            for state, matrix in zip(states, matrices, strict=True):
                if not state:
                    state["momentum"] = torch.zeros_like(matrix)
                    # BatchNorm makes a kernel's size arbitrary, so steps are relative to its first.
                    state["size"] = (matrix.square().sum(1).mean() / FRESH_ROW_SQUARES).sqrt()
            momenta = [state["momentum"] for state in states]
            torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
            torch._foreach_lerp_(gradients, momenta, group["momentum"])
            torch._foreach_copy_(places, gradients)
            sizes = torch.stack([state["size"] for state in states])[:, None, None]
            torch.mul(_orthogonalised(stack, self.dtype), sizes, out=stack)
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["decay"])
            torch._foreach_add_(matrices, places, alpha=-group["lr"])


def _stacks(kernels: Iterable[Tensor]) -> list[tuple[list[Tensor], Tensor, list[Tensor]]]:
    """Kernels that are iterated together, a stack of matrices, and each one's place in it."""
    alike = defaultdict(list)
    for kernel in kernels:
        alike[_kind(kernel)].append(kernel)
    stacks = []
    for members in alike.values():
        shapes = [_matrix(kernel).shape for kernel in members]
        stack = members[0].new_zeros(len(members), *map(max, zip(*shapes, strict=True)))
        places = [stack[i, :rows, :columns] for i, (rows, columns) in enumerate(shapes)]
        stacks.append((members, stack, places))
    return stacks


def _kind(kernel: Tensor) -> object:
    """A GPU takes longer to start a product than to compute it, so there unlike kernels share a
    stack. The zeros that pad them change nothing."""
    return (max(len(kernel), 64) - 1).bit_length() if kernel.is_cuda else _matrix(kernel).shape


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

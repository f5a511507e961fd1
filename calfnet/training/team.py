"""Processes that train one network together, each on its part of every batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Team:
    """This process's place in PyTorch's default process group.

    `DistributedDataParallel` hooks into the backward pass, which a CUDA graph replays without
    its hooks. These networks are small enough to exchange in one message after it.
    """

    rank: int = 0
    size: int = 1

    def part(self, batch: np.ndarray) -> np.ndarray:
        """This process's rows."""
        return np.split(batch, self.size)[self.rank]

    def draws(self, rng: np.random.Generator) -> np.random.Generator:
        """Gives each image the random numbers that it would get in the whole batch."""
        return rng if self.size == 1 else cast(np.random.Generator, _Draws(self, rng))

    @torch.no_grad()
    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the team."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flat)
            means = flat.div_(self.size).split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(list(tensors), list(map(Tensor.view_as, means, tensors)))


ALONE = Team()


@dataclass(frozen=True)
class _Draws:
    team: Team
    rng: np.random.Generator

    def uniform(self, low: float, high: float, size: Any) -> np.ndarray:
        rows, *rest = np.atleast_1d(size)
        return self.team.part(self.rng.uniform(low, high, (rows * self.team.size, *rest)))

    def random(self, size: Any) -> np.ndarray:
        return self.uniform(0, 1, size)

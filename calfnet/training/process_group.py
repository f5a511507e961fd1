"""What data-parallel workers exchange besides gradients. Without a process group, nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed

from calfnet.errors import CalfnetError


def world_size() -> int:
    joined = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if joined else 1


def own_images(batch: int) -> slice:
    """This worker's images of each batch."""
    size = world_size()
    if batch < 2 * size:
        raise CalfnetError(f"a batch of {batch} gives {size} workers fewer than two images each.")
    rank = distributed.get_rank() if size > 1 else 0
    return slice(batch * rank // size, batch * (rank + 1) // size)


@torch.no_grad()
def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the workers."""
    if world_size() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat)
        means = flat.div_(world_size()).split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(list(tensors), list(map(Tensor.view_as, means, tensors)))


def from_rank_zero[Value](value: Value) -> Value:
    """Rank 0's value. Workers that decided apart, such as when to stop, would wait for ever."""
    values = [value]
    if world_size() > 1:
        distributed.broadcast_object_list(values)
    return values[0]

"""CUDA graphs, used only after they have given the plain step's result on the same device."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from calfnet.progress import say

Forward = Callable[[Tensor], tuple[Tensor, ...]]
Autocast = Callable[[], torch.autocast]

# The largest relative error between two runs of one step that rounding can explain.
TOLERANCE = 0.05


def cuda_graphed(module: nn.Module, images: Tensor) -> Forward:
    """Replay the forward and backward passes as two launches rather than thousands."""
    # A capture that fails leaves its own stream current, until this context puts ours back.
    with _no_collection(), torch.cuda.stream(torch.cuda.current_stream()):
        graphed = torch.cuda.make_graphed_callables(
            # Graphing replaces a module's `forward`, and the plain one stays to be compared with.
            nn.Sequential(module),
            (images.clone(),),
            # Other threads go on calling CUDA, such as NCCL's watchdog.
            capture_error_mode="thread_local",
        )
    # The graph's gradients are accumulated on the stream of its capture, which is as intended.
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    return cast(nn.Module, graphed).forward


@contextmanager
def _no_collection() -> Iterator[None]:
    """An earlier CUDA graph that is collected during a capture breaks that capture. So does what
    is left of an earlier backward graph, which ties the parameters to the default stream."""
    gc.collect()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def checked(
    module: nn.Module,
    accelerate: Callable[[nn.Module, Tensor], Forward],
    images: Tensor,
    autocast: Autocast,
) -> Forward:
    """`accelerate`'s version of `module` if its outputs and gradients agree, else `module`."""
    before = {key: value.clone() for key, value in module.state_dict().items()}
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def result(forward: Forward) -> list[Tensor]:
        with autocast():
            outputs = forward(images)
        total = torch.stack([output.float().square().mean() for output in outputs]).sum()
        gradients = torch.autograd.grad(total, trained)
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        return [flat, *(output.detach().float().clone() for output in outputs)]

    try:
        # Captured on other images than it is checked on, so a replay of stale inputs shows.
        with autocast():
            fast = accelerate(module, 1 - images)
        pairs = zip(result(module), result(fast), strict=True)
        if all((plain - other).norm() <= TOLERANCE * plain.norm() for plain, other in pairs):
            return fast
        say("The accelerated step differs from the plain one here, so the plain one is used.")
    except (RuntimeError, AssertionError, TypeError) as error:
        say(f"The accelerated step failed here, so the plain one is used: {error}")
    finally:
        module.load_state_dict(before)
    return module

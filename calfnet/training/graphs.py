"""CUDA graphs, used only after they have given the plain step's result on the same device."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from calfnet.progress import say

Forward = Callable[[Tensor], tuple[Tensor, ...]]

# The largest relative error between two runs of one step that rounding can explain.
TOLERANCE = 0.05


def cuda_graphed(module: nn.Module, images: Tensor) -> Forward:
    """Replay the forward and backward passes as two launches rather than thousands."""
    # Graphing replaces a module's `forward`, and the plain one must stay to be compared with.
    graphed = torch.cuda.make_graphed_callables(nn.Sequential(module), (images.clone(),))
    return cast(Forward, graphed)


def checked(
    module: nn.Module,
    accelerate: Callable[[nn.Module, Tensor], Forward],
    images: Tensor,
    autocast: Callable[[], torch.autocast],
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
            fast = accelerate(module, torch.rand_like(images))
        pairs = zip(result(module), result(fast), strict=True)
        if all((plain - other).norm() <= TOLERANCE * plain.norm() for plain, other in pairs):
            return fast
        say("The accelerated step differs from the plain one here, so the plain one is used.")
    except (RuntimeError, AssertionError, TypeError) as error:
        say(f"The accelerated step failed here, so the plain one is used: {error}")
    finally:
        module.load_state_dict(before)
    return module

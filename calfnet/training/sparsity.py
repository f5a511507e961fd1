"""The sparsity penalty, which pulls the channels that a network can spare toward zero."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# Under SGD, an L1 penalty of weight sr moves a scale by sr x rate / (1 - momentum) each step.
# These are that factor's sum over the paper's 500 epochs of 2,334 images, in steps of 64, with a
# rate that falls from 0.01 and momentum 0.937, and the count of images behind it.
PAPER_IMAGES = 500 * 2334
PAPER_PULL = PAPER_IMAGES / 64 * 0.005 / (1 - 0.937)
NEAR_ZERO = 0.01
# The norm that the paper's gradients are clipped to, and the longest step that the scales take
# together, past which a very short run turns noisy.
PAPER_NORM = 10
LONGEST_STEP = 25


def scales_of(network: nn.Module) -> list[Tensor]:
    """BatchNorm's gamma, layer by layer."""
    return [layer.weight for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]


def scale_sizes(network: nn.Module) -> Tensor:
    """The absolute value of every scale. SSD has none."""
    return torch.cat([torch.empty(0), *scales_of(network)]).detach().abs()


def scale_histogram(network: nn.Module) -> list[int]:
    """How many scales lie in each hundredth, up to 3."""
    return (scale_sizes(network) * 100).clamp(max=299).long().bincount(minlength=1).tolist()


def near_zero_share(network: nn.Module) -> float:
    """The share of BatchNorm scales below 0.01."""
    sizes = scale_sizes(network)
    return (sizes < NEAR_ZERO).sum().item() / max(len(sizes), 1)


def pulls(sparsity_rate: float, rates: Sequence[float], images: int) -> list[float]:
    """How far each step moves the scales toward zero, in a run that sees `images` images.

    The total depends on neither batch size nor precision. A run shorter than the paper's gets
    the paper's total, so that its penalty still acts.
    """
    total = sparsity_rate * PAPER_PULL * max(1, images / PAPER_IMAGES) / sum(rates)
    return [total * rate for rate in rates]


def scale_step(rates: Sequence[float], images: int) -> float:
    """How far the loss may move the scales in a step, momentum included.

    It is compressed into a short run as the penalty is, which keeps the paper's balance between
    the two. Otherwise the scales that matter could not hold out, and all would reach zero.
    """
    return min(max(pulls(PAPER_NORM, rates, images)), LONGEST_STEP)


def scale_penalty(network: nn.Module) -> Callable[[float], None]:
    """L1 on BatchNorm scales, as in Network Slimming."""
    scales = scales_of(network)

    @torch.no_grad()
    def shrink(pull: float) -> None:
        moves = torch._foreach_clamp_max(scales, pull)
        torch._foreach_clamp_min_(moves, -pull)
        torch._foreach_sub_(scales, moves)

    return shrink


@dataclass(frozen=True)
class Sparsity:
    """A penalty and its weight, sr.

    `penalty` gives a network's proximal step. That step follows the optimiser's and reads no
    gradient, so neither loss scaling nor clipping can cancel it.
    """

    rate: float
    penalty: Callable[[nn.Module], Callable[[float], None]] = scale_penalty

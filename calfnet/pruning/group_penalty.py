"""DepGraph's penalty: weight decay on whole groups, hardest on the least important channels."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from calfnet.pruning.groups import channel_groups
from calfnet.training.sparsity import Sparsity

# How many times harder the least important channel of a group decays than the most important.
SHRINKAGE_RANGE = 2**4
# For an sr of 1: ten times the pull of the paper's longest step. This penalty acts on kernels too,
# and a very short run that got the paper's total would lose them faster than it can relearn them.
MOST_PULL = 1.6


def group_sparsity(rate: float) -> Sparsity:
    return Sparsity(rate, partial(group_penalty, most=MOST_PULL * rate))


def group_penalty(network: nn.Module, most: float) -> Callable[[float], None]:
    """The proximal step, for `Sparsity`. Torch-Pruning's own edits gradients."""
    device = next(network.parameters()).device
    # For each member: its weights, channel axis first, and where the group's channels are in it.
    groups = [
        (
            group.width,
            [
                (
                    _channels_first(
                        network.get_parameter(f"{member.name}.weight"), member.is_input
                    ),
                    member.positions.to(device),
                    member.channels.to(device),
                )
                for member in group.members
            ],
        )
        for group in channel_groups(network)
    ]

    def shrink(pull: float) -> None:
        pull = min(pull, most)
        for width, members in groups:
            squares = torch.zeros(width, device=device)
            for weights, positions, channels in members:
                squares.index_add_(0, channels, weights[positions].square().sum((1, 2, 3)))
            norms = squares.sqrt()
            low, high = norms.aminmax()
            decay = (-pull * SHRINKAGE_RANGE ** ((high - norms) / (high - low + 1e-12))).exp()
            for weights, positions, channels in members:
                weights[positions] *= decay[channels, None, None, None]

    return shrink


def _channels_first(weight: Tensor, is_input: bool) -> Tensor:
    weight = weight.detach()
    return weight[:, None, None, None] if weight.ndim == 1 else weight.transpose(0, int(is_input))

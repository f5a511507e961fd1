"""Channels that must be cut together, from Torch-Pruning's dependency graph."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from ultralytics.nn.modules.block import (
    CIB,
    ELAN1,
    PSA,
    ABlock,
    ADown,
    CBLinear,
    PSABlock,
    RepNCSPELAN4,
)
from ultralytics.nn.tasks import DetectionModel

from calfnet.models.faster_blocks import MultiScaleAttention, PartialConv
from calfnet.models.outputs import RawOutputs
from calfnet.progress import say
from calfnet.pruning.workload import TRACE_SIZE

# It brings timm and torchvision, 130 MB that a process which prunes nothing can do without.
if TYPE_CHECKING:
    import torch_pruning

# These reshape or split their channels by a stored width, or cannot be traced, so they are not cut.
WHOLE_BLOCKS = (
    *(PSA, PSABlock, ABlock, PartialConv, MultiScaleAttention),
    *(RepNCSPELAN4, ELAN1, ADown, CBLinear, CIB, nn.ConvTranspose2d),
)


@dataclass(frozen=True)
class Member:
    """One layer's part in a group: its `positions` hold the group's `channels`."""

    name: str
    is_input: bool
    positions: Tensor
    channels: Tensor


@dataclass(frozen=True)
class ChannelGroup:
    """The outputs of one convolution, and everything that goes when one of them does."""

    width: int
    members: tuple[Member, ...]
    coupled: "torch_pruning.Group"


def channel_groups(network: DetectionModel) -> list[ChannelGroup]:
    """The groups that can be cut: all but the network's outputs and what attention touches."""
    import torch_pruning

    names = {layer: name for name, layer in network.named_modules()}
    head = network.model[-1]
    outputs = {tower[-1] for tower in (*head.cv2, *head.cv3)}
    whole = {
        layer for name in whole_blocks(network) for layer in network.get_submodule(name).modules()
    }
    device = next(network.parameters()).device
    training = network.training
    # The graph is traced through autograd, which an input that asks for a gradient switches on.
    probe = torch.zeros(1, 3, TRACE_SIZE, TRACE_SIZE, device=device, requires_grad=True)
    # ECA slides along the channels and works at any width, so the trace steps over it.
    hooks = [
        block.register_forward_hook(lambda _, inputs, __: inputs[0])
        for block in network.modules()
        if type(block).__name__ == "EcaModule"
    ]
    with torch.enable_grad():
        graph = torch_pruning.DependencyGraph().build_dependency(
            RawOutputs(network), probe, verbose=False
        )
    network.train(training)
    for hook in hooks:
        hook.remove()

    groups = []
    for coupled in graph.get_all_groups(list(outputs | whole), root_module_types=[nn.Conv2d]):
        if any(item.dep.layer in whole for item in coupled.items):
            continue
        coupled = _from_narrowest(graph, coupled)
        members = tuple(
            Member(
                names[item.dep.layer],
                not graph.is_out_channel_pruning_fn(item.dep.handler),
                torch.tensor(item.idxs),
                torch.tensor(item.root_idxs),
            )
            for item in coupled.items
            if isinstance(item.dep.layer, nn.Conv2d | nn.BatchNorm2d)
        )
        groups.append(ChannelGroup(len(coupled[0].idxs), members, coupled))
    return groups


def _from_narrowest(
    graph: "torch_pruning.DependencyGraph", coupled: "torch_pruning.Group"
) -> "torch_pruning.Group":
    """The same group, numbered by its narrowest convolution.

    A Ghost convolution makes two channels of each of its own, which can only go together.
    """
    import torch_pruning

    makers = [
        item.dep.layer
        for item in coupled.items
        if item.dep.handler == torch_pruning.prune_conv_out_channels and item.dep.layer.groups == 1
    ]
    root = min(makers, key=lambda layer: layer.out_channels)
    if root.out_channels == len(coupled[0].idxs):
        return coupled
    channels = list(range(root.out_channels))
    return graph.get_pruning_group(root, torch_pruning.prune_conv_out_channels, channels)


def say_whole_blocks(network: DetectionModel) -> None:
    if whole := whole_blocks(network):
        say(f"These blocks cannot be cut, and stay whole: {', '.join(whole)}.")


def whole_blocks(network: DetectionModel) -> list[str]:
    """The names of the blocks that pruning leaves as they are."""
    return [name for name, block in network.named_modules() if isinstance(block, WHOLE_BLOCKS)]

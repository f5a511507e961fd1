"""Channels that must be cut together, from Torch-Pruning's dependency graph."""

from dataclasses import dataclass

import torch
import torch_pruning
from torch import Tensor, nn
from ultralytics.nn.modules.block import ABlock, PSABlock
from ultralytics.nn.tasks import DetectionModel

from calfnet.models.outputs import RawOutputs

# Attention reshapes its channels into heads of a stored width, so it cannot be cut.
WHOLE_BLOCKS = (PSABlock, ABlock)
TRACE_SIZE = 64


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
    coupled: torch_pruning.Group


def channel_groups(network: DetectionModel) -> list[ChannelGroup]:
    """The groups that can be cut: all but the network's outputs and what attention touches."""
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
    with torch.enable_grad():
        graph = torch_pruning.DependencyGraph().build_dependency(
            RawOutputs(network), probe, verbose=False
        )
    network.train(training)

    groups = []
    for coupled in graph.get_all_groups(list(outputs | whole), root_module_types=[nn.Conv2d]):
        if any(item.dep.layer in whole for item in coupled.items):
            continue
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


def whole_blocks(network: DetectionModel) -> list[str]:
    """The names of the blocks that pruning leaves as they are."""
    return [name for name, block in network.named_modules() if isinstance(block, WHOLE_BLOCKS)]

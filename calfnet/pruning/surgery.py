"""Making the network that a plan describes, from its parent's weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from calfnet.models.blocks import load_resized
from calfnet.models.detector import Detector
from calfnet.pruning.costs import Costs, Plan
from calfnet.pruning.groups import ChannelGroup
from calfnet.pruning.layers import Moves, rebuilt, rows_without

# By layer, which of the parent's channels remain.
Masks = dict[str, Tensor]


def cut_down(
    parent: Detector,
    groups: Sequence[ChannelGroup],
    costs: Costs,
    plan: Plan,
    scores: Sequence[Tensor],
) -> tuple[Detector, Masks, Moves]:
    """The detector with each group's best channels, the outputs that it kept, and what moved."""
    state = parent.network.state_dict()
    inputs: Masks = {}
    outputs: Masks = {}
    for group, score, width in zip(groups, scores, plan.widths, strict=True):
        going = score.argsort(descending=True, stable=True)[width:]
        for member in group.members:
            size = state[f"{member.name}.weight"].shape[int(member.is_input)]
            masks = inputs if member.is_input else outputs
            kept = masks.setdefault(member.name, torch.ones(size, dtype=torch.bool))
            kept[member.positions[torch.isin(member.channels, going)]] = False
    for key, tensor in state.items():
        name = key.rpartition(".")[0]
        if tensor.ndim and name in outputs:
            state[key] = state[key][outputs[name]]
        if tensor.ndim > 1 and name in inputs:
            state[key] = state[key][:, inputs[name]]

    if not (plan.forms or plan.dropped):
        detector = parent.copy()
        load_resized(detector.network, state)
        return detector, outputs, {}

    rows, towers = rows_without(parent.network, plan.dropped)
    moved, narrowed = dict(towers), costs.narrowed(plan.widths)
    for unit, form in plan.forms.items():
        # These weights are only the refit's prior, and right where the inputs begin as before.
        weight = state[key := f"{unit.last}.weight"]
        state[key] = weight[
            :, torch.arange(int(costs.inputs(narrowed, unit, form))) % weight.shape[1]
        ]
        moved |= form.moved
        if form.row:
            rows[int(unit.name.removeprefix("model."))][1:] = form.row
    skipped = [name for form in plan.forms.values() for name in form.skipped]
    return rebuilt(parent, rows, state, moved, skipped), outputs, moved

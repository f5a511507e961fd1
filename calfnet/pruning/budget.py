"""How wide each group stays, so that the network meets a FLOPs budget."""

import itertools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from calfnet.pruning.costs import Costs, Plan
from calfnet.pruning.settings import Scope


def narrowest(costs: Costs, least: int, multiple: int) -> np.ndarray:
    """The widths that no budget goes below."""
    return np.minimum(costs.full, -(-least // multiple) * multiple)


def choose_widths(
    scores: Sequence[Tensor], costs: Costs, flops: float, scope: Scope, least: int, multiple: int
) -> np.ndarray:
    """The widest network within `flops` whose widths are multiples of `multiple`."""
    floor = narrowest(costs, least, multiple)
    steps = []
    for index, (score, full) in enumerate(zip(scores, costs.full, strict=True)):
        ranked = score.sort(descending=True).values
        ladder = [*range(floor[index], full, multiple), full]
        for low, high in itertools.pairwise(ladder):
            worth = ranked[low:high].mean().item() if scope == "global" else -(low + high) / full
            steps.append((worth, -high, index, low))
    steps.sort()

    widths, taken = costs.full.copy(), []
    for _, high, index, low in steps:
        if costs.flops(Plan(widths)) <= flops:
            break
        widths[index] = low
        taken.append((index, low, -high))
    # The last step can overshoot by several per cent. Earlier ones are undone while they fit.
    for index, low, high in reversed(taken):
        if widths[index] == low:
            widths[index] = high
            if costs.flops(Plan(widths)) > flops:
                widths[index] = low
    return widths

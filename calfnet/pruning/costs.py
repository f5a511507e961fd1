"""What a network would cost at other widths and depths, without cutting it."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from ultralytics.nn.tasks import DetectionModel

from calfnet.models.detector import REFERENCE_SIZE
from calfnet.pruning.depth import Form, Unit
from calfnet.pruning.groups import ChannelGroup
from calfnet.pruning.layers import only_needed_by
from calfnet.pruning.workload import workload_of


@dataclass(frozen=True)
class Plan:
    """The shape of a pruned network."""

    widths: np.ndarray
    """Of each group."""
    forms: Mapping[Unit, Form] = field(default_factory=dict)
    """Of the units that lose layers."""
    dropped: frozenset[str] = frozenset()
    """The scales that go."""


class Costs:
    """The channels of a network's convolutions under any plan, and their FLOPs at 640 x 640."""

    def __init__(self, network: DetectionModel, groups: Sequence[ChannelGroup]) -> None:
        self.workload = workload_of(network)
        self.rows = {name: row for row, name in enumerate(self.workload.names)}
        self.full = np.array([group.width for group in groups])
        self.ties = np.zeros((2, len(self.workload.names), len(groups)))
        """For inputs and outputs: how many of a layer's channels go with one of each group's."""
        for column, group in enumerate(groups):
            for member in group.members:
                if member.name in self.rows:
                    tie = len(member.positions) / group.width
                    self.ties[1 - member.is_input, self.rows[member.name], column] += tie
        self.inside = functools.cache(self._inside)
        self.lost_with = functools.cache(
            lambda scales: self._inside(only_needed_by(network, scales))
        )

    def flops(self, plan: Plan) -> float:
        return float(self.workload.flops(self.channels(plan), (REFERENCE_SIZE,) * 2).sum())

    def savings(self, widths: np.ndarray) -> np.ndarray:
        """For each group, the FLOPs that one channel fewer saves."""
        channels = self.narrowed(widths)
        inputs, outputs = channels * self.workload.flops(np.ones((2, 1)), (REFERENCE_SIZE,) * 2)
        return outputs @ self.ties[0] + inputs @ self.ties[1]

    def narrowed(self, widths: np.ndarray) -> np.ndarray:
        """The channels, as in `Workload`, at full depth. `widths` may have axes in front."""
        return self.workload.channels - np.inner(self.full - widths, self.ties).round()

    def channels(self, plan: Plan) -> np.ndarray:
        narrowed = self.narrowed(plan.widths)
        channels = narrowed.copy()
        for unit, form in plan.forms.items():
            self.shorten(channels, narrowed, unit, form)
        channels[..., 1, self.lost_with(plan.dropped)] = 0
        return channels

    def shorten(self, channels: np.ndarray, narrowed: np.ndarray, unit: Unit, form: Form) -> None:
        """Give `unit` that form in `channels`."""
        last = self.rows[unit.last]
        # A block that becomes one convolution has only what came before its first one to pay for.
        row = self.inside((unit.name,))[0] if form.moved else last
        channels[..., 1, self.inside(form.gone)] = channels[..., 1, last] = 0
        channels[..., 0, row] = self.inputs(narrowed, unit, form)
        channels[..., 1, row] = narrowed[..., 1, last]

    def inputs(self, narrowed: np.ndarray, unit: Unit, form: Form) -> np.ndarray:
        """How many channels the unit's last convolution reads in that form."""
        if form.reads == (unit.source,):
            first = self.inside((unit.name,))[0]
            return narrowed[..., int(self.workload.is_depthwise[first]), first]
        return narrowed[..., 1, [self.inside((name,))[-1] for name in form.reads]].sum(-1)

    def _inside(self, modules: Iterable[str]) -> np.ndarray:
        """The rows of the convolutions that are, or are part of, these modules."""
        starts = tuple(f"{module}." for module in modules)
        return np.flatnonzero([f"{name}.".startswith(starts) for name in self.workload.names])

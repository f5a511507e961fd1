"""Ever faster plans for a network, each one step from the one before.

A step narrows one group, gives one unit a shallower form, or drops a scale: whichever adds the
least error for each millisecond that it saves. The error of channels that were cut from a layer
is given back when the whole layer goes, so a layer goes once little of it is left to lose.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calfnet.pruning.costs import Costs, Plan
from calfnet.pruning.depth import Form, Unit


@dataclass(frozen=True, kw_only=True)
class Errors:
    """What each part's loss costs the detections, all in one unit."""

    widths: Sequence[np.ndarray]
    """For each group, at each width from 0 up."""
    forms: Mapping[Form, float]
    scales: Mapping[str, float]


def ladder(
    costs: Costs,
    units: Sequence[Unit],
    errors: Errors,
    milliseconds: Callable[[np.ndarray], np.ndarray],
    floor: np.ndarray,
    multiple: int,
) -> list[Plan]:
    """From the whole network down to `floor`, the shallowest forms and one scale.

    `milliseconds` takes channels, as `Profile.layer_ms` does, and gives the network's.
    """
    makes = costs.ties[1] > 0
    plans = [Plan(costs.full)]
    while True:
        plan = plans[-1]
        paid = np.array(
            [curve[width] for curve, width in zip(errors.widths, plan.widths, strict=True)]
        )
        narrowed, channels = costs.narrowed(plan.widths), costs.channels(plan)
        gone = np.zeros(len(costs.workload.names), bool)
        gone[costs.lost_with(plan.dropped)] = True
        present = [unit for unit in units if not gone[costs.rows[unit.last]]]
        for form in plan.forms.values():
            gone[costs.inside(form.gone)] = True
        is_alive = makes[~gone].any(0)

        groups = np.flatnonzero(is_alive & (plan.widths > floor))
        widths = np.tile(plan.widths, (len(groups), 1))
        lower = np.maximum((plan.widths[groups] - 1) // multiple * multiple, floor[groups])
        widths[np.arange(len(groups)), groups] = lower
        steps = [replace(plan, widths=each) for each in widths]
        added = [
            errors.widths[int(g)][width] - paid[g] for g, width in zip(groups, lower, strict=True)
        ]
        after = list(costs.channels(replace(plan, widths=widths)))

        for step, error, rows, changed in _shallower(
            plan, present, costs, errors, channels, narrowed
        ):
            stays = ~gone
            stays[rows] = False
            steps.append(step)
            added.append(error - paid @ (is_alive & ~makes[stays].any(0)))
            after.append(changed)
        if not steps:
            return plans
        before, *times = milliseconds(np.array([channels, *after]))
        saved = before - np.array(times)
        prices = np.divide(added, saved, out=np.full(len(steps), np.inf), where=saved > 0)
        plans.append(steps[prices.argmin()])


def _shallower(
    plan: Plan,
    units: Sequence[Unit],
    costs: Costs,
    errors: Errors,
    channels: np.ndarray,
    narrowed: np.ndarray,
) -> Iterator[tuple[Plan, float, np.ndarray, np.ndarray]]:
    """Each step in depth: its plan, its error, the rows that it removes, and its channels."""
    paid = {unit: errors.forms[plan.forms[unit]] if unit in plan.forms else 0 for unit in units}
    for unit in units:
        start = unit.forms.index(plan.forms[unit]) + 1 if unit in plan.forms else 0
        for form in unit.forms[start:]:
            costs.shorten(changed := channels.copy(), narrowed, unit, form)
            step = replace(plan, forms={**plan.forms, unit: form})
            yield step, errors.forms[form] - paid[unit], costs.inside(form.gone), changed
    left = [scale for scale in errors.scales if scale not in plan.dropped]
    for scale in left if len(left) > 1 else ():
        step = replace(plan, dropped=plan.dropped | {scale})
        rows, changed = costs.lost_with(step.dropped), channels.copy()
        changed[1, rows] = 0
        given_back = sum(error for unit, error in paid.items() if costs.rows[unit.last] in rows)
        yield step, errors.scales[scale] - given_back, rows, changed

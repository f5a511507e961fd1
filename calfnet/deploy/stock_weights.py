"""Putting a pruned network's weights into the wider layers of its stock form."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from ultralytics.nn.modules import Conv

from calfnet.errors import CalfnetError
from calfnet.models.replacements import kind_of

# For these, f(x) - f(-x) = x, so two channels carry a value through a layer that was skipped.
CARRYING = (nn.ReLU, nn.SiLU, nn.GELU, nn.Hardswish)


class Map(NamedTuple):
    """A feature map of the source, and where the stock network holds it."""

    row: int
    channels: Tensor
    """The matrix that gives the source's channels from the row's."""
    rectified: bool = False
    """Whether it is never negative."""

    @property
    def width(self) -> int:
        return self.channels.shape[1]


def units_in(module: nn.Module) -> list[Conv]:
    """Its convolutions that have BatchNorm and an activation, in order."""
    return [inner for inner in module.modules() if isinstance(inner, Conv)]


def fill(target: Any, source: Any, reads: Tensor, gives: Tensor) -> None:
    """Make `target` compute what `source` does, with zeros in all its further channels.

    `reads` and `gives` are the `Map.channels` of its input and of its output.
    """
    conv, given = (unit.conv if isinstance(unit, Conv) else unit for unit in (target, source))
    gives = pad(gives, (0, conv.out_channels - gives.shape[1]))
    weight = given.weight
    if conv.groups == 1:
        groups = [group.flatten(1) for group in weight.chunk(given.groups)]
        weight = torch.block_diag(*groups).view(len(weight), -1, *given.kernel_size)
        reads = pad(reads, (0, conv.in_channels - reads.shape[1]))
        weight = torch.einsum("oihw,ij->ojhw", weight, reads)
    margin = (conv.kernel_size[0] - given.kernel_size[0]) // 2
    conv.weight.copy_(pad(torch.einsum("ohwk,op->phwk", weight, gives), (margin,) * 4))
    if not isinstance(target, Conv):
        conv.bias.copy_(given.bias @ gives)
        return
    for name in ("weight", "bias", "running_mean"):
        getattr(target.bn, name).copy_(getattr(source.bn, name) @ gives)
    variance = source.bn.running_var + (source.bn.eps - target.bn.eps)
    target.bn.running_var.copy_(variance @ gives + (1 - gives.sum(0)))


def tower_width(tower: Any, level: Map, activation: nn.Module) -> int:
    """The least width at which a stock tower holds this one, which may have lost layers."""
    units = units_in(tower)
    widths = [unit.conv.out_channels for unit in units if unit.conv.groups == 1 or len(units) < 3]
    if len(units) not in (2, 4):
        last = tower[-1].in_channels
        rectified = isinstance(activation, nn.ReLU) and (level.rectified or bool(units))
        widths.append(last if rectified else 2 * last)
    return max(widths)


def fill_tower(target: nn.Sequential, source: Any, level: Map) -> list[Conv]:
    """Fill a stock tower, and give those of its layers that only pass their input on."""
    waiting, carriers = units_in(source), []
    channels, rectified = level.channels, level.rectified
    for slot in units_in(target):
        is_relu = isinstance(slot.act, nn.ReLU)
        if waiting and _fits(waiting[0], slot):
            unit = waiting.pop(0)
            gives = channels if slot.conv.groups > 1 else torch.eye(unit.conv.out_channels)
            fill(slot, unit, channels, gives)
            channels, rectified = gives, is_relu
        else:
            channels = _carry(slot, channels, signed=not (rectified and is_relu))
            carriers.append(slot)
    if waiting:
        raise _unfit()
    fill(target[-1], source[-1], channels, torch.eye(source[-1].out_channels))
    return carriers


def _fits(unit: Conv, slot: Conv) -> bool:
    return (
        kind_of(unit.act) == kind_of(slot.act)
        and unit.conv.kernel_size <= slot.conv.kernel_size
        and (slot.conv.groups == 1 or unit.conv.groups > 1)
    )


def _carry(slot: Conv, channels: Tensor, signed: bool) -> Tensor:
    """Make a layer pass its input on, and give the `Map.channels` of its output."""
    conv, same = slot.conv, torch.eye(len(channels))
    gives = torch.cat([same, -same], 1) if signed else same
    is_narrow = conv.groups > 1 if signed else False
    if is_narrow or gives.shape[1] > conv.out_channels or not isinstance(slot.act, CARRYING):
        raise _unfit()
    centre = conv.weight.zero_()[..., conv.kernel_size[0] // 2, conv.kernel_size[1] // 2]
    if conv.groups > 1:
        centre.fill_(1)
        return channels
    centre[: gives.shape[1], : channels.shape[1]] = gives.T @ channels
    return gives


def normalise_nothing(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
    """A hook that makes BatchNorm an identity, which it stays in training on inputs like these."""
    variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
    state = {"running_mean": mean, "running_var": variance, "bias": mean}
    norm.load_state_dict(norm.state_dict() | state | {"weight": (variance + norm.eps).sqrt()})


def _unfit() -> CalfnetError:
    return CalfnetError(
        "the model's head has layers that Ultralytics' stock Detect cannot hold, so there can be no"
        " .pt of it. Ultralytics opens its ONNX export."
    )

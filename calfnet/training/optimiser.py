"""Turning gradients into new weights: the optimisers, their schedule and the weight average."""

import functools
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from calfnet.training.muon import Muon
from calfnet.training.settings import Training
from calfnet.training.sparsity import scales_of

# Under Muon, AdamW moves the biases, scales and output layers at this share of the learning rate.
ADAM_SHARE = 0.5
# The average reaches back over this share of the steps so far, and 10,000 steps at most.
AVERAGE_SHARE = 0.05


def optimisers_for(
    network: nn.Module, settings: Training, dtype: torch.dtype, scale_rate: float | None
) -> list[torch.optim.Optimizer]:
    """Between them, they hold each trained parameter once.

    With a `scale_rate`, SGD moves BatchNorm's scales at that rate: a scale survives a penalty by
    the size of its gradient, which Adam would divide away.
    """
    rate, momentum = settings.learning_rate, settings.momentum
    left = {
        id(parameter): parameter for parameter in network.parameters() if parameter.requires_grad
    }

    def take(parameters: Iterable[Tensor]) -> list[Tensor]:
        return [left.pop(id(parameter)) for parameter in parameters if id(parameter) in left]

    sgd = functools.partial(torch.optim.SGD, momentum=momentum, nesterov=True, fused=True)
    penalised = [sgd(take(scales_of(network)), scale_rate)] if scale_rate else []
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    if settings.optimizer == "sgd":
        kernels = take(layer.weight for layer in layers)
        decayed = sgd(kernels, rate, weight_decay=settings.weight_decay)
        return [decayed, sgd(left.values(), rate), *penalised]
    hidden = take(layer.weight for layer in layers if layer.groups == 1 and layer.bias is None)
    return [
        Muon(hidden, rate, momentum, settings.weight_decay, dtype),
        torch.optim.AdamW(
            left.values(), rate * ADAM_SHARE, (momentum, 0.99), weight_decay=0, fused=True
        ),
        *penalised,
    ]


def schedule(settings: Training, steps: int) -> list[float]:
    """The share of the learning rate at each optimiser step of a run."""
    warmup = steps * min(settings.warmup_epochs / settings.epochs, 0.1)

    def share(step: int) -> float:
        done = step / steps
        left = 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        decayed = settings.final_rate + (1 - settings.final_rate) * left
        return decayed * min(1, (step + 1) / (warmup + 1))

    return [share(step) for step in range(steps)]


class Average:
    """An exponential moving average of a network's weights and BatchNorm statistics."""

    def __init__(self, network: nn.Module) -> None:
        state = network.state_dict()
        self._live = [value for value in state.values() if value.is_floating_point()]
        self.state = {key: value.clone() for key, value in state.items()}
        self._mean = [value for value in self.state.values() if value.is_floating_point()]

    def update(self, step: int) -> None:
        torch._foreach_lerp_(self._mean, self._live, 1 / min(1 + AVERAGE_SHARE * step, 10_000))

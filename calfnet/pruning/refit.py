"""The least-squares refit: repairing a cut without a gradient step.

The pruned network runs once over the calibration images. Just before each convolution, its
weights are solved for so that, on the inputs as repaired so far, it gives its parent's outputs.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from ultralytics.nn.tasks import DetectionModel

from calfnet.hardware import release_freed_memory
from calfnet.pruning.calibration import Calibration, Sampled
from calfnet.pruning.regression import add_lower_products, centred, channel_moments, patches

# The pull toward the kept weights, as a share of the inputs' mean variance.
RIDGE = 1e-3
ROUNDS = 3
# Maps this large seldom fit the gaps that others have left, so the heap would only grow.
LARGE_BYTES = 2**26


@torch.no_grad()
def refit(network: DetectionModel, calibration: Calibration, kept: Mapping[str, Tensor]) -> None:
    """Repair `network` in place. `kept` marks, by layer, the parent's outputs that remain."""
    network.to(calibration.images.device, memory_format=torch.channels_last)
    repaired = []
    for name, layer in network.named_modules():
        sampled = calibration.layers.get(name)
        if not (sampled and layer.groups == 1 and layer.dilation == (1, 1)):
            continue
        unit = network.get_submodule(name.rpartition(".")[0])
        if layer.bias is not None or hasattr(unit, "bn"):
            layer.forward = functools.partial(
                _repair, unit, layer, sampled, kept.get(name, slice(None))
            )
            repaired.append(layer)
    _run(network, calibration.images)
    for layer in repaired:
        del layer.forward
    network.to("cpu", memory_format=torch.contiguous_format)


def _run(network: DetectionModel, maps: Tensor) -> None:
    """Pass through every layer, holding only the maps that a later one reads."""
    *body, head = network.model
    held: dict[int, Tensor] = {}
    for index, layer in enumerate(body):
        held[-1] = maps
        maps = layer(held[layer.f] if isinstance(layer.f, int) else [held[f] for f in layer.f])
        wanted = {f for later in network.model[index + 1 :] for f in np.ravel(later.f)} - {-1}
        held = {f: each for f, each in (held | {index: maps}).items() if f in wanted}
    for level, source in enumerate(head.f):
        for towers in (head.cv2, head.cv3):
            towers[level](held[source])


def _repair(
    unit: Any, layer: nn.Conv2d, sampled: Sampled, kept: Tensor | slice, inputs: Tensor
) -> Tensor:
    """Refit `layer`, which is part of `unit`, and give its new output."""
    intercept = _solve(unit, layer, sampled, kept, inputs)
    if inputs.nbytes > LARGE_BYTES:
        release_freed_memory()
    output = nn.Conv2d.forward(layer, inputs)
    if layer.bias is None:
        _renormalise(unit.bn, output, intercept, sampled.mean[kept], sampled.variance[kept])
    return output


def _solve(
    unit: Any, layer: nn.Conv2d, sampled: Sampled, kept: Tensor | slice, inputs: Tensor
) -> Tensor:
    """Set the layer's weights, and give the regression's intercept."""
    norm = getattr(unit, "bn", None)
    rows = patches(layer, inputs, sampled.positions)
    design, centre = centred(rows, sampled.weights)
    gram = add_lower_products(design.new_zeros([design.shape[1]] * 2), design)
    pull = RIDGE * gram.diagonal().mean() + 1e-8
    factor = torch.linalg.cholesky(gram.double() + pull * torch.eye(len(gram), device=gram.device))
    prior = layer.weight.flatten(1).T

    def solve(target: Tensor) -> tuple[Tensor, Tensor]:
        scaled, mean = centred(target, sampled.weights)
        kernel = torch.cholesky_solve((design.T @ scaled + pull * prior).double(), factor).float()
        return kernel, mean - centre @ kernel

    wanted = sampled.outputs[:, kept]
    kernel, intercept = solve(wanted)
    if norm is not None:

        def activated(raw: Tensor) -> Tensor:
            return unit.act(norm(raw[..., None, None]))[..., 0, 0]

        # An error that the activation flattens is harmless, so the next round lets it stand.
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        goal = activated(wanted)
        for _ in range(ROUNDS):
            given = torch.addmm(intercept, rows, kernel)
            error = wanted - given
            slope = ((goal - activated(given)) / (gain * error)).nan_to_num_(1, 1, 1)
            kernel, intercept = solve(given + error * slope.square_().clamp_(0.02, 1))

    layer.weight.copy_(kernel.T.view(layer.weight.shape))
    if layer.bias is not None:
        layer.bias.copy_(intercept)
    return intercept


def _renormalise(
    norm: Any, output: Tensor, intercept: Tensor, mean_before: Tensor, variance_before: Tensor
) -> None:
    """Fold the intercept into BatchNorm, and move its statistics as far as the output's moved.

    Fine-tuning uses each batch's own statistics, and would otherwise undo part of the refit.
    """
    mean, variance = channel_moments(output)
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    norm.running_mean += mean - mean_before
    norm.bias += gain * (mean - mean_before + intercept)
    norm.running_var *= (variance + 1e-12) / (variance_before + 1e-12)
    norm.weight.copy_(gain * (norm.running_var + norm.eps).sqrt())

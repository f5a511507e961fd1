"""The least-squares refit: repairing a cut without a gradient step.

The pruned network runs once over the calibration images. Just before each convolution, its
weights are solved for so that, on the inputs as repaired so far, it gives its parent's outputs.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.tasks import DetectionModel

from calfnet.models.outputs import RawOutputs
from calfnet.pruning.calibration import Calibration, Sampled, centred, patches

# The pull toward the kept weights, as a share of the inputs' mean variance.
RIDGE = 1e-3
ROUNDS = 3


@torch.no_grad()
def refit(network: DetectionModel, calibration: Calibration, kept: Mapping[str, Tensor]) -> None:
    """Repair `network` in place. `kept` marks, by layer, the parent's outputs that remain."""
    network.to(calibration.images.device, memory_format=torch.channels_last)
    hooks = []
    for name, layer in network.named_modules():
        sampled = calibration.layers.get(name)
        if sampled and layer.groups == 1 and layer.dilation == (1, 1):
            unit = network.get_submodule(name.rpartition(".")[0])
            hook = functools.partial(_repair, unit, sampled, kept.get(name, slice(None)))
            hooks.append(layer.register_forward_hook(hook))
    RawOutputs(network)(calibration.images)
    for handle in hooks:
        handle.remove()
    network.to("cpu", memory_format=torch.contiguous_format)


def _repair(
    unit: Any,
    sampled: Sampled,
    kept: Tensor | slice,
    layer: nn.Conv2d,
    inputs: tuple[Tensor],
    output: Tensor,
) -> Tensor:
    """Refit `layer`, which is part of `unit`, and give its new output."""
    norm = getattr(unit, "bn", None)
    if norm is None and layer.bias is None:
        return output
    rows = patches(layer, inputs[0], sampled.positions)
    design, centre = centred(rows, sampled.weights)
    gram = design.T @ design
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
    output = layer.forward(inputs[0])
    if layer.bias is None:
        _renormalise(norm, output, intercept, sampled.mean[kept], sampled.variance[kept])
    return output


def _renormalise(
    norm: Any, output: Tensor, intercept: Tensor, mean_before: Tensor, variance_before: Tensor
) -> None:
    """Fold the intercept into BatchNorm, and move its statistics as far as the output's moved.

    Fine-tuning uses each batch's own statistics, and would otherwise undo part of the refit.
    """
    rows = output.permute(0, 2, 3, 1).flatten(0, 2)
    mean = rows.mean(0)
    variance = (rows - mean).square_().mean(0)
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    norm.running_mean += mean - mean_before
    norm.bias += gain * (mean - mean_before + intercept)
    norm.running_var *= (variance + 1e-12) / (variance_before + 1e-12)
    norm.weight.copy_(gain * (norm.running_var + norm.eps).sqrt())

"""What each convolution of a network sees and gives on a few training images."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from ultralytics.nn.tasks import DetectionModel

from calfnet.data.decoded import Frames
from calfnet.evaluation.predictor import as_input
from calfnet.hardware import release_freed_memory
from calfnet.models.outputs import RawOutputs, distances
from calfnet.pruning.regression import Covariance, channel_moments, patches, rows_of
from calfnet.training.augment import augment
from calfnet.training.settings import Augmentation

# All calibration images pass through a network together, so this bounds the memory.
PIXELS = 96 * 256 * 320
POSITIONS = 12_000
CHUNK = 8
# A position's weight is its influence to this power; at 1, a few positions would be all.
TEMPER = 0.5
# A box's side that is off by a tenth of the box counts as much as a class logit that is off by 1.
BOX_WEIGHT = 10


@dataclass(frozen=True, kw_only=True)
class Sampled:
    """One convolution's output at chosen positions."""

    positions: Tensor
    """Indices into its images x rows x columns."""
    outputs: Tensor
    weights: Tensor
    """How much each position matters to the detections. Their mean is 1."""
    sensitivity: Tensor
    """Channels x channels: an error `e` at every position costs the detections `e @ this @ e`."""
    mean: Tensor
    variance: Tensor
    """Of each channel, over all positions."""


@dataclass(frozen=True)
class Calibration:
    images: Tensor
    layers: dict[str, Sampled]
    inputs: dict[str, Tensor] = field(default_factory=dict)
    """For each convolution but the depthwise ones, the weighted covariance of what it reads."""
    beside: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)
    """The widths and the joint covariance of other modules' outputs and, last, its own."""


@torch.no_grad()
def calibrate(
    network: DetectionModel,
    frames: Frames,
    seed: int,
    beside: Mapping[str, Sequence[str]] | None = None,
) -> Calibration:
    """Sample every convolution, mostly at the positions that the detections depend on.

    With `beside`, it also takes the covariances that ranking needs. That names, for some
    convolutions, the modules whose outputs they might come to read.
    """
    device = next(network.parameters()).device
    batches = _batches(frames, np.random.default_rng(seed), device)
    generator = torch.Generator(device).manual_seed(seed)
    layers = {name: each for name, each in network.named_modules() if isinstance(each, nn.Conv2d)}
    watched = {*layers, *itertools.chain(*(beside or {}).values())}
    parts: dict[str, list[Sampled]] = defaultdict(list)
    inputs: dict[str, Covariance] = defaultdict(Covariance)
    joint: dict[str, Covariance] = defaultdict(Covariance)
    widths = {}
    for number, images in enumerate(batches):
        seen, gradients = _influence(network, images, watched, layers, generator)
        for name in list(gradients):
            given, output = seen[name]
            part = _sample(output, gradients.pop(name), POSITIONS // len(batches), generator)
            first = number * len(rows_of(output))
            parts[name].append(replace(part, positions=first + part.positions))
            if beside is not None and layers[name].groups == 1:
                inputs[name].add(patches(layers[name], given, part.positions), part.weights)
            if beside and name in beside:
                rows = [rows_of(seen[each][1])[part.positions] for each in (*beside[name], name)]
                widths[name] = [each.shape[1] for each in rows]
                joint[name].add(torch.cat(rows, 1), part.weights)
        seen.clear()
    calibration = Calibration(
        torch.cat(batches),
        {name: _joined(parts.pop(name)) for name in list(parts)},
        {name: inputs.pop(name).matrix() for name in list(inputs)},
        {name: (widths[name], each.matrix()) for name, each in joint.items()},
    )
    # What is free now lies in pieces too small for the refit's maps.
    release_freed_memory()
    return calibration


def _batches(frames: Frames, rng: np.random.Generator, device: torch.device) -> list[Tensor]:
    """Training images, every other batch of them augmented."""
    chunks = int(np.clip(PIXELS // np.prod(frames.shape) // CHUNK, 4, 32))
    order = np.resize(rng.permutation(len(frames)), (chunks, CHUNK))
    batches = []
    for number, indices in enumerate(order):
        pixels = frames.read(indices).to(device)
        if number % 2:
            boxes = [frames.boxes[index] for index in indices]
            batches.append(augment(pixels, boxes, 1, Augmentation(scale=0.3), rng)[0])
        else:
            batches.append(as_input(pixels))
    return [batch.contiguous(memory_format=torch.channels_last) for batch in batches]


@torch.enable_grad()
def _influence(
    network: DetectionModel,
    images: Tensor,
    watched: Collection[str],
    layers: Collection[str],
    generator: torch.Generator,
) -> tuple[dict[str, tuple[Tensor, Tensor]], dict[str, Tensor]]:
    """What `watched` read and gave, and the gradient at `layers` of a probe of the detections.

    The probe is random, and its gradient's square estimates the Fisher information. It needs no
    labels.
    """
    seen: dict[str, tuple[Any, Tensor]] = {}
    hooks = [
        network.get_submodule(name).register_forward_hook(
            lambda _, given, output, name=name: seen.update({name: (given[0], output)})
        )
        for name in watched
    ]
    sides, logits = RawOutputs(network)(images.detach().requires_grad_())
    for hook in hooks:
        hook.remove()

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, device=like.device)

    scores, reach = logits.detach().sigmoid(), distances(sides)
    extent = (reach[:, :2] + reach[:, 2:]).detach().repeat(1, 2).clamp(min=1)
    # mAP counts each class once, so a rare one's few detections weigh as much as a common one's.
    mass = scores.square().sum(0) + 1
    weights = scores * mass.mean() / mass
    probe = (logits * noise(logits) * (weights * (1 - scores)).sqrt()).sum()
    probe += BOX_WEIGHT * (reach / extent * noise(reach) * weights.amax(1, True).sqrt()).sum()
    outputs = {name: output for name, (_, output) in seen.items() if name in layers}
    return seen, dict(zip(outputs, torch.autograd.grad(probe, list(outputs.values())), strict=True))


def _sample(output: Tensor, gradient: Tensor, count: int, generator: torch.Generator) -> Sampled:
    rows, slopes = rows_of(output), rows_of(gradient)
    mean, variance = channel_moments(output)
    weights = (slopes.square() @ variance + 1e-20).pow(TEMPER)
    # Priority sampling: likelier the heavier, and reweighted so that sums keep their expectation.
    priority = weights / torch.rand(len(rows), generator=generator, device=rows.device).clamp(
        min=1e-9
    )
    priority, chosen = priority.topk(min(count, len(rows)))
    return Sampled(
        positions=chosen,
        outputs=rows[chosen],
        weights=weights[chosen].maximum(priority[-1] * (count < len(rows))),
        sensitivity=slopes.T @ slopes,
        mean=mean,
        variance=variance,
    )


def _joined(parts: list[Sampled]) -> Sampled:
    weights = torch.cat([part.weights for part in parts])
    means = torch.stack([part.mean for part in parts])
    return Sampled(
        positions=torch.cat([part.positions for part in parts]),
        outputs=torch.cat([part.outputs for part in parts]),
        weights=weights / weights.mean(),
        sensitivity=torch.stack([part.sensitivity for part in parts]).sum(0),
        mean=means.mean(0),
        variance=torch.stack([part.variance for part in parts]).mean(0) + means.var(0),
    )

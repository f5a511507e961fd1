"""What each convolution of a network sees and gives on a few training images."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.nn.tasks import DetectionModel

from calfnet.data.decoded import Frames
from calfnet.evaluation.predictor import as_input
from calfnet.models.outputs import RawOutputs, distances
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
    """For each channel, what a squared error of 1 at every position costs the detections."""
    mean: Tensor
    variance: Tensor
    """Of each channel, over all positions."""


@dataclass(frozen=True)
class Calibration:
    images: Tensor
    layers: dict[str, Sampled]


def calibrate(network: DetectionModel, frames: Frames, seed: int) -> Calibration:
    """Sample every convolution, mostly at the positions that the detections depend on."""
    device = next(network.parameters()).device
    rng = np.random.default_rng(seed)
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

    generator = torch.Generator(device).manual_seed(seed)
    parts: dict[str, list[Sampled]] = defaultdict(list)
    for number, images in enumerate(batches):
        for name, (output, gradient) in _influence(network, images, generator).items():
            parts[name].append(_sample(output, gradient, number, POSITIONS // chunks, generator))
    return Calibration(torch.cat(batches), {name: _joined(each) for name, each in parts.items()})


def patches(layer: nn.Conv2d, inputs: Tensor, positions: Tensor) -> Tensor:
    """What `layer` reads at `positions`, with columns in the order of its flattened kernel."""
    down, across = map(int, layer.padding)
    windows = functional.pad(inputs, (across, across, down, down))
    for axis, size in enumerate(layer.kernel_size):
        windows = windows.unfold(2 + axis, size, layer.stride[axis])
    windows = windows.permute(0, 2, 3, 1, 4, 5)
    return windows[torch.unravel_index(positions, windows.shape[:3])].flatten(1)


def centred(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """`rows` less their weighted mean, scaled for a weighted regression, and that mean."""
    mean = weights @ rows / len(rows)
    return (rows - mean).mul_((weights / len(rows)).sqrt()[:, None]), mean


@torch.enable_grad()
def _influence(
    network: DetectionModel, images: Tensor, generator: torch.Generator
) -> dict[str, tuple[Tensor, Tensor]]:
    """Each convolution's output, and the gradient there of a random probe of the detections.

    The square of that gradient estimates the Fisher information. It needs no labels.
    """
    outputs: dict[str, Tensor] = {}
    hooks = [
        layer.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv2d)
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
    gradients = torch.autograd.grad(probe, list(outputs.values()))
    return {
        name: (output.detach(), gradient)
        for (name, output), gradient in zip(outputs.items(), gradients, strict=True)
    }


def _sample(
    output: Tensor, gradient: Tensor, chunk: int, count: int, generator: torch.Generator
) -> Sampled:
    rows, squares = (t.permute(0, 2, 3, 1).flatten(0, 2) for t in (output, gradient.square()))
    variance, mean = rows.var(0), rows.mean(0)
    weights = (squares @ variance + 1e-20).pow(TEMPER)
    # Priority sampling: likelier the heavier, and reweighted so that sums keep their expectation.
    priority = weights / torch.rand(len(rows), generator=generator, device=rows.device).clamp(
        min=1e-9
    )
    priority, chosen = priority.topk(min(count, len(rows)))
    return Sampled(
        positions=chosen + chunk * len(rows),
        outputs=rows[chosen],
        weights=weights[chosen].maximum(priority[-1] * (count < len(rows))),
        sensitivity=squares.sum(0),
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

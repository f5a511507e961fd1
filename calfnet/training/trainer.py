"""One epoch of training, and the state that lasts from one to the next."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from calfnet.data.decoded import Frames
from calfnet.hardware import fastest_dtype
from calfnet.models.detector import Detector
from calfnet.models.outputs import RawOutputs
from calfnet.training.augment import augment
from calfnet.training.graphs import Forward, checked, cuda_graphed
from calfnet.training.loss import DetectionLoss
from calfnet.training.optimiser import Average, optimisers_for, schedule
from calfnet.training.settings import Training
from calfnet.training.sparsity import Sparsity, pulls, scale_step
from calfnet.training.team import ALONE, Team
from calfnet.training.upsampling import defer_upsampling

# Ultralytics' limit on the gradient's norm is 10 for the sum over 64 images.
CLIP_PER_IMAGE = 10 / 64
# The weight average smooths the statistics, so they can follow faster than at Ultralytics' 0.03.
NORM_MOMENTUM = 0.1
# Capturing and checking a CUDA graph costs about ten steps.
GRAPH_STEPS = 200


class Trainer:
    """A copy of a detector on a device, with its optimisers and weight average."""

    def __init__(
        self,
        detector: Detector,
        frames: Frames,
        settings: Training,
        device: torch.device,
        sparsity: Sparsity | None = None,
        team: Team = ALONE,
    ) -> None:
        if not detector.is_yolo and settings.optimizer == "muon":
            # Muon's long steps rely on a BatchNorm after each convolution.
            settings = replace(settings, optimizer="sgd", learning_rate=settings.learning_rate / 5)
        self.detector, self.frames, self.settings, self.device = detector, frames, settings, device
        self.team = team
        auto = settings.precision == "auto"
        self.dtype = fastest_dtype(device) if auto else getattr(torch, settings.precision)
        self.network = detector.copy().network.to(device, memory_format=torch.channels_last).train()
        for layer in self.network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = NORM_MOMENTUM

        self.batches = math.ceil(len(frames) / settings.batch)
        self.steps = math.ceil(self.batches / settings.accumulate)
        self.rates = schedule(settings, self.steps * settings.epochs)
        seen = len(frames) * settings.epochs
        self.pulls = pulls(sparsity.rate if sparsity else 0, self.rates, seen)
        self.penalise = sparsity.penalty(self.network) if sparsity else None

        self.clip = CLIP_PER_IMAGE * settings.batch * settings.accumulate
        scale_rate = scale_step(self.rates, seen) * (1 - settings.momentum) / self.clip
        self.optimisers = optimisers_for(
            self.network, settings, self.dtype, scale_rate if sparsity else None
        )
        for group in self._groups():
            group["peak"] = group["lr"]
            # Sums need tensors of their own: a CUDA graph writes each gradient over the last.
            for weight in group["params"] if settings.accumulate > 1 else ():
                weight.grad = torch.zeros_like(weight)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.average = Average(self.network)
        frames.keep_on(device)
        self.losses = self._yolo_losses() if detector.is_yolo else self._torchvision_losses

    def run_epoch(self, epoch: int) -> list[float]:
        """Train on every image once, and give the mean box, class and distribution losses."""
        total = torch.zeros(3, device=self.device)
        for index, (images, targets) in enumerate(self._batches(epoch), 1):
            losses = self.losses(images, targets)
            self.scaler.scale(losses.sum() * self.settings.batch).backward()
            total += losses.detach()
            if index % self.settings.accumulate == 0 or index == self.batches:
                self._step(epoch * self.steps + (index - 1) // self.settings.accumulate)
        if self.team.size > 1:
            # BatchNorm's statistics come from each process's own images.
            state = [*self.network.state_dict().values(), *self.average.state.values(), total]
            self.team.average([value for value in state if value.is_floating_point()])
        return (total / self.batches).tolist()

    def averaged(self) -> Detector:
        """The detector with the averaged weights."""
        detector = self.detector.copy()
        detector.network.load_state_dict(self.average.state)
        return detector

    def state(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "average": self.average.state,
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "scaler": self.scaler.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        for key, value in self.average.state.items():
            value.copy_(state["average"][key])
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _yolo_losses(self) -> Callable[[Tensor, np.ndarray], Tensor]:
        settings, strides = self.settings, self.detector.network.stride.int().tolist()
        batch = settings.batch // self.team.size
        loss = DetectionLoss(
            strides, self.frames.shape, batch, self.device, settings.label_smoothing
        )
        defer_upsampling(self.network)
        if self.device.type == "cpu" and self.dtype != torch.float16:
            from calfnet.training.fused_norm import fuse_norms  # A GPU needs no Numba.

            fuse_norms(self.network)
        outputs = RawOutputs(self.network)
        forward: Forward = outputs
        if self.device.type == "cuda" and self.batches * settings.epochs >= GRAPH_STEPS:
            forward = checked(outputs, cuda_graphed, next(self._batches(0))[0], self._autocast)

        def losses(images: Tensor, targets: np.ndarray) -> Tensor:
            with self._autocast():
                sides, logits = forward(images)
            return loss(sides, logits, targets)

        return losses

    def _torchvision_losses(self, images: Tensor, targets: np.ndarray) -> Tensor:
        with self._autocast():
            return self.network.losses(images, targets)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimiser in self.optimisers for group in optimiser.param_groups]

    def _autocast(self) -> torch.autocast:
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype, enabled, cache_enabled=False)

    def _batches(self, epoch: int) -> Iterator[tuple[Tensor, np.ndarray]]:
        """An epoch's batches follow from the seed and the epoch, so resuming needs no RNG state."""
        settings, count = self.settings, len(self.frames)
        rng = np.random.default_rng([settings.seed, epoch])
        plain_epochs = min(10, round(settings.augmentation.plain_share * settings.epochs))
        side = 2 if settings.augmentation.mosaic and epoch < settings.epochs - plain_epochs else 1
        # Batches keep one shape: the last is filled up with images from the first.
        tiles = [
            np.resize(rng.permutation(count), (self.batches, settings.batch))
            for _ in range(side**2)
        ]
        for indices in map(self.team.part, np.stack(tiles, 2).reshape(self.batches, -1)):
            frames = self.frames.read(indices).to(self.device, non_blocking=True)
            boxes = [self.frames.boxes[index] for index in indices]
            yield augment(frames, boxes, side, settings.augmentation, self.team.draws(rng))

    def _step(self, step: int) -> None:
        for group in self._groups():
            group["lr"] = group["peak"] * self.rates[step]
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
        gradients = [weight.grad for group in self._groups() for weight in group["params"]]
        self.team.average(gradients)
        share = (self.clip / torch.nn.utils.get_total_norm(gradients, foreach=True)).clamp(max=1)
        if self.scaler.is_enabled():
            # An overflow in float16 gives a step with no gradient. The scaler would wait for the
            # GPU to skip it, and would skip only the optimisers that hold an infinity.
            share.nan_to_num_(0)
            for gradient in gradients:
                gradient.nan_to_num_(0, 0, 0)
        torch._foreach_mul_(gradients, share)
        for optimiser in self.optimisers:
            optimiser.step()
            optimiser.zero_grad(set_to_none=self.settings.accumulate == 1)
        self.scaler.update()
        if self.penalise:
            self.penalise(self.pulls[step])
        self.average.update(step)

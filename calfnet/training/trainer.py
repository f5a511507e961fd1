"""One epoch of training, and the state that lasts from one to the next."""

import gc
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from calfnet.data.decoded import Frames
from calfnet.hardware import fastest_dtype
from calfnet.models.detector import Detector
from calfnet.models.outputs import RawOutputs
from calfnet.training.augment import augment
from calfnet.training.graphs import Autocast, Forward, checked, cuda_graphed
from calfnet.training.loss import DetectionLoss
from calfnet.training.optimiser import Average, optimisers_for, schedule
from calfnet.training.process_group import average, own_images, world_size
from calfnet.training.settings import Training
from calfnet.training.sparsity import Sparsity, pulls, scale_step
from calfnet.training.upsampling import defer_upsampling

if TYPE_CHECKING:
    from calfnet.models.torchvision_models import TorchvisionNetwork

# Ultralytics' limit on the gradient's norm is 10 for the sum over 64 images.
CLIP_PER_IMAGE = 10 / 64
# The weight average smooths the statistics, so they can follow faster than at Ultralytics' 0.03.
NORM_MOMENTUM = 0.1
# Capturing and checking a CUDA graph costs about ten steps.
GRAPH_STEPS = 200


class Trainer:
    """A copy of a detector on a device, with its optimisers and weight average.

    Inside PyTorch's default process group, each worker trains on its part of every batch.
    """

    def __init__(
        self,
        detector: Detector,
        frames: Frames,
        settings: Training,
        device: torch.device,
        sparsity: Sparsity | None = None,
    ) -> None:
        if not detector.is_yolo and settings.optimizer == "muon":
            # Muon's long steps rely on a BatchNorm after each convolution.
            settings = replace(settings, optimizer="sgd", learning_rate=settings.learning_rate / 5)
        self.detector, self.frames, self.settings, self.device = detector, frames, settings, device
        self.own = own_images(settings.batch)
        if device.type == "cuda":
            gc.collect()  # PyTorch keeps an earlier run's CUDA graphs, and their memory, in cycles.
        auto = settings.precision == "auto"
        self.dtype = fastest_dtype(device) if auto else getattr(torch, settings.precision)
        self.network = detector.copy().network.to(device, memory_format=torch.channels_last).train()
        for layer in self.network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = NORM_MOMENTUM

        self.batches = math.ceil(len(frames) / settings.batch)
        self.steps = math.ceil(self.batches / settings.accumulate)
        self.rates = schedule(settings, self.steps * settings.epochs)
        self.clip = CLIP_PER_IMAGE * settings.batch * settings.accumulate
        self.penalise = sparsity.penalty(self.network) if sparsity else None
        sr, seen = sparsity.rate if sparsity else 0, len(frames) * settings.epochs
        if sparsity and settings.rescale_penalty:
            self.pulls = pulls(sr, self.rates, seen)
            scale_rate = scale_step(self.rates, seen) * (1 - settings.momentum) / self.clip
        else:
            # As far as SGD would move a scale whose gradient had sr added to it.
            step, scale_rate = sr * settings.learning_rate / (1 - settings.momentum), None
            self.pulls = [step * rate for rate in self.rates]
        self.optimisers = optimisers_for(self.network, settings, self.dtype, scale_rate)
        for group in self._groups():
            group["peak"] = group["lr"]
            # Sums need tensors of their own: a CUDA graph writes each gradient over the last.
            for weight in group["params"] if settings.accumulate > 1 else ():
                weight.grad = torch.zeros_like(weight)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.average = Average(self.network)
        frames.keep_on(device)
        if detector.is_yolo:
            defer_upsampling(self.network)
            if device.type == "cpu" and self.dtype != torch.float16:
                from calfnet.training.fused_norm import fuse_norms  # A GPU needs no Numba.

                fuse_norms(self.network)
        self.losses = self._objective()
        if world_size() > 1:
            # BatchNorm's statistics are averaged after each epoch, not copied from rank 0.
            self.losses = DistributedDataParallel(self.losses, forward_sync_buffers=False)

    def run_epoch(self, epoch: int) -> list[float]:
        """Train on every image once, and give the mean box, class and distribution losses."""
        total = torch.zeros(3, device=self.device)
        for index, (images, targets) in enumerate(self._batches(epoch), 1):
            is_step = index % self.settings.accumulate == 0 or index == self.batches
            with nullcontext() if is_step else getattr(self.losses, "no_sync", nullcontext)():
                losses = self.losses(images, targets)
                self.scaler.scale(losses.sum() * self.settings.batch).backward()
            total += losses.detach()
            if is_step:
                self._step(epoch * self.steps + (index - 1) // self.settings.accumulate)
        if world_size() > 1:
            # BatchNorm's statistics come from each worker's own images.
            state = [*self.network.state_dict().items(), *self.average.state.items()]
            average([total, *(value for key, value in state if ".running_" in key)])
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

    def _objective(self) -> nn.Module:
        """The module that turns a batch into its losses. It must not refer back to this object,
        or a finished run would hold its memory until Python next collects cycles."""
        settings, autocast = self.settings, partial(_autocast, self.device, self.dtype)
        if not self.detector.is_yolo:
            return _TorchvisionLosses(self.network, autocast)
        strides, batch = self.detector.network.stride.int().tolist(), self.own.stop - self.own.start
        loss = DetectionLoss(
            strides, self.frames.shape, batch, self.device, settings.label_smoothing
        )
        outputs = RawOutputs(self.network)
        forward: Forward = outputs
        if self.device.type == "cuda" and self.batches * settings.epochs >= GRAPH_STEPS:
            forward = checked(outputs, cuda_graphed, next(self._batches(0))[0], autocast)
            torch.cuda.empty_cache()  # Other trials can use what the check's plain step took.
        return _YoloLosses(self.network, forward, loss, autocast)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimiser in self.optimisers for group in optimiser.param_groups]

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
        indices = np.stack(tiles, 2)
        own = self.frames.batches(indices[:, self.own].reshape(self.batches, -1), self.device)
        for batch, frames in zip(indices, own, strict=True):
            boxes = [self.frames.boxes[index] for index in batch.flat]
            yield augment(frames, boxes, side, settings.augmentation, rng, self.own)

    def _step(self, step: int) -> None:
        for group in self._groups():
            group["lr"] = group["peak"] * self.rates[step]
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
        gradients = [weight.grad for group in self._groups() for weight in group["params"]]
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


def _autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False)


class _YoloLosses(nn.Module):
    def __init__(
        self, network: nn.Module, outputs: Forward, loss: DetectionLoss, autocast: Autocast
    ) -> None:
        super().__init__()
        self.network, self.outputs, self.loss, self.autocast = network, outputs, loss, autocast

    def forward(self, images: Tensor, targets: np.ndarray) -> Tensor:
        with self.autocast():
            sides, logits = self.outputs(images)
        return self.loss(sides, logits, targets)


class _TorchvisionLosses(nn.Module):
    def __init__(self, network: "TorchvisionNetwork", autocast: Autocast) -> None:
        super().__init__()
        self.network, self.autocast = network, autocast

    def forward(self, images: Tensor, targets: np.ndarray) -> Tensor:
        with self.autocast():
            return self.network.losses(images, targets)

"""Another activation for a trained network.

Runtimes fold ReLU into the convolution before it, and in INT8 that halves a narrow network's time.
"""

from collections.abc import Sequence

import torch
from torch import nn
from ultralytics.nn.tasks import DetectionModel

from calfnet.data.dataset import Sample
from calfnet.data.decoded import Frames
from calfnet.hardware import best_device
from calfnet.models.detector import Detector
from calfnet.models.provenance import trained_on
from calfnet.models.replacements import ACTIVATIONS, replace_modules
from calfnet.pruning.calibration import calibrate
from calfnet.pruning.refit import refit
from calfnet.pruning.settings import Activation

KINDS: dict[Activation, type[nn.Module]] = {"relu": nn.ReLU, "silu": nn.SiLU}


def with_activation(
    detector: Detector, activation: Activation, images: Sequence[Sample], seed: int = 0
) -> Detector:
    """The detector with `activation` throughout, refitted on `images` and ready to train on."""
    detector.require_yolo("given another activation")
    if not _others(detector.network, activation):
        return detector
    detector = detector.copy()
    network = detector.network.to(best_device(), memory_format=torch.channels_last)
    calibration = calibrate(network, Frames(images, detector.imgsz), seed)
    set_activation(network, activation)
    refit(network, calibration, {})
    return trained_on(detector, images)


def set_activation(network: DetectionModel, activation: Activation) -> None:
    """Put `activation` in the place of every other one, and change no weight."""
    names = _others(network, activation)
    replace_modules(network, dict.fromkeys(names, KINDS[activation].__name__))


def _others(network: DetectionModel, activation: Activation) -> list[str]:
    others = tuple(kind for kind in ACTIVATIONS if kind is not KINDS[activation])
    modules = network.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, others)]

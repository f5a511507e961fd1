"""A network together with what is needed to use it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch.utils.flop_counter import FlopCounterMode
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.torch_utils import get_flops

from calfnet.errors import CalfnetError, check_ranges
from calfnet.models.architectures import blueprint_of, build_network, is_architecture
from calfnet.models.record import TrainingRecord

# The size at which the papers, and Ultralytics, quote FLOPs.
REFERENCE_SIZE = 640


@dataclass(frozen=True, kw_only=True)
class Detector:
    """A dense or pruned detector. Functions that take one return another and leave it unchanged."""

    network: DetectionModel
    """On the CPU, in evaluation mode, with BatchNorm not fused. It takes RGB from 0 to 1."""
    architecture: str
    classes: tuple[str, ...]
    imgsz: int
    """The longer side of its input, in pixels."""
    synthetic: bool = False
    """Whether it was last trained on generated data."""
    record: TrainingRecord = field(default_factory=TrainingRecord)
    """What it and its ancestors trained on."""

    def __post_init__(self) -> None:
        check_ranges(self, 64, 4096, "imgsz")

    @property
    def is_yolo(self) -> bool:
        return isinstance(self.network, DetectionModel)

    def require_yolo(self, verb: str) -> None:
        """Refuse what SSD and Faster R-CNN cannot do."""
        if not self.is_yolo:
            raise CalfnetError(f"{self.architecture} is for comparison only, and cannot be {verb}.")

    def copy(self) -> Self:
        return replace(self, network=copy.deepcopy(self.network))


def new_detector(
    architecture: str, classes: Sequence[str], imgsz: int = REFERENCE_SIZE, seed: int = 0
) -> Detector:
    """An untrained detector whose random weights follow from `seed`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = build_network(blueprint_of(architecture), len(classes))
    return Detector(network=network, architecture=architecture, classes=tuple(classes), imgsz=imgsz)


def is_pruned(detector: Detector) -> bool:
    """Whether it has far fewer FLOPs than its architecture, where calfnet knows that by name."""
    if not is_architecture(detector.architecture):
        return False
    whole = new_detector(detector.architecture, detector.classes)
    return size_of(detector)["gflops"] < 0.9 * size_of(whole)["gflops"]


def fused(network: DetectionModel) -> DetectionModel:
    """A copy for inference, with BatchNorm folded into the convolutions."""
    return copy.deepcopy(network).eval().fuse(verbose=False)


def facts_of(detector: Detector) -> dict[str, Any]:
    """What `calfnet info` tells, and exports carry."""
    fields = ("architecture", "classes", "imgsz", "synthetic")
    facts = {name: getattr(detector, name) for name in fields}
    return {**size_of(detector), **facts, "trained_on": detector.record.as_json()}


def size_of(detector: Detector) -> dict[str, float]:
    """`params` and `gflops` of the fused network at 640 x 640, counted as Ultralytics counts."""
    network = fused(detector.network)
    params = sum(parameter.numel() for parameter in network.parameters())
    if detector.is_yolo:
        return {"params": params, "gflops": get_flops(network, REFERENCE_SIZE)}
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(torch.rand(1, 3, REFERENCE_SIZE, REFERENCE_SIZE, generator=torch.Generator()))
    return {"params": params, "gflops": counter.get_total_flops() / 1e9}

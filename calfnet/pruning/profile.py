"""What a network's layers cost on one device, in one runtime."""

from dataclasses import dataclass

import numpy as np

from calfnet.data.letterbox import Shape
from calfnet.models.detector import Detector
from calfnet.pruning.workload import Workload, workload_of


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Predicts latency as a sum over layers. `deploy.profiling` measures, saves and loads one."""

    runtime: str
    precision: str
    threads: int
    device: str
    alignment: int
    """The runtime pads channels to a multiple of this."""
    rates: tuple[float, ...]
    """Nanoseconds for one of each kind of `workload.WORK`."""

    def __post_init__(self) -> None:
        # JSON gives a list, which has no hash.
        object.__setattr__(self, "rates", tuple(self.rates))

    def predict(self, detector: Detector, shape: Shape) -> float:
        """The network's milliseconds for one frame, at an input of this height and width."""
        detector.require_yolo("given a predicted latency")
        workload = workload_of(detector.network)
        return float(self.layer_ms(workload, workload.channels, shape).sum())

    def layer_ms(self, workload: Workload, channels: np.ndarray, shape: Shape) -> np.ndarray:
        """Each convolution's milliseconds, if they had these `channels`."""
        amounts = workload.amounts(channels, shape, self.alignment)
        return np.tensordot(self.rates, amounts, 1) / 1e6

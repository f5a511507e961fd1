"""The work that a network gives a runtime, counted by kind for each convolution.

What happens between convolutions, such as joining or pooling maps, counts toward the next one,
and grows with its inputs. So a count holds for any widths, without running the network again.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from ultralytics.nn.tasks import DetectionModel

from calfnet.data.letterbox import Shape
from calfnet.models.outputs import RawOutputs

TRACE_SIZE = 64
# The kinds of work, in the order of `Workload.amounts`. A product is a multiply-add.
WORK = (
    "frames",
    "pixels",
    "layers",
    "weights",
    "first_products",
    "window_products",
    "point_products",
    "edge_products",
    "depthwise_products",
    "read",
    "gathered",
    "written",
    "unaligned",
    "silu",
    "joined",
    "upsampled",
    "pooled",
    "elementwise",
    "anchors",
    "decoded",
)
BETWEEN = {
    "cat": "joined",
    "interpolate": "upsampled",
    "max_pool2d": "pooled",
    **dict.fromkeys(("add", "mul", "sigmoid", "softmax", "matmul"), "elementwise"),
}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Each array has one entry for each convolution, in the order that they run."""

    names: tuple[str, ...]
    channels: np.ndarray
    """Two rows: the inputs that one output channel reads, and the outputs."""
    taps: np.ndarray
    scales: np.ndarray
    """Two rows: the input's and the output's side, as a share of the image's."""
    is_depthwise: np.ndarray
    is_output: np.ndarray
    has_silu: np.ndarray
    between: dict[str, np.ndarray]
    """By kind, the values made since the convolution before, for each pixel of the image."""

    def flops(self, channels: np.ndarray, shape: Shape) -> np.ndarray:
        """Each convolution's FLOPs, if they had these `channels`."""
        return 2 * np.prod(shape) * self.scales[1] ** 2 * self.taps * channels.prod(-2)

    def amounts(self, channels: np.ndarray, shape: Shape, alignment: int) -> list[np.ndarray]:
        """For each kind of `WORK`, each convolution's. Runtimes pad channels to `alignment`.

        `channels` may have further axes in front. A convolution with no outputs does no work.
        """
        inputs, outputs = np.moveaxis(channels, -2, 0)
        wide_in, wide_out = np.moveaxis(np.ceil(channels / alignment) * alignment, -2, 0)
        pixels = np.prod(shape)
        area_in, area = pixels * self.scales**2
        is_first = np.arange(len(self.names)) == 0
        is_dense = ~(is_first | self.is_depthwise)
        weights = is_dense * self.taps * wide_in * wide_out
        written = area * wide_out
        amounts = {
            "frames": is_first,
            "pixels": is_first * pixels,
            "layers": 1,
            "weights": weights,
            "first_products": is_first * self.taps * written,
            "window_products": (self.taps > 1) * weights * area,
            "point_products": (self.taps == 1) * weights * area,
            # Windows that overhang a map's side take a slower path.
            "edge_products": (self.taps > 1) * weights * shape[0] * self.scales[1],
            "depthwise_products": self.is_depthwise * self.taps * written,
            "read": is_dense * area_in * wide_in,
            "gathered": is_dense * (self.taps > 1) * self.taps * area * wide_in,
            "written": written,
            "unaligned": is_dense * (inputs != wide_in) * area_in * inputs
            + ~self.is_output * (outputs != wide_out) * area * outputs,
            "silu": self.has_silu * written,
            "anchors": self.is_output * area / 2,
            "decoded": self.is_output * area * outputs,
        }
        for kind, values in self.between.items():
            amounts[kind] = values * pixels * inputs / self.channels[0]
        return [amounts[kind] * (outputs > 0) for kind in WORK]


def workload_of(network: DetectionModel) -> Workload:
    """Found by running the network once, on a very small image."""
    image = next(network.parameters()).new_zeros(1, 3, TRACE_SIZE, TRACE_SIZE)
    with torch.no_grad(), _Trace() as trace:
        RawOutputs(network)(image)
    named = {
        id(layer.weight): (name, layer)
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv2d)
    }
    names, layers = zip(*(named[id(step["weight"])] for step in trace.steps), strict=True)
    head = network.model[-1]
    ends = {tower[-1] for tower in (*head.cv2, *head.cv3)}
    return Workload(
        names=names,
        channels=np.array([layer.weight.shape[1::-1] for layer in layers], float).T,
        taps=np.array([layer.weight[0, 0].numel() for layer in layers]),
        scales=np.sqrt([step["areas"] for step in trace.steps]).T / TRACE_SIZE,
        is_depthwise=np.array([layer.groups > 1 for layer in layers]),
        is_output=np.array([layer in ends for layer in layers]),
        has_silu=np.array(["silu" in step for step in trace.steps]),
        between={
            kind: np.array([step["between"][kind] for step in trace.steps]) / TRACE_SIZE**2
            for kind in set(BETWEEN.values())
        },
    )


class _Trace(TorchFunctionMode):
    """Notes each convolution, and what was computed on the way to it."""

    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []
        self.between: Counter[str] = Counter()

    def __torch_function__(
        self, func: Callable[..., Tensor], types: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        result, name = func(*args, **(kwargs or {})), func.__name__
        if name == "conv2d":
            areas = [maps.shape[2:].numel() for maps in (args[0], result)]
            self.steps.append({"weight": args[1], "areas": areas, "between": self.between})
            self.between = Counter()
        elif name == "silu":
            self.steps[-1]["silu"] = True
        elif name in BETWEEN:
            self.between[BETWEEN[name]] += result.numel()
        return result

"""INT8 by calibration: an ONNX graph with pairs of QuantizeLinear and DequantizeLinear.

ONNX Runtime and OpenVINO both read it. Their own quantisers take several times as long, which a
sweep would pay for every trial, and ONNX Runtime's rescales every map that is concatenated.
The decoding of boxes stays in float, as pixels and probabilities share no scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from calfnet.deploy.lean import ROUNDED_IMAGES, keep_only, nodes_behind
from calfnet.deploy.runtimes import default_threads, onnx_session

# Weights have 7 bits. A CPU with AVX2 and no VNNI sums pairs of products in 16 bits, which 8 would
# overflow, so that a model that was checked on one machine would be wrong on another.
LARGEST_WEIGHT = 63
LARGEST_BIAS = 2**30
# Below this a sigmoid, and so SiLU or a class's score, is as good as zero.
LOWEST_LOGIT = -8
# These only move values, so with one scale for their inputs and output they copy bytes.
MOVING = {"Concat", "MaxPool", "Resize"}
ARITHMETIC = {"Add", "Mul", "Sigmoid"}


@dataclass
class Statistics:
    """Of one tensor, over the calibration frames."""

    low: float = 0
    high: float = 1e-6
    means: np.ndarray | float = 0
    """Of each channel."""
    shape: tuple[int, ...] = ()


def quantised(
    model: onnx.ModelProto, frames: Sequence[np.ndarray], runtime: str
) -> onnx.ModelProto:
    """The graph in INT8, with the ranges that letterboxed `frames` give, laid out for `runtime`."""
    tensors = _byte_tensors(model.graph, runtime)
    measured = _measure(model, tensors, frames)
    grids = _grids(model.graph, measured)
    result = onnx.ModelProto()
    result.CopyFrom(model)
    writer = _Writer(result.graph)
    writer.round("images", ROUNDED_IMAGES, *grids["images"])
    for node in list(result.graph.node):
        source, output = node.input[0] if node.input else "", node.output[0]
        node.input[:] = [ROUNDED_IMAGES if name == "images" else name for name in node.input]
        if _is_convolution(node):
            writer.weights_of(node, grids[source][0], np.asarray(measured[source].means))
        if runtime == "onnx" and _is_nearest(node) and {source, output} <= grids.keys():
            writer.upsample(node, measured[source].shape, measured[output].shape, grids[output])
            continue
        writer.nodes.append(node)
        for place, name in enumerate(node.output):
            if name in grids:
                node.output[place] = f"{name}/float"
                writer.round(node.output[place], name, *grids[name])
    result.graph.ClearField("node")
    result.graph.node.extend(writer.nodes)
    keep_only(result.graph, ["output0"])
    return result


def _byte_tensors(graph: onnx.GraphProto, runtime: str) -> list[str]:
    """The tensors to hold in bytes: those around convolutions, and what joins them."""
    convolutions = [node for node in graph.node if _is_convolution(node)]
    network = nodes_behind(graph, (node.output[0] for node in convolutions))
    tensors = dict.fromkeys(node.input[0] for node in convolutions)
    rectified = {node.input[0]: node.output[0] for node in network if node.op_type == "Relu"}
    for node in network:
        if _is_convolution(node):
            # Rounding to a range that starts at zero does ReLU's work.
            tensors[rectified.get(node.output[0], node.output[0])] = None
        elif node.op_type in MOVING | ARITHMETIC and set(_maps_read(node)) <= tensors.keys():
            tensors[node.output[0]] = None
    if runtime == "onnx":
        return list(tensors)
    # OpenVINO's convolutions apply any activation themselves, and can give floats.
    readers = [node for node in network if node.op_type in {"Conv", "Add", *MOVING}]
    read = {name for node in readers for name in node.input}
    return [name for name in tensors if name in read]


def _is_convolution(node: NodeProto) -> bool:
    """Over a map. ECA's, over a row of channels, stays in float."""
    return node.op_type == "Conv" and len(helper.get_node_attr_value(node, "kernel_shape")) == 2


def _is_nearest(node: NodeProto) -> bool:
    return node.op_type == "Resize" and helper.get_node_attr_value(node, "mode") == b"nearest"


def _maps_read(node: NodeProto) -> Sequence[str]:
    return node.input[:1] if node.op_type == "Resize" else node.input


def _measure(
    model: onnx.ModelProto, tensors: list[str], frames: Sequence[np.ndarray]
) -> dict[str, Statistics]:
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    keep_only(probe.graph, tensors)
    session = onnx_session(probe, default_threads())
    measured = {name: Statistics() for name in tensors}
    for frame in frames:
        maps = session.run(tensors, {"images": cv2.dnn.blobFromImage(frame, 1 / 255)})
        for seen, values in zip(measured.values(), maps, strict=True):
            seen.low, seen.high = min(seen.low, values.min()), max(seen.high, values.max())
            seen.means += values.mean((0, *range(2, values.ndim))) / len(frames)
            seen.shape = values.shape
    measured["images"].high = 1  # so that a frame's bytes are its input as they are
    return measured


def _grids(graph: onnx.GraphProto, measured: dict[str, Statistics]) -> dict[str, tuple[float, int]]:
    """Each tensor's scale and zero point."""
    logits: set[str] = set()
    groups = {name: {name} for name in measured}
    for node in reversed(graph.node):
        leads_to_sigmoid = node.op_type in ("Reshape", "Concat") and node.output[0] in logits
        if node.op_type == "Sigmoid" or leads_to_sigmoid:
            logits.update(node.input)
        if node.op_type in MOVING and (names := {*_maps_read(node), *node.output}) <= groups.keys():
            joined = set().union(*(groups[name] for name in names))
            groups |= dict.fromkeys(joined, joined)
    grids = {}
    for name, group in groups.items():
        low = float(min(measured[member].low for member in group))
        low = max(low, LOWEST_LOGIT) if group <= logits else low
        high = float(max(measured[member].high for member in group))
        if group <= logits:
            high = max(high, -LOWEST_LOGIT / 2)  # A class may be rare among the frames.
        grids[name] = (high - low) / 255, round(-low / (high - low) * 255)
    return grids


class _Writer:
    """Collects the new graph's nodes, and adds their constants to it."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self.nodes = graph, list[NodeProto]()
        self.floats = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for node in graph.node:  # PyTorch stores equal weights once.
            if node.op_type == "Identity" and node.input[0] in self.floats:
                self.floats[node.output[0]] = self.floats[node.input[0]]

    def constant(self, values: np.ndarray) -> str:
        name = f"constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def add(self, kind: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [output], output, **attributes))
        return output

    def round(self, source: str, output: str, scale: float, zero: int) -> str:
        grid = self._grid(scale, zero)
        in_bytes = self.add("QuantizeLinear", [source, *grid], f"{output}/bytes")
        return self.add("DequantizeLinear", [in_bytes, *grid], output)

    def weights_of(self, node: NodeProto, input_scale: float, input_means: np.ndarray) -> None:
        """Give a convolution whole numbers for its weights and bias, with a scale a channel."""
        weights = self.floats[node.input[1]]
        bias = self.floats[node.input[2]] if node.input[2:] else np.zeros(len(weights))
        scales = np.maximum(
            np.abs(weights).max((1, 2, 3)) / LARGEST_WEIGHT,
            np.abs(bias) / input_scale / LARGEST_BIAS + 1e-12,
        )
        whole = np.rint(weights / scales[:, None, None, None])
        # The bias takes up the mean error of the rounded weights.
        errors = (weights - whole * scales[:, None, None, None]).sum((2, 3))
        means = input_means.reshape(-1, 1, weights.shape[1])  # by group
        bias = bias + (errors.reshape(len(means), -1, weights.shape[1]) * means).sum(2).ravel()
        whole_bias = np.rint(bias / (scales * input_scale))
        node.input[1:] = [
            self._scaled(whole.astype(np.int8), scales, f"{node.name}/weights"),
            self._scaled(whole_bias.astype(np.int32), scales * input_scale, f"{node.name}/bias"),
        ]

    def _scaled(self, whole: np.ndarray, scales: np.ndarray, name: str) -> str:
        parts = whole, scales.astype(np.float32), np.zeros(len(whole), whole.dtype)
        return self.add("DequantizeLinear", list(map(self.constant, parts)), name, axis=0)

    def upsample(
        self, node: NodeProto, before: Sequence[int], after: Sequence[int], grid: tuple[float, int]
    ) -> None:
        """As Gather, which copies whole pixels where ONNX Runtime's Resize copies single bytes.

        The transposes cancel against those that it puts around its convolutions.
        """
        name = node.output[0]
        pixels = self.add("Transpose", [f"{node.input[0]}/bytes"], f"{name}/0", perm=[0, 2, 3, 1])
        for axis in (3, 2):
            places = self.constant(np.arange(after[axis]) * before[axis] // after[axis])
            pixels = self.add("Gather", [pixels, places], f"{name}/{axis}", axis=axis - 1)
        planes = self.add("Transpose", [pixels], f"{name}/bytes", perm=[0, 3, 1, 2])
        self.add("DequantizeLinear", [planes, *self._grid(*grid)], name)

    def _grid(self, scale: float, zero: int) -> list[str]:
        return [self.constant(np.array(scale, np.float32)), self.constant(np.array(zero, np.uint8))]

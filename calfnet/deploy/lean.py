"""An export without its two ends, which for a small network take a third of the time.

The lean graph takes a frame's bytes as they are, and stops before the boxes are decoded. Only the
few anchors over the threshold are decoded then, in NumPy. The file keeps its usual interface.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from calfnet.data.letterbox import Shape

RAW_OUTPUTS = ("sides", "scores")
"""Tensors in an export's graph: 1 x (4 x bins) x anchors, and 1 x classes x anchors."""
ROUNDED_IMAGES = "images/rounded"
"""What the first layer of an INT8 graph reads."""


def nodes_behind(graph: onnx.GraphProto, tensors: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that `tensors` are computed by, in the graph's order."""
    needed, nodes = set(tensors), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def keep_only(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    """Give the graph these outputs, and remove what they do not need."""
    nodes, known = nodes_behind(graph, outputs), {port.name: port for port in graph.output}
    read = {name for node in nodes for name in node.input}
    kept = {
        "node": nodes,
        "initializer": [tensor for tensor in graph.initializer if tensor.name in read],
        "output": [known.get(name) or onnx.ValueInfoProto(name=name) for name in outputs],
    }
    for field, items in kept.items():
        graph.ClearField(field)
        getattr(graph, field).extend(items)


def lean_onnx(model: onnx.ModelProto, shape: Shape, outputs: Sequence[str]) -> onnx.ModelProto:
    """The graph from `frame`, which is 1 x H x W x 3 bytes, or x 4 in INT8, to `outputs`."""
    lean = onnx.ModelProto()
    lean.CopyFrom(model)
    graph = lean.graph
    channels = _with_fourth_channel(graph)
    graph.ClearField("input")
    graph.ClearField("value_info")
    graph.input.append(
        helper.make_tensor_value_info("frame", TensorProto.UINT8, (1, *shape, channels))
    )
    scale = helper.make_tensor("byte_scale", TensorProto.FLOAT, [], [1 / 255])
    zero = helper.make_tensor("byte_zero", TensorProto.UINT8, [], [0])
    graph.initializer.extend([scale, zero])
    grid = scale.name, zero.name
    graph.node.insert(0, helper.make_node("Transpose", ["frame"], ["planes"], perm=[0, 3, 1, 2]))
    graph.node.insert(1, helper.make_node("DequantizeLinear", ["planes", *grid], ["images"]))
    keep_only(graph, outputs)
    return lean


def _with_fourth_channel(graph: onnx.GraphProto) -> int:
    """Let an INT8 graph ignore one more input channel, and give the number that it now takes.

    ONNX Runtime's fast kernels take channels in fours, and the first layer is the largest.
    """
    readers = [node for node in graph.node if ROUNDED_IMAGES in node.input]
    if {node.op_type for node in readers} != {"Conv"}:
        return 3
    scaled = {node.input[1] for node in readers}
    names = {node.input[0] for node in graph.node if node.output[0] in scaled}
    for tensor in graph.initializer:
        if tensor.name in names:
            weights = np.pad(numpy_helper.to_array(tensor), [(0, 0), (0, 1), (0, 0), (0, 0)])
            tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    return 4


def lean_openvino(openvino: Any, model: Any, outputs: Sequence[str]) -> Any:
    """The same for a model of OpenVINO's."""
    model = model.clone()
    # Ultralytics' own exports give their one output no name.
    results = model.add_outputs(list(outputs)) if outputs == RAW_OUTPUTS else model.outputs[:1]
    ports = [result.get_node().input_value(0) for result in results]
    steps = openvino.preprocess.PrePostProcessor(openvino.Model(ports, model.get_parameters()))
    frame = steps.input()
    frame.tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    frame.model().set_layout(openvino.Layout("NCHW"))
    frame.preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
    return steps.build()


def anchors_of(shape: Shape, strides: Sequence[int]) -> np.ndarray:
    """For each anchor, its centre as a box of no size, then the steps to its four sides."""
    levels = []
    for stride in strides:
        y, x = (np.indices((shape[0] // stride, shape[1] // stride)).reshape(2, -1) + 0.5) * stride
        steps = np.tile([[-stride], [-stride], [stride], [stride]], len(x))
        levels.append(np.vstack([x, y, x, y, steps]))
    return np.hstack(levels).astype(np.float32)


def decode(
    sides: np.ndarray, scores: np.ndarray, anchors: np.ndarray, confidence: float
) -> np.ndarray:
    """One frame's `RAW_OUTPUTS` as `Predictor.candidates` gives them."""
    (chosen,) = (scores.max(0) > confidence).nonzero()
    if not len(chosen):
        return np.empty((0, 4 + len(scores)), np.float32)
    distances, anchors = sides.take(chosen, 1), anchors.take(chosen, 1)
    if (bins := len(sides) // 4) > 1:
        logits = distances.reshape(4, bins, -1)
        odds = np.exp(logits - logits.max(1, keepdims=True))
        distances = np.arange(bins, dtype=np.float32) @ odds / odds.sum(1)
    return np.concatenate([anchors[:4] + distances * anchors[4:], scores.take(chosen, 1)]).T

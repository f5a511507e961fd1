"""Dropping whole layers: detection scales and bottleneck blocks.

Small models spend their time moving maps through memory, which only fewer layers can spare. A
dropped layer leaves an identity in the blueprint, so the others keep their names.
"""

import copy
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from ultralytics.nn.tasks import DetectionModel

from calfnet.errors import CalfnetError
from calfnet.models.architectures import build_network
from calfnet.models.blocks import load_resized
from calfnet.models.detector import Detector
from calfnet.pruning.groups import TRACE_SIZE

Row = list[Any]


def scale_names(network: DetectionModel) -> list[str]:
    """The names of its detection scales: P3 has a stride of 2 to the 3."""
    return [f"P{int(stride).bit_length() - 1}" for stride in network.stride]


def without_scales(detector: Detector, scales: Collection[str]) -> Detector:
    """The same detections from the other scales, without the layers that only these needed."""
    present = scale_names(detector.network)
    kept = [level for level, name in enumerate(present) if name not in scales]
    if not kept or len(kept) + len(scales) > len(present):
        raise CalfnetError(
            f"{'+'.join(sorted(scales))} cannot be dropped: the model's scales are"
            f" {', '.join(present)}, and one must stay."
        )
    rows, head = _rows(detector), len(detector.network.model) - 1
    rows[head][0] = [rows[head][0][level] for level in kept]
    state = {}
    for key, tensor in detector.network.state_dict().items():
        tower = re.fullmatch(rf"(model\.{head}\.cv[23]\.)(\d+)(\..*)", key)
        if not tower:
            state[key] = tensor
        elif int(tower[2]) in kept:
            state[f"{tower[1]}{kept.index(int(tower[2]))}{tower[3]}"] = tensor
    return _rebuilt(detector, rows, state)


def without_detours(detector: Detector) -> Detector:
    """Without the neck's way down to maps finer than the finest scale, and back. Needs a refit."""
    network, rows = detector.network, _rows(detector)
    shapes, state = _output_shapes(network), network.state_dict()
    finest = max(shapes[source][-1] for source in rows[-1][0])
    for index, (sources, _, name, _) in enumerate(rows):
        if name != "Concat" or len(sources) < 2 or shapes[index][-1] != finest:
            continue
        first = sources[0]
        if rows[first][2] == "Conv" and shapes[rows[first][0]][-1] > finest:
            rows[index][0] = sources[1:]
            for key, tensor in state.items():
                is_inside = key.startswith(f"model.{index + 1}.") and tensor.ndim == 4
                if is_inside and re.fullmatch(r"cv[01]\.conv\.weight", key.split(".", 2)[2]):
                    state[key] = tensor[:, shapes[first][1] :]
    return _rebuilt(detector, rows, state)


def droppable_blocks(network: DetectionModel) -> list[int]:
    """The layers that have a bottleneck to lose: C2f and C3k2."""
    rows = network.yaml["backbone"] + network.yaml["head"]
    return [i for i, row in enumerate(rows) if row[2] in ("C2f", "C3k2") and network.model[i].m]


def last_block_width(network: DetectionModel, layer: int) -> int:
    """How many of the inputs of the layer's last convolution come from its last bottleneck."""
    block = network.model[layer]
    features = block.cv1.bn.weight.new_zeros(1, block.cv1.conv.out_channels, 1, 1)
    with torch.no_grad():
        return torch.nn.Sequential(*block.m)(features).shape[1]


def without_blocks(detector: Detector, layers: Collection[int]) -> Detector:
    """Without the last bottleneck of each of `layers`. Needs a refit."""
    network, rows = detector.network, _rows(detector)
    state, blueprint = network.state_dict(), network.yaml
    depth = blueprint.get("depth_multiple", 1)
    if scales := blueprint.get("scales"):
        depth = scales[blueprint.get("scale") or next(iter(scales))][0]
    for layer in layers:
        left = len(network.model[layer].m) - 1
        # Ultralytics' parser multiplies repeats above 1 by the model's depth.
        rows[layer][1] = round(left / depth) if left > 1 else left
        key = f"model.{layer}.cv2.conv.weight"
        state[key] = state[key][:, : -last_block_width(network, layer)]
    return _rebuilt(detector, rows, state)


def _rows(detector: Detector) -> list[Row]:
    """A copy of the blueprint's rows, whose inputs count from the start. The image is -1."""
    blueprint = detector.network.yaml
    rows = copy.deepcopy(blueprint["backbone"] + blueprint["head"])
    for index, row in enumerate(rows):
        sources = [source + index * (source < 0) for source in _sources(row)]
        row[0] = sources if isinstance(row[0], list) else sources[0]
    return rows


def _sources(row: Row) -> list[int]:
    return row[0] if isinstance(row[0], list) else [row[0]]


def _output_shapes(network: DetectionModel) -> list[torch.Size]:
    shapes: list[torch.Size] = []
    hooks = [
        layer.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
        for layer in network.model[:-1]
    ]
    with torch.no_grad():
        network(torch.zeros(1, 3, TRACE_SIZE, TRACE_SIZE))
    for hook in hooks:
        hook.remove()
    return shapes


def _rebuilt(detector: Detector, rows: list[Row], state: dict[str, torch.Tensor]) -> Detector:
    """The network of `rows` with the weights in `state`, less the layers that nothing reads."""
    needed = {len(rows) - 1}
    for index, row in reversed(list(enumerate(rows))):
        if index not in needed:
            rows[index] = [-1, 1, "nn.Identity", []]
            continue
        needed.update(_sources(row))
        if index < len(rows) - 1:
            sources = [-1 if source == index - 1 else source for source in _sources(row)]
            row[0] = sources if isinstance(row[0], list) else sources[0]
    split = len(detector.network.yaml["backbone"])
    blueprint = detector.network.yaml | {"backbone": rows[:split], "head": rows[split:]}
    network = build_network(blueprint, len(detector.classes))
    load_resized(network, state)
    return replace(detector, network=network)

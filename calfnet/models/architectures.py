"""Named architectures, and networks built from their blueprints.

A blueprint is Ultralytics' model YAML as a dictionary: one row of
(inputs, repeats, block, arguments) for each layer.
"""

import copy
import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from ultralytics.nn.modules import C3, Concat, Detect
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils import ROOT, YAML
from ultralytics.utils.torch_utils import initialize_weights

from calfnet.data.letterbox import STRIDE
from calfnet.errors import CalfnetError, nearest
from calfnet.models.blocks import TrimmedConcat, prunable
from calfnet.models.faster_blocks import c2f_faster_ema
from calfnet.models.mounting_blocks import FusedMBConv, MBConv, c3_eca, lighten
from calfnet.models.replacements import KINDS, replace_modules

Blueprint = dict[str, Any]

STOCK = ROOT / "cfg" / "models"
OWN = Path(__file__).with_name("blueprints")
# What Ultralytics gives every BatchNorm.
NORM_EPS = 1e-3


class Design(NamedTuple):
    """A blueprint's file, its scale, and blocks to put in the place of others."""

    path: Path
    scale: str | None = None
    swaps: Mapping[str, str] = {}


DESIGNS = {
    "yolov8n": Design(STOCK / "v8/yolov8.yaml", "n"),
    "yolov8n-p2": Design(STOCK / "v8/yolov8-p2.yaml", "n"),
    "yolov8n-faster-ema": Design(OWN / "yolov8n-faster-ema.yaml"),
    "yolov8s": Design(STOCK / "v8/yolov8.yaml", "s"),
    "yolov3": Design(STOCK / "v3/yolov3.yaml"),
    "yolov5n": Design(STOCK / "v5/yolov5.yaml", "n"),
    "yolov5s": Design(STOCK / "v5/yolov5.yaml", "s"),
    "yolov5m": Design(STOCK / "v5/yolov5.yaml", "m"),
    "yolo11n": Design(STOCK / "11/yolo11.yaml", "n"),
    "yolo12n": Design(STOCK / "12/yolo12.yaml", "n"),
    "yolo26n": Design(STOCK / "26/yolo26.yaml", "n"),
    "mounting-baseline": Design(STOCK / "v5/yolov5.yaml", "s", {"Detect": "LightDetect"}),
    "mounting-backbone": Design(OWN / "mounting.yaml", swaps={"C3ECAGhost": "NeckC3"}),
    "mounting-eca": Design(OWN / "mounting.yaml", swaps={"C3ECAGhost": "C3ECA"}),
    "mounting": Design(OWN / "mounting.yaml"),
}
TORCHVISION = ("ssd", "faster-rcnn")
ARCHITECTURES = (*DESIGNS, *TORCHVISION)

# calfnet's blocks, each made from its input's width and its row's arguments.
OWN_BLOCKS: dict[str, Callable[..., nn.Module]] = {
    "FusedMBConv": FusedMBConv,
    "MBConv": MBConv,
    "NeckC3": partial(C3, shortcut=False),
    "C3ECA": partial(c3_eca, ghost=False),
    "C3ECAGhost": partial(c3_eca, ghost=True),
    "C2fFasterEMA": c2f_faster_ema,
}

# Blueprints also come from users' files, and Ultralytics' parser calls whatever a row names and
# evaluates the "activation" key. Only these blocks and keys reach it.
BLOCKS = {
    *("Conv", "DWConv", "Bottleneck", "C2f", "C3", "C3k2", "A2C2f", "C2PSA", "SPP", "SPPF"),
    *("Concat", "Detect", "nn.Upsample", "LightDetect", *OWN_BLOCKS),
    *(f"nn.{kind}" for kind in KINDS),
    *("C2", "GhostConv", "GhostBottleneck", "C3Ghost"),
    *("nn.MaxPool2d", "nn.ZeroPad2d", "nn.ConvTranspose2d"),  # YOLOv3-tiny and v6
    *("RepNCSPELAN4", "ELAN1", "ADown", "AConv", "SPPELAN", "CBLinear", "CBFuse", "Silence"),  # v9
    *("C2fCIB", "PSA", "SCDown", "v10Detect"),
}
KEYS = {"nc", "backbone", "head", "scale", "scales", "depth_multiple", "width_multiple", "reg_max"}
# Rows that are built as another block.
ALIASES = {"LightDetect": "Detect", "v10Detect": "Detect", "Silence": "nn.Identity"}


def is_architecture(model: str) -> bool:
    """Whether MODEL on a command line is meant as a name, rather than a file or an address."""
    return model in ARCHITECTURES or not (re.search(r"[./:\\]", model) or Path(model).exists())


def blueprint_of(architecture: str) -> Blueprint:
    """The blueprint that an architecture's name stands for."""
    if architecture not in ARCHITECTURES:
        raise CalfnetError(
            f"no architecture is named {architecture!r}{nearest(architecture, ARCHITECTURES)}"
            f" The choices are {', '.join(ARCHITECTURES)}."
        )
    if architecture in TORCHVISION:
        return {"torchvision": architecture}
    path, scale, swaps = DESIGNS[architecture]
    blueprint = {**YAML.load(path), "scale": scale}
    for row in blueprint["head"]:
        row[2] = swaps.get(row[2], row[2])
    return blueprint


def build_network(blueprint: Blueprint, class_count: int) -> DetectionModel:
    """A network with random weights, at full width, whose C2f blocks can be pruned.

    YOLOv10 and 26 get their one-to-many head alone, so every output goes through NMS.
    """
    if "torchvision" in blueprint:
        from calfnet.models.torchvision_models import TorchvisionNetwork

        return TorchvisionNetwork(blueprint["torchvision"], class_count).eval()
    check_blocks(blueprint)
    kept = {key: value for key, value in blueprint.items() if key in KEYS}
    kept["nc"] = class_count
    stand_ins = {part: [_stand_in(row) for row in kept[part]] for part in ("backbone", "head")}
    network = DetectionModel(kept | stand_ins, verbose=False)
    network.yaml = copy.deepcopy(kept)
    for index, (_, _, name, arguments) in enumerate(kept["backbone"] + kept["head"]):
        layer = block = network.model[index]
        if name == "LightDetect":
            lighten(layer)
        elif name in OWN_BLOCKS:
            block = OWN_BLOCKS[name](layer.conv.in_channels, *arguments)
            block.i, block.f = layer.i, layer.f
        network.model[index] = prunable(block)
    if "separable" in blueprint:
        _style_head(network, blueprint["separable"])
    _trim_coarse_joins(network.eval())
    replace_modules(network, blueprint.get("replaced", {}))
    initialize_weights(network)
    return network.eval()


def check_blocks(blueprint: Blueprint) -> None:
    if unknown := {row[2] for row in blueprint["backbone"] + blueprint["head"]} - BLOCKS:
        raise CalfnetError(
            f"the model has blocks that calfnet does not know: {', '.join(sorted(unknown))}."
            " It takes Ultralytics' detectors of boxes, from YOLOv3u to YOLO26."
        )


@torch.no_grad()
def layer_strides(network: DetectionModel) -> list[int]:
    """How many pixels of the input lie between two outputs of each layer before the head."""
    size, strides = 64, []

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        strides.append(size // output[0].shape[-1])

    hooks = [layer.register_forward_hook(note) for layer in network.model[:-1]]
    network(torch.zeros(1, 3, size, size))
    for hook in hooks:
        hook.remove()
    return strides


def _style_head(network: DetectionModel, separable: bool) -> None:
    """Choose the class towers' convolutions, which Ultralytics guesses from the other blocks."""
    head = network.model[-1]
    if separable != isinstance(head.cv3[0][0], nn.Sequential):
        styled = type("Detect", (Detect,), {"legacy": not separable})
        widths = [tower[0].conv.in_channels for tower in head.cv2]
        head.cv3 = styled(head.nc, head.reg_max, ch=widths).cv3
        network.yaml["separable"] = separable


def _trim_coarse_joins(network: DetectionModel) -> None:
    joins = [
        join
        for grow, join in pairwise(network.model)
        if isinstance(grow, nn.Upsample) and isinstance(join, Concat) and join.f[0] == -1
    ]
    strides = layer_strides(network)
    for join in joins:
        if strides[join.i] >= STRIDE:
            network.model[join.i] = TrimmedConcat(join)


def _stand_in(row: list[Any]) -> list[Any]:
    """A row that Ultralytics' parser knows, with the same width and stride as calfnet's."""
    inputs, _, name, arguments = row
    if name in OWN_BLOCKS:
        return [inputs, 1, "Conv", [arguments[0], 1, arguments[1] if "MBConv" in name else 1]]
    return [inputs, 1, ALIASES[name], arguments] if name in ALIASES else row

"""Named architectures, and networks built from their blueprints.

A blueprint is Ultralytics' model YAML as a dictionary: one row of
(inputs, repeats, block, arguments) for each layer.
"""

import copy
import re
from pathlib import Path
from typing import Any

from ultralytics.nn.modules import C2f
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils import ROOT, YAML

from calfnet.errors import CalfnetError, nearest
from calfnet.models.blocks import SplitC2f

Blueprint = dict[str, Any]

# Name: the blueprint's file and its scale.
STOCK = ROOT / "cfg" / "models"
ARCHITECTURES = {
    "yolov8n": (STOCK / "v8/yolov8.yaml", "n"),
    "yolov8n-p2": (STOCK / "v8/yolov8-p2.yaml", "n"),
    "yolov8s": (STOCK / "v8/yolov8.yaml", "s"),
    "yolov3": (STOCK / "v3/yolov3.yaml", None),
    "yolov5n": (STOCK / "v5/yolov5.yaml", "n"),
    "yolov5s": (STOCK / "v5/yolov5.yaml", "s"),
    "yolov5m": (STOCK / "v5/yolov5.yaml", "m"),
    "yolo11n": (STOCK / "11/yolo11.yaml", "n"),
    "yolo12n": (STOCK / "12/yolo12.yaml", "n"),
    "yolo26n": (STOCK / "26/yolo26.yaml", "n"),
}

# Blueprints also come from users' files, and Ultralytics' parser calls whatever a row names and
# evaluates the "activation" key. Only these blocks and keys reach it.
BLOCKS = {
    *("Conv", "DWConv", "Bottleneck", "C2f", "C3", "C3k2", "A2C2f", "C2PSA", "SPP", "SPPF"),
    *("Concat", "Detect", "nn.Upsample"),
}
KEYS = {"nc", "backbone", "head", "scale", "scales", "depth_multiple", "width_multiple", "reg_max"}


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
    path, scale = ARCHITECTURES[architecture]
    return {**YAML.load(path), "scale": scale}


def build_network(blueprint: Blueprint, class_count: int) -> DetectionModel:
    """A network with random weights, at full width, whose C2f blocks can be pruned.

    YOLO26 gets its one-to-many head alone, so every network's output goes through NMS.
    """
    unknown = {row[2] for row in blueprint["backbone"] + blueprint["head"]} - BLOCKS
    if unknown:
        raise CalfnetError(
            f"the model has blocks that calfnet does not know: {', '.join(sorted(unknown))}."
            " It takes detectors of the YOLOv3u, v5u, v8, 11, 12 and 26 families."
        )
    kept = {key: copy.deepcopy(value) for key, value in blueprint.items() if key in KEYS}
    network = DetectionModel({**kept, "nc": class_count}, verbose=False)
    for index, layer in enumerate(network.model):
        if isinstance(layer, C2f):
            network.model[index] = SplitC2f(layer)
    return network.eval()

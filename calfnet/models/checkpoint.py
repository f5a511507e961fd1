"""An Ultralytics checkpoint as a detector that computes the same.

One YAML has built different networks in different releases. So it gives only the outline, and the
activations, kernels, widths and the style of the head are those that the file holds.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn
from ultralytics.nn.modules import Conv
from ultralytics.nn.tasks import DetectionModel

from calfnet.errors import CalfnetError
from calfnet.models.architectures import NORM_EPS, build_network, check_blocks
from calfnet.models.blocks import load_resized, prunable
from calfnet.models.detector import REFERENCE_SIZE, Detector
from calfnet.models.pickles import Pickled, read_pickle, revived
from calfnet.models.record import TrainingRecord
from calfnet.models.replacements import kind_of, replace_modules

# Of red, green and blue in OpenCV's grey, which is what Ultralytics gives a model of one channel.
LUMA = torch.tensor([0.299, 0.587, 0.114]).view(1, 3, 1, 1)


def read_ultralytics(path: Path) -> Detector:
    """Convert the checkpoint in exactly this file, running none of its code."""
    checkpoint = read_pickle(path)
    try:
        saved = _model_in(checkpoint)
        names = saved.state["names"]
        classes = tuple(map(str, names.values() if isinstance(names, dict) else names))
        network = _rebuilt(saved, len(classes))
    except CalfnetError as error:
        raise CalfnetError(f"{path}: {error}") from error
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CalfnetError(
            f"{path}: its layers were edited and no longer fit its YAML, so calfnet cannot rebuild"
            f" it ({error!r})."
        ) from error
    fields = checkpoint if isinstance(checkpoint, dict) else {}
    facts = json.loads(fields.get("calfnet_source", "{}"))  # calfnet's own exports state them.
    return Detector(
        network=network,
        architecture=Path(str(saved.state["yaml"].get("yaml_file") or path)).stem,
        classes=classes,
        imgsz=_imgsz(fields.get("train_args") or saved.state.get("args") or {}),
        synthetic=facts.get("synthetic", False),
        record=TrainingRecord.from_json(facts.get("trained_on")),
    )


def _model_in(checkpoint: Any) -> Pickled:
    """The network, from within a trainer's dictionary, a `YOLO` object or a distillation pair."""
    saved = checkpoint
    if isinstance(checkpoint, dict):
        saved = checkpoint.get("ema") or checkpoint.get("model")
    while isinstance(saved, Pickled) and "yaml" not in saved.state:
        saved = saved.children.get("student_model") or saved.children.get("model")
    if not isinstance(saved, Pickled):
        raise CalfnetError("it holds no Ultralytics model. Use the trainer's best.pt.")
    if saved.path.startswith("models."):
        raise CalfnetError(
            "it has the anchors of the original YOLOv5 or v7 repository. calfnet takes models that"
            " the ultralytics package trained, such as YOLOv5u."
        )
    check_blocks(saved.state["yaml"])
    return saved


@torch.no_grad()
def _rebuilt(saved: Pickled, class_count: int) -> DetectionModel:
    source = DetectionModel.__new__(DetectionModel)
    nn.Module.__init__(source)
    source.model, source.save = revived(saved.children["model"]), saved.state["save"]
    source.float().eval()
    if any(isinstance(unit, Conv) and not hasattr(unit, "bn") for unit in source.modules()):
        raise CalfnetError(
            "it is fused, so it cannot be trained or pruned. Use the trainer's best.pt."
        )
    _take_colour(source)
    head = source.model[-1]
    head.end2end, head.export, head.shape = False, False, None
    probe = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    expected = source(probe)[0]

    for index, layer in enumerate(source.model):
        source.model[index] = prunable(layer)
    _standardise_norms(source)
    separable = isinstance(head.cv3[0][0], nn.Sequential)
    network = build_network(saved.state["yaml"] | {"separable": separable}, class_count)
    built = dict(network.named_modules(remove_duplicate=False))
    kinds = {
        name: kind_of(layer)
        for name, layer in source.named_modules(remove_duplicate=False)
        if name.endswith(".act") or isinstance(layer, nn.Identity)
    }
    changed = {
        name: kinds[name] for name in built.keys() & kinds if kinds[name] != kind_of(built[name])
    }
    replace_modules(network, changed)
    load_resized(network, source.state_dict())
    if not torch.allclose(network(probe)[0], expected, atol=1e-2):
        raise ValueError("the outputs differ")
    return network


def _take_colour(network: DetectionModel) -> None:
    """Have a network of one input channel make its own grey from RGB."""
    first = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    if first.in_channels == 1:
        first.weight.data, first.in_channels = first.weight.data * LUMA, 3
    elif first.in_channels != 3:
        raise CalfnetError(
            f"it takes images of {first.in_channels} channels. calfnet reads grey or RGB ones."
        )


def _standardise_norms(network: DetectionModel) -> None:
    """Move into each BatchNorm's statistics another eps, or a bias before it as YOLO12's have."""
    for unit in (unit for unit in network.modules() if isinstance(unit, Conv)):
        unit.bn.running_var += unit.bn.eps - NORM_EPS
        unit.bn.eps = NORM_EPS
        if unit.conv.bias is not None:
            unit.bn.running_mean -= unit.conv.bias
            unit.conv.bias = None


def _imgsz(settings: Any) -> int:
    """The size that it was trained at."""
    if isinstance(settings, Pickled):  # A namespace, or in the first releases Hydra's DictConfig.
        settings = settings.state.get("_content", settings.state)
    size = settings.get("imgsz") or REFERENCE_SIZE
    size = size.state["_val"] if isinstance(size, Pickled) else size
    return int(max(size) if isinstance(size, list | tuple) else size)

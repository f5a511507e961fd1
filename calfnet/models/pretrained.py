"""Starting from weights that were trained elsewhere."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import C2f
from ultralytics.nn.tasks import DetectionModel, torch_safe_load

from calfnet.errors import CalfnetError
from calfnet.models.architectures import build_network
from calfnet.models.blocks import SplitC2f, load_resized
from calfnet.models.detector import REFERENCE_SIZE, Detector
from calfnet.models.provenance import record_for
from calfnet.models.record import TrainingRecord


def read_ultralytics(path: Path) -> Detector:
    """Convert an Ultralytics checkpoint, read with the loader that runs none of its code."""
    if path.suffix != ".pt":
        raise CalfnetError(
            f"{path} is an archive. If it is an Ultralytics checkpoint, end its name in .pt."
        )
    try:
        checkpoint, _ = torch_safe_load(str(path.resolve()), safe_only=True)
    except (TypeError, RuntimeError, ModuleNotFoundError) as error:
        raise CalfnetError(
            f"{path} cannot be read as an Ultralytics checkpoint: {error}"
        ) from error
    source = checkpoint.get("ema") or checkpoint.get("model")
    if not isinstance(source, DetectionModel):
        raise CalfnetError(f"{path} holds no Ultralytics detection model.")
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in source.modules()):
        raise CalfnetError(
            f"{path} is fused, so it cannot be trained or pruned. Use the trainer's best.pt."
        )
    source = source.float().eval()
    names = source.names
    classes = tuple(map(str, names.values() if isinstance(names, dict) else names))
    network = build_network(source.yaml, len(classes))

    probe = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    source.end2end = False
    with torch.no_grad():
        expected = source(probe)[0]
        for index, layer in enumerate(source.model):
            if isinstance(layer, C2f):
                source.model[index] = SplitC2f(layer)
        same = network.state_dict().keys() <= source.state_dict().keys()
        if same:
            load_resized(network, source.state_dict())
        if not (same and torch.allclose(network(probe)[0], expected, atol=1e-2)):
            raise CalfnetError(
                f"{path} computes something else than its YAML describes, with another activation"
                " or edited blocks, so calfnet cannot rebuild it."
            )
    imgsz = (checkpoint.get("train_args") or {}).get("imgsz", REFERENCE_SIZE)
    return Detector(
        network=network,
        architecture=Path(source.yaml.get("yaml_file") or path).stem,
        classes=classes,
        imgsz=imgsz if isinstance(imgsz, int) else max(imgsz),
        record=TrainingRecord(complete=False),
    )


def in_class_order(detector: Detector, classes: Sequence[str]) -> Detector:
    """The same model with its outputs in the order of `classes`, which must be its own."""
    if sorted(detector.classes) != sorted(classes):
        raise CalfnetError(
            f"the model's classes are {', '.join(detector.classes)}, but the data's are"
            f" {', '.join(classes)}. To learn these, start dense training from it with --weights."
        )
    if detector.classes == tuple(classes):
        return detector
    detector.require_yolo("given another order of classes")
    order = [detector.classes.index(name) for name in classes]
    detector = replace(detector.copy(), classes=tuple(classes))
    for tower in detector.network.model[-1].cv3:
        for parameter in tower[-1].parameters():
            parameter.data = parameter.data[order]
    return detector


def transfer(source: Detector, target: Detector) -> tuple[Detector, float]:
    """Copy into `target` what fits of `source`, and give the share of parameters copied.

    Layers pair up by what they do rather than by position, so YOLOv8n's neck and head reach
    their counterparts in YOLOv8n-P2. The outputs of classes are paired by name.
    """
    for detector in (source, target):
        detector.require_yolo("used with --weights")
    target = replace(target.copy(), record=target.record | record_for(source, target.classes))
    offered = _by_role(source.network)
    copied = 0
    shared = [name for name in target.classes if name in source.classes]
    rows = [target.classes.index(name) for name in shared]
    source_rows = [source.classes.index(name) for name in shared]
    for role, tensors in _by_role(target.network).items():
        given = offered.get(role, {})
        if given.keys() != tensors.keys():
            continue
        scores_classes = role[0] == "cv3" and role[-1] == "2"
        if scores_classes and given["weight"].shape[1:] == tensors["weight"].shape[1:]:
            for key, tensor in tensors.items():
                tensor.data[rows] = given[key].data[source_rows]
                copied += tensor[rows].numel()
        elif all(given[key].shape == tensor.shape for key, tensor in tensors.items()):
            for key, tensor in tensors.items():
                tensor.data.copy_(given[key])
                copied += tensor.numel() * isinstance(tensor, nn.Parameter)
    return target, copied / sum(parameter.numel() for parameter in target.network.parameters())


@torch.no_grad()
def _by_role(network: DetectionModel) -> dict[tuple, dict[str, Tensor]]:
    """The tensors of each convolution and its BatchNorm, keyed by where they work.

    A layer's role is its block, its stride, and the pass it is on: down the backbone, up the
    neck, or down again.
    """
    size = 64
    strides: list[int] = []
    hooks = [
        layer.register_forward_hook(lambda _, __, output: strides.append(size // output.shape[-1]))
        for layer in network.model[:-1]
    ]
    network(torch.zeros(1, 3, size, size))
    for hook in hooks:
        hook.remove()

    parts: dict[tuple, nn.Module] = {}
    turns, previous = 0, 1
    for layer, stride in zip(network.model, strides, strict=False):
        turns += stride < previous if turns % 2 == 0 else stride > previous
        previous = stride
        role = (type(layer).__name__, turns, stride)
        parts[*role, sum(key[:3] == role for key in parts)] = layer
    head = network.model[-1]
    for level, stride in enumerate(head.stride.tolist()):
        parts["cv2", stride], parts["cv3", stride] = head.cv2[level], head.cv3[level]

    roles: dict[tuple, dict[str, Tensor]] = {}
    for role, part in parts.items():
        for key, tensor in part.state_dict(keep_vars=True).items():
            path = key.split(".")
            own = 2 if path[-2:-1] in (["conv"], ["bn"]) else 1
            roles.setdefault((*role, *path[:-own]), {})[".".join(path[-own:])] = tensor
    return roles

"""Starting from weights that were trained elsewhere."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from ultralytics.nn.tasks import DetectionModel

from calfnet.errors import CalfnetError
from calfnet.models.architectures import layer_strides
from calfnet.models.detector import Detector
from calfnet.models.provenance import record_for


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
    parts: dict[tuple, nn.Module] = {}
    turns, previous = 0, 1
    for layer, stride in zip(network.model, layer_strides(network), strict=False):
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

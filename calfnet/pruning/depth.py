"""The shallower forms that a network's blocks and head towers can take.

Each of these units ends in a 1 x 1 convolution. In a shallower form, that convolution reads
earlier maps and the layers between are gone, so the refit can repair it like any other cut.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from ultralytics.nn.tasks import DetectionModel

from calfnet.pruning.calibration import Calibration
from calfnet.pruning.layers import Row, repeats_for, scale_names
from calfnet.pruning.regression import centred

DAMPING = 1e-3


@dataclass(frozen=True, kw_only=True, eq=False)
class Form:
    """One way for a unit to do with fewer layers. Modules go by their names in the network."""

    reads: tuple[str, ...]
    """The modules whose outputs its last convolution reads."""
    gone: tuple[str, ...]
    row: Row | None = None
    """The repeats, block and arguments that the blueprint then gives it."""
    skipped: tuple[str, ...] = ()
    """The modules that the blueprint then replaces with an identity."""
    moved: dict[str, str] = field(default_factory=dict)
    """The modules that then have another name."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Unit:
    name: str
    source: str
    """The module whose output it takes."""
    last: str
    """Its last convolution."""
    forms: tuple[Form, ...]
    """Each is shallower than the one before."""

    @property
    def reads(self) -> tuple[str, ...]:
        """All that any of its forms reads."""
        return tuple(dict.fromkeys(name for form in self.forms for name in form.reads))


def units_of(network: DetectionModel) -> list[Unit]:
    """Its C2f, C3, C3k2 and SPPF blocks and its head's towers."""
    units = []
    *rows, _ = network.yaml["backbone"] + network.yaml["head"]
    for index, (_, _, kind, arguments) in enumerate(rows):
        block, name = network.model[index], f"model.{index}"
        if kind in ("C2f", "C3", "C3k2", "SPPF") and block.f == -1:
            end = f"{name}.cv3" if kind == "C3" else f"{name}.cv2"
            source = f"model.{index - 1}"
            forms = list(_fewer_bottlenecks(network, index, kind, arguments))
            # Ultralytics builds another head for a model with no C3k2, and YOLO26's SPPF adds its
            # input to its output.
            if kind != "C3k2" and not getattr(block, "add", False):
                inner = (f"{name}.{child}" for child, _ in block.named_children())
                gone = tuple(child for child in inner if child != end)
                row = [1, "Conv", [arguments[0], 1, 1]]
                forms.append(Form(reads=(source,), gone=gone, row=row, moved={end: name}))
            units.append(Unit(name=name, source=source, last=f"{end}.conv", forms=tuple(forms)))
    head = network.model[-1]
    for side in ("cv2", "cv3"):
        for level, tower in enumerate(getattr(head, side)):
            name, source = f"model.{len(rows)}.{side}.{level}", f"model.{head.f[level]}"
            *hidden, last = (f"{name}.{place}" for place in range(len(tower)))
            forms = [
                Form(reads=([source, *hidden][kept],), gone=gone, skipped=gone)
                for kept in reversed(range(len(hidden)))
                if not isinstance(tower[kept], nn.Identity)
                for gone in [tuple(hidden[kept:])]
            ]
            units.append(Unit(name=name, source=source, last=last, forms=tuple(forms)))
    return units


def _fewer_bottlenecks(
    network: DetectionModel, index: int, kind: str, arguments: list[Any]
) -> Iterator[Form]:
    if kind == "SPPF":
        return
    block, name = network.model[index], f"model.{index}"
    bottlenecks = tuple(f"{name}.m.{place}" for place in range(len(block.m)))
    for kept in reversed(range(len(bottlenecks))):
        chain = (f"{name}.cv1", *bottlenecks[:kept])
        reads = (chain[-1], f"{name}.cv2") if kind == "C3" else (f"{name}.cv0", *chain)
        if not kept and kind == "C2f" and not isinstance(block.m[0].cv2, nn.Identity):
            # Half a bottleneck: its first convolution, with no shortcut around it.
            first, second = (f"{bottlenecks[0]}.{part}" for part in ("cv1", "cv2"))
            yield Form(
                reads=(*reads, first),
                gone=(second, *bottlenecks[1:]),
                row=[1, kind, [arguments[0], False]],
                skipped=(second,),
            )
        row = [repeats_for(network.yaml, kept), kind, arguments]
        yield Form(reads=reads, gone=bottlenecks[kept:], row=row)


def form_errors(units: Sequence[Unit], calibration: Calibration) -> dict[Form, float]:
    """What each form costs the detections, once its last convolution has been refitted."""
    errors = {}
    for unit in (unit for unit in units if unit.forms):
        widths, joint = calibration.beside[unit.last]
        *spans, outputs = torch.arange(len(joint)).split(widths)
        columns = dict(zip(unit.reads, spans, strict=True))
        sensitivity = calibration.layers[unit.last].sensitivity.cpu().double()
        for form in unit.forms:
            read = torch.cat([columns[name] for name in form.reads])
            gram, cross = (joint[read][:, each].double() for each in (read, outputs))
            gram.diagonal().add_(DAMPING * gram.diagonal().mean() + 1e-8)
            left = joint[outputs][:, outputs] - cross.T @ torch.linalg.solve(gram, cross)
            errors[form] = max(0, float((left * sensitivity).sum()))
    return errors


def scale_errors(network: DetectionModel, calibration: Calibration) -> dict[str, float]:
    """What each scale's loss costs the detections: the error of towers that read nothing."""
    names = {layer: name for name, layer in network.named_modules()}
    head = network.model[-1]

    def error(tower: nn.Sequential) -> float:
        sampled = calibration.layers[names[tower[-1]]]
        spread, _ = centred(sampled.outputs, sampled.weights)
        return float((spread.T @ spread * sampled.sensitivity).sum())

    scales = zip(scale_names(network), head.cv2, head.cv3, strict=True)
    return {scale: error(boxes) + error(classes) for scale, boxes, classes in scales}

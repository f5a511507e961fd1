"""A detector as a YAML of Ultralytics' stock layers, so that its trainer keeps the pruned widths.

That trainer builds a network anew from the checkpoint's YAML. So each block is unrolled into rows
of single convolutions, and what the parser fixes is met by padding with zeros: widths in eights,
and the towers of Detect.
"""

import copy
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from ultralytics.nn.modules import C2PSA, A2C2f, Bottleneck, Concat, Conv, Detect
from ultralytics.nn.modules.block import ABlock, PSABlock
from ultralytics.nn.tasks import DetectionModel

from calfnet.deploy.stock_weights import (
    Map,
    fill,
    fill_tower,
    normalise_nothing,
    tower_width,
    units_in,
)
from calfnet.errors import CalfnetError
from calfnet.models.blocks import SplitC2f, TrimmedConcat, load_resized
from calfnet.models.detector import Detector
from calfnet.models.replacements import kind_of


@torch.no_grad()
def stock_network(detector: Detector, images: Tensor) -> DetectionModel:
    """The same function in stock layers. `images` set the BatchNorm of layers that are added."""
    detector.require_yolo("exported")
    head = detector.network.model[-1]
    builder = _Builder((units_in(head) or units_in(detector.network))[0].act)
    levels = builder.head(head, builder.body(detector.network))
    blueprint = {
        "nc": head.nc,
        "reg_max": head.reg_max,
        "activation": _spelt(builder.activation),
        "backbone": builder.rows[:-1],
        "head": builder.rows[-1:],
    }
    with torch.random.fork_rng(devices=[]):
        network = DetectionModel(blueprint, verbose=False).eval()
    network.names = dict(enumerate(detector.classes))
    for row, name, source, reads, gives in builder.fillings:
        fill(network.model[row].get_submodule(name), source, reads, gives)
    carriers = [
        carrier
        for towers in ("cv2", "cv3")
        for level, source, tower in zip(
            levels, getattr(head, towers), getattr(network.model[-1], towers), strict=True
        )
        for carrier in fill_tower(tower, source, level)
    ]
    hooks = [carrier.bn.register_forward_pre_hook(normalise_nothing) for carrier in carriers]
    network(images)
    for hook in hooks:
        hook.remove()
    return network


class _Body(nn.Module):
    """A network up to the maps that its head reads."""

    def __init__(self, network: DetectionModel) -> None:
        super().__init__()
        self.model = network.model

    def forward(self, images: Tensor) -> list[Tensor]:
        maps: dict[int, Any] = {-1: images}
        for layer in list(self.model)[:-1]:
            sources = layer.f if isinstance(layer.f, list) else [layer.f]
            read = [maps[source + layer.i * (source < 0)] for source in sources]
            maps[layer.i] = layer(read if isinstance(layer.f, list) else read[0])
        return [maps[source % (layer.i + 1)] for source in self.model[-1].f]


class _Builder(fx.Tracer):
    """Follows the source's forward pass, and writes a row for each step."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        # The YAML has one activation, and Detect takes no other.
        self.activation = activation
        self.rows: list[list[Any]] = []
        self.fillings: list[tuple[int, str, nn.Module, Tensor, Tensor]] = []
        """What `fill` is to do once the rows are built: a row, a name in it, and its arguments."""

    def is_leaf_module(self, module: Any, name: str) -> bool:
        if type(module) is Bottleneck and module.add:
            return self._is_plain(module.cv1) and self._is_plain(module.cv2)
        if _has_attention(module) and isinstance(module, (C2PSA, A2C2f, SplitC2f)):
            return True
        if not type(module).__module__.startswith(("torch.", "ultralytics.", SplitC2f.__module__)):
            raise _unwritable(name, type(module).__name__)
        whole = isinstance(module, (Conv, Concat, TrimmedConcat))
        return whole or super().is_leaf_module(module, name)

    def _is_plain(self, unit: Any) -> bool:
        is_dense = isinstance(unit, Conv) and unit.conv.groups == 1
        return is_dense and kind_of(unit.act) == kind_of(self.activation)

    def body(self, network: DetectionModel) -> list[Map]:
        try:
            nodes = self.trace(_Body(network)).nodes
        except (fx.proxy.TraceError, TypeError) as error:
            raise _unwritable("a block", "what depends on its input's shape") from error
        maps: dict[fx.Node, Any] = {}
        for node in nodes:
            inputs = fx.node.map_arg(node.args, maps.__getitem__)
            if node.op == "placeholder":
                maps[node] = Map(-1, torch.eye(3))
            elif node.op == "call_module":
                maps[node] = self._module(node.target, network.get_submodule(node.target), *inputs)
            elif node.target is torch.cat:
                maps[node] = self._joined(inputs[0])
            elif node.target is operator.add and inputs[0].channels.equal(inputs[1].channels):
                # CBFuse sums its inputs, of which it indexes the first. [()] is the whole tensor.
                row = self._row(inputs, "CBFuse", ["[()]"])
                maps[node] = Map(row, inputs[0].channels, all(m.rectified for m in inputs))
            elif node.op != "output":
                place = [*node.meta.get("nn_module_stack", {"a block": None})][-1]
                raise _unwritable(place, getattr(node.target, "__name__", node.target))
        return list(inputs[0])

    def head(self, head: Detect, levels: list[Map]) -> list[Map]:
        """Add Detect, whose towers' widths follow from its first input's, and give its inputs."""
        boxes, classes = (
            max(tower_width(*pair, self.activation) for pair in zip(towers, levels, strict=True))
            for towers in (head.cv2, head.cv3)
        )
        least = max(classes, 4 * boxes if boxes > max(16, 4 * head.reg_max) else 0)
        levels = [self._widened(levels[0], least), *levels[1:]]
        separable = any(len(units_in(tower)) > 2 for tower in head.cv3)
        if separable and not {"C3k2", "A2C2f"} & {row[2] for row in self.rows}:
            self._row(levels[-1], "C3k2", [8])  # Nothing reads it, but it sets the towers' style.
        self._row(levels, "Detect", ["nc"])
        return levels

    def _module(self, name: str, module: nn.Module, source: Any) -> Map:
        if isinstance(module, nn.Identity):
            return source
        if isinstance(module, Conv):
            return self._convolution(module, source)
        if isinstance(module, (Concat, TrimmedConcat)):
            return self._joined(source)
        if isinstance(module, Bottleneck):
            return self._bottleneck(module, source)
        if _has_attention(module):
            return self._attention(module, source)
        if isinstance(module, nn.MaxPool2d):
            arguments: list[Any] = [module.kernel_size, module.stride, module.padding]
        elif isinstance(module, nn.Upsample):
            arguments = [None, module.scale_factor, module.mode]
        elif isinstance(module, nn.ZeroPad2d):
            arguments = [list(module.padding)]
        else:
            raise _unwritable(name, type(module).__name__)
        return source._replace(row=self._row(source, f"nn.{type(module).__name__}", arguments))

    def _convolution(self, unit: Conv, source: Map) -> Map:
        conv, own = unit.conv, kind_of(unit.act) == kind_of(self.activation)
        depthwise = 1 < conv.groups == conv.in_channels == conv.out_channels
        gives = source.channels if depthwise else _padded(conv.out_channels)
        shape = [conv.kernel_size[0], conv.stride[0], conv.padding[0]]
        groups = source.width if depthwise else 1
        row = self._row(source, "Conv", [gives.shape[1], *shape, groups, conv.dilation[0], own])
        self.fillings.append((row, "", unit, source.channels, gives))
        result = Map(row, gives, isinstance(unit.act, nn.ReLU))
        if own or isinstance(unit.act, nn.Identity):
            return result
        slope = [unit.act.negative_slope] if isinstance(unit.act, nn.LeakyReLU) else []
        return result._replace(row=self._row(result, f"nn.{type(unit.act).__name__}", slope))

    def _bottleneck(self, block: Bottleneck, source: Map) -> Map:
        hidden = torch.eye(block.cv1.conv.out_channels)
        kernels = [unit.conv.kernel_size[0] for unit in (block.cv1, block.cv2)]
        share = _share(len(hidden), source.width)
        row = self._row(source, "Bottleneck", [source.width, True, 1, kernels, share])
        self.fillings.append((row, "cv1", block.cv1, source.channels, hidden))
        self.fillings.append((row, "cv2", block.cv2, hidden, source.channels))
        return Map(row, source.channels, source.rectified and isinstance(block.cv2.act, nn.ReLU))

    def _attention(self, block: Any, source: Map) -> Map:
        """As one row of its own kind. Pruning leaves the attention's width alone."""
        inner = block.cv1.conv.out_channels // (2 if isinstance(block, C2PSA) else 1)
        outputs = block.cv2.conv.out_channels
        width, reads = _padded(outputs).shape[1], torch.eye(block.cv2.conv.in_channels)
        if isinstance(block, C2PSA):  # It has as many outputs as inputs.
            source = self._widened(source, width)
            width = source.width
            kind, arguments = "C2PSA", [_share(inner, width)]
        elif isinstance(block, A2C2f):
            kind, arguments = "A2C2f", [True, block.m[0][0].attn.area, False, 2.0]
            arguments.append(_share(inner, width))
        else:
            kind, arguments = "C3k2", [True, _share(inner, width), True]
        row = self._row(source, kind, [width, *arguments], len(block.m))
        if hasattr(block, "cv0"):
            # Its halves are one convolution again, with the one that was cut padded in front.
            halves = torch.eye(2 * inner)[inner - block.cv0.conv.out_channels :]
            reads = torch.eye((2 + len(block.m)) * inner)[-len(reads) :]
            self.fillings.append(
                (row, "cv1", _stacked(block.cv0, block.cv1), source.channels, halves)
            )
        else:
            first = torch.eye(block.cv1.conv.out_channels)
            self.fillings.append((row, "cv1", block.cv1, source.channels, first))
        for name, unit in block.m.named_modules(prefix="m"):
            if isinstance(unit, Conv):
                inside = torch.eye(unit.conv.in_channels), torch.eye(unit.conv.out_channels)
                self.fillings.append((row, name, unit, *inside))
        self.fillings.append((row, "cv2", block.cv2, reads, torch.eye(outputs, width)))
        return Map(row, torch.eye(outputs, width), isinstance(block.cv2.act, nn.ReLU))

    def _joined(self, parts: Sequence[Map]) -> Map:
        if len(parts) == 1:
            return parts[0]
        channels = torch.block_diag(*(part.channels for part in parts))
        return Map(self._row(parts, "Concat", [1]), channels, all(p.rectified for p in parts))

    def _widened(self, source: Map, width: int) -> Map:
        """With further channels, which nothing reads, until it has at least `width`."""
        if source.width >= width:
            return source
        extra = _padded(width - source.width)[:0]
        filler = Map(self._row(source, "Conv", [extra.shape[1], 1]), extra, rectified=True)
        return self._joined([source, filler])

    def _row(self, reads: Map | Sequence[Map], kind: str, arguments: list, repeats: int = 1) -> int:
        if isinstance(reads, Map):
            sources: Any = -1 if reads.row == len(self.rows) - 1 else reads.row
        else:
            sources = [each.row for each in reads]
        self.rows.append([sources, repeats, kind, arguments])
        return len(self.rows) - 1


def _padded(width: int) -> Tensor:
    return torch.eye(width, -(-width // 8) * 8)


def _share(inner: int, width: int) -> float:
    """The expansion that Ultralytics rounds down to `inner` channels."""
    return (inner + 0.5) / width


def _stacked(first: Conv, second: Conv) -> Conv:
    """One unit with the outputs of both."""
    unit, others = copy.deepcopy(first), second.state_dict()
    state = first.state_dict()
    load_resized(unit, {k: torch.cat([v, others[k]]) if v.ndim else v for k, v in state.items()})
    return unit


def _has_attention(module: nn.Module) -> bool:
    return any(isinstance(inner, (PSABlock, ABlock)) for inner in module.modules())


def _spelt(activation: nn.Module) -> str:
    return f"nn.{kind_of(activation)}{'' if isinstance(activation, nn.LeakyReLU) else '()'}"


def _unwritable(place: str, what: str) -> CalfnetError:
    return CalfnetError(
        f"{place} has {what}, for which Ultralytics has no stock layer of free width, so there"
        " can be no .pt of this model. Ultralytics opens its ONNX export."
    )

"""Score channels, choose widths, cut and refit."""

import functools
from collections.abc import Sequence

import torch
import torch_pruning
from torch import Tensor

from calfnet.data.dataset import Sample
from calfnet.data.decoded import Frames
from calfnet.errors import CalfnetError
from calfnet.hardware import best_device
from calfnet.models.blocks import load_resized
from calfnet.models.detector import Detector, size_of
from calfnet.progress import say
from calfnet.pruning.budget import choose_widths, narrowest
from calfnet.pruning.calibration import Calibration, calibrate
from calfnet.pruning.costs import Costs
from calfnet.pruning.elimination import elimination_order, weakest_blocks
from calfnet.pruning.groups import ChannelGroup, channel_groups
from calfnet.pruning.layers import without_blocks, without_detours, without_scales
from calfnet.pruning.refit import refit
from calfnet.pruning.settings import Cut, Method, parts_of

TOLERANCE = 1.03
IMPORTANCE = {
    "lamp": torch_pruning.importance.LAMPImportance,
    # Slim has one threshold for all layers. Scaling by each layer's mean would lift the empty ones.
    "slim": functools.partial(torch_pruning.importance.BNScaleImportance, normalizer=None),
    "depgraph": torch_pruning.importance.GroupMagnitudeImportance,
    "random": torch_pruning.importance.RandomImportance,
}


def _importance(method: Method, group: ChannelGroup) -> Tensor:
    score = IMPORTANCE[method]()(group.coupled)
    # Slim has no BatchNorm to read inside an SE block, where the weights' size stands in.
    return _importance("depgraph", group) if score is None else score


class Pruner:
    """Cuts one parent in any number of ways, and computes what they share once."""

    def __init__(self, parent: Detector, images: Sequence[Sample] = (), seed: int = 0) -> None:
        """`images` are training images, for the refit and the reconstruction method."""
        parent.require_yolo("pruned")
        self.parent, self.images, self.seed = parent, images, seed
        self.network = parent.copy().network.to(best_device(), memory_format=torch.channels_last)
        self.groups = channel_groups(self.network)
        self.costs = Costs(self.network, self.groups)
        self.flops = size_of(parent)["gflops"] * 1e9
        # Upsampling and attention, which no cut removes.
        self.fixed_flops = self.flops - self.costs.flops(self.costs.full)
        self._scores: dict[Method, list[Tensor]] = {}

    @functools.cached_property
    def calibration(self) -> Calibration:
        if not self.images:
            raise CalfnetError("the refit and the method reconstruction need training images.")
        return calibrate(self.network, Frames(self.images, self.parent.imgsz), self.seed)

    def most_sp(self, cut: Cut) -> float:
        """The largest sp that the cut's minimum widths allow."""
        least = self.costs.flops(narrowest(self.costs, cut.min_width, cut.round))
        return self._flops_before(cut) / (least + self.fixed_flops)

    def check(self, cut: Cut) -> None:
        """Refuse an sp that cannot be reached."""
        if cut.sp > (most := self.most_sp(cut)):
            raise CalfnetError(
                f"sp {cut.sp:g} cannot be reached: with at least {cut.min_width} channels a layer,"
                f" in multiples of {cut.round}, {self.parent.architecture} reaches sp {most:.1f}."
            )

    def shallower(self, drop: str) -> Detector:
        """The parent without the scales and blocks that `drop` names, and refitted.

        What only a dropped scale detected is lost until the model has been trained on.
        """
        detector = self.parent
        if "blocks" in parts_of(drop):
            detector = without_blocks(detector, weakest_blocks(self.network, self.calibration))
        detector = _without_scales_in(drop, detector)
        head = f"model.{len(self.network.model) - 1}."
        body = {name: each for name, each in self.calibration.layers.items() if head not in name}
        refit(detector.network, Calibration(self.calibration.images, body), {})
        return detector

    def scores(self, method: Method) -> list[Tensor]:
        """For each group, how much each channel matters."""
        if method not in self._scores:
            if method == "reconstruction":
                scores = elimination_order(self.network, self.groups, self.calibration, self.costs)
            else:
                with torch.random.fork_rng(devices=[]):
                    torch.manual_seed(self.seed)
                    scores = [_importance(method, group) for group in self.groups]
            # A group whose weights are all zero scores 0 / 0.
            self._scores[method] = [score.cpu().nan_to_num(0) for score in scores]
        return self._scores[method]

    def prune(self, cut: Cut) -> Detector:
        """The parent, cut down to `cut.sp`."""
        self.check(cut)
        scores = self.scores(cut.method)
        budget = self._flops_before(cut) / cut.sp - self.fixed_flops
        widths = choose_widths(scores, self.costs, budget, cut.scope, cut.min_width, cut.round)
        reached = self._flops_before(cut) / (self.costs.flops(widths) + self.fixed_flops)
        if reached > TOLERANCE * cut.sp:
            is_whole = (widths == self.costs.full).all()
            cause = "the dropped layers" if is_whole else f"widths in multiples of {cut.round}"
            say(f"The cut is at sp {reached:.2f}, and not {cut.sp:g}, because of {cause}.")

        state = self.network.state_dict()
        inputs: dict[str, Tensor] = {}
        outputs: dict[str, Tensor] = {}
        for group, score, width in zip(self.groups, scores, widths, strict=True):
            going = score.argsort(descending=True, stable=True)[width:]
            for member in group.members:
                size = state[f"{member.name}.weight"].shape[int(member.is_input)]
                masks = inputs if member.is_input else outputs
                kept = masks.setdefault(member.name, torch.ones(size, dtype=torch.bool))
                kept[member.positions[torch.isin(member.channels, going)]] = False
        for key, tensor in state.items():
            name = key.rpartition(".")[0]
            if tensor.ndim and name in outputs:
                state[key] = state[key][outputs[name]]
            if tensor.ndim > 1 and name in inputs:
                state[key] = state[key][:, inputs[name]]

        detector = self.parent.copy()
        load_resized(detector.network, state)
        if cut.refit:
            refit(detector.network, self.calibration, outputs)
        return detector

    def _flops_before(self, cut: Cut) -> float:
        return cut.of_gflops * 1e9 if cut.of_gflops else self.flops


def outline(parent: Detector, drop: str) -> Pruner:
    """A pruner of the parent without the scales in `drop`, to tell what sp is within reach."""
    return Pruner(_without_scales_in(drop, parent))


def _without_scales_in(drop: str, detector: Detector) -> Detector:
    scales = parts_of(drop) - {"blocks"}
    return without_detours(without_scales(detector, scales)) if scales else detector

"""Score channels, choose widths, cut and refit."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from calfnet.data.dataset import Sample
from calfnet.data.decoded import Frames
from calfnet.data.letterbox import input_shape
from calfnet.errors import CalfnetError
from calfnet.hardware import best_device
from calfnet.models.detector import Detector, size_of
from calfnet.models.provenance import trained_on
from calfnet.models.record import TrainingRecord
from calfnet.progress import say
from calfnet.pruning.budget import choose_widths, narrowest
from calfnet.pruning.calibration import Calibration, calibrate
from calfnet.pruning.costs import Costs, Plan
from calfnet.pruning.depth import form_errors, scale_errors, units_of
from calfnet.pruning.elimination import elimination_order, weakest_blocks
from calfnet.pruning.groups import ChannelGroup, channel_groups
from calfnet.pruning.ladder import Errors, ladder
from calfnet.pruning.layers import (
    Moves,
    renamed,
    scale_names,
    without_blocks,
    without_detours,
    without_scales,
)
from calfnet.pruning.profile import Profile
from calfnet.pruning.refit import refit
from calfnet.pruning.settings import Cut, Method, parts_of
from calfnet.pruning.surgery import Masks, cut_down

TOLERANCE = 1.03
# How finely sp is searched for a latency budget.
SP_STEP = 1.01


def _importance(method: Method, group: ChannelGroup) -> Tensor:
    from torch_pruning import importance

    criterion = {
        "lamp": importance.LAMPImportance,
        # Slim has one threshold for all layers. Scaling by a layer's mean would lift empty ones.
        "slim": functools.partial(importance.BNScaleImportance, normalizer=None),
        "magnitude": importance.GroupMagnitudeImportance,
        # It ranks alike, after a penalty of its own.
        "depgraph": importance.GroupMagnitudeImportance,
        "random": importance.RandomImportance,
    }[method]
    score = criterion()(group.coupled)
    # Slim has no BatchNorm to read inside an SE block, where the weights' size stands in.
    return _importance("depgraph", group) if score is None else score


class Pruner:
    """Cuts one parent in any number of ways, and computes what they share once."""

    def __init__(
        self,
        parent: Detector,
        images: Sequence[Sample] = (),
        seed: int = 0,
        profile: Profile | None = None,
    ) -> None:
        """`images` are training images, for the refit and the reconstruction method.

        With a `profile`, that method saves time rather than FLOPs, and removes whole layers too.
        """
        parent.require_yolo("pruned")
        self.parent, self.images, self.seed, self.profile = parent, images, seed, profile
        self.shape = input_shape([image.size for image in images] or [(1, 1)], parent.imgsz)
        self.network = parent.copy().network.to(best_device(), memory_format=torch.channels_last)
        self.groups = channel_groups(self.network)
        self.units = units_of(self.network) if profile else []
        self.costs = Costs(self.network, self.groups)
        self.flops = size_of(parent)["gflops"] * 1e9
        # Upsampling and attention, which no cut removes.
        self.fixed_flops = self.flops - self.costs.flops(Plan(self.costs.full))
        self._scores: dict[Method, list[Tensor]] = {}
        self._ladders: dict[tuple[int, int], list[Plan]] = {}

    @functools.cached_property
    def calibration(self) -> Calibration:
        if not self.images:
            raise CalfnetError("the refit and the method reconstruction need training images.")
        frames = Frames(self.images, self.parent.imgsz)
        beside = {unit.last: unit.reads for unit in self.units}
        return calibrate(self.network, frames, self.seed, beside)

    def most_sp(self, cut: Cut) -> float:
        """The largest sp that the cut's minimum widths allow."""
        return self._sp_of(self._smallest(cut), cut)

    def least_ms(self, cut: Cut) -> float:
        """The lowest predicted latency that they allow."""
        return self._ms_of(self._smallest(cut))

    def check(self, cut: Cut) -> None:
        """Refuse an sp or a latency that cannot be reached."""
        limits = (
            f"cannot be reached: with at least {cut.min_width} channels a layer, in multiples of"
            f" {cut.round}, {self.parent.architecture}"
        )
        # Each limit is rounded away from the request, so that the two never read alike.
        if cut.sp > (most := self.most_sp(cut)):
            raise CalfnetError(
                f"sp {cut.sp:g} {limits} reaches sp {math.floor(most * 100) / 100:g}."
            )
        if cut.max_ms is not None and cut.max_ms < (least := self.least_ms(cut)):
            raise CalfnetError(
                f"{cut.max_ms:g} ms {limits} takes {math.ceil(least * 100) / 100:g} ms. Train at a"
                " smaller imgsz, or use INT8."
            )

    def shallower(self, drop: str) -> Detector:
        """The parent without the scales and blocks that `drop` names, and refitted.

        What only a dropped scale detected is lost until the model has been trained on.
        """
        detector = self.parent
        if not parts_of(drop):
            return detector
        if "blocks" in parts_of(drop):
            detector = without_blocks(detector, weakest_blocks(self.network, self.calibration))
        detector = _without_scales_in(drop, detector)
        head = f"model.{len(self.network.model) - 1}."
        body = {name: each for name, each in self.calibration.layers.items() if head not in name}
        refit(detector.network, Calibration(self.calibration.images, body), {})
        return replace(detector, record=self._record)

    def scores(self, method: Method) -> list[Tensor]:
        """For each group, how much each channel matters."""
        if method not in self._scores:
            if method == "reconstruction":
                scores = self._elimination[0]
            else:
                with torch.random.fork_rng(devices=[]):
                    torch.manual_seed(self.seed)
                    scores = [_importance(method, group) for group in self.groups]
            # A group whose weights are all zero scores 0 / 0.
            self._scores[method] = [score.cpu().nan_to_num(0) for score in scores]
        return self._scores[method]

    def plan(self, cut: Cut) -> Plan:
        """The gentlest shape that meets the cut's sp and its latency budget."""
        self.check(cut)
        if self._prunes_depth(cut):
            rungs = self._ladder(cut)
            first = bisect.bisect(rungs, False, key=lambda plan: self._sp_of(plan, cut) >= cut.sp)
            first = min(first, len(rungs) - 1)
            count, plan_at = len(rungs) - first, lambda step: rungs[first + step]
        else:
            count = math.ceil(math.log(self.most_sp(cut) / cut.sp, SP_STEP)) + 1
            plan_at = lambda step: self._narrowed(cut, cut.sp * SP_STEP**step)  # noqa: E731
        if (most := cut.max_ms) is None:
            return plan_at(0)
        steps = range(count - 1)
        return plan_at(bisect.bisect(steps, False, key=lambda n: self._ms_of(plan_at(n)) <= most))

    def prune(self, cut: Cut) -> Detector:
        """The parent, cut down to `cut.sp` and `cut.max_ms`."""
        plan = self.plan(cut)
        reached, is_narrowed = self._sp_of(plan, cut), (plan.widths < self.costs.full).any()
        # A cut for time may well pass its sp.
        if reached > TOLERANCE * cut.sp and cut.max_ms is None and not self._prunes_depth(cut):
            cause = f"widths in multiples of {cut.round}" if is_narrowed else "the dropped layers"
            say(f"The cut is at sp {reached:.2f}, and not {cut.sp:g}, because of {cause}.")
        detector, kept, moved = self._cut_down(plan, self.scores(cut.method))
        if cut.refit:
            layers = renamed(self.calibration.layers, moved)
            refit(
                detector.network, Calibration(self.calibration.images, layers), renamed(kept, moved)
            )
        uses_images = cut.refit or cut.method == "reconstruction"
        return replace(detector, record=self._record) if uses_images else detector

    @functools.cached_property
    def _record(self) -> TrainingRecord:
        return trained_on(self.parent, self.images).record

    @functools.cached_property
    def _elimination(self) -> tuple[list[Tensor], list[np.ndarray]]:
        return elimination_order(
            self.network, self.groups, self.calibration, self.costs, bool(self.profile)
        )

    def _prunes_depth(self, cut: Cut) -> bool:
        return bool(self.profile) and (cut.method, cut.scope) == ("reconstruction", "global")

    def _smallest(self, cut: Cut) -> Plan:
        """A plan that every ranking comes down to, or below. It needs no images."""
        widths = narrowest(self.costs, cut.min_width, cut.round)
        if not self._prunes_depth(cut):
            return Plan(widths)
        forms = {unit: unit.forms[-1] for unit in self.units if unit.forms}
        scales = frozenset(scale_names(self.network))
        return max((Plan(widths, forms, scales - {last}) for last in scales), key=self.costs.flops)

    def _narrowed(self, cut: Cut, sp: float) -> Plan:
        budget = self._flops_before(cut) / sp - self.fixed_flops
        scores = self.scores(cut.method)
        return Plan(choose_widths(scores, self.costs, budget, cut.scope, cut.min_width, cut.round))

    def _ladder(self, cut: Cut) -> list[Plan]:
        if (key := (cut.min_width, cut.round)) not in self._ladders:
            errors = Errors(
                widths=self._elimination[1],
                forms=form_errors(self.units, self.calibration),
                scales=scale_errors(self.network, self.calibration),
            )
            # A step to a width that the runtime pads would save nothing, and never be taken.
            profile = self._profile()
            profile = replace(profile, alignment=math.gcd(profile.alignment, cut.round))

            def milliseconds(channels: np.ndarray) -> np.ndarray:
                return profile.layer_ms(self.costs.workload, channels, self.shape).sum(-1)

            floor = narrowest(self.costs, *key)
            self._ladders[key] = ladder(
                self.costs, self.units, errors, milliseconds, floor, cut.round
            )
        return self._ladders[key]

    def _cut_down(self, plan: Plan, scores: Sequence[Tensor]) -> tuple[Detector, Masks, Moves]:
        return cut_down(self.parent, self.groups, self.costs, plan, scores)

    def _ms_of(self, plan: Plan) -> float:
        any_order = [torch.zeros(group.width) for group in self.groups]
        return self._profile().predict(self._cut_down(plan, any_order)[0], self.shape)

    def _profile(self) -> Profile:
        if not self.profile:
            raise CalfnetError("a latency budget needs a profile: give the Pruner one.")
        return self.profile

    def _sp_of(self, plan: Plan, cut: Cut) -> float:
        return self._flops_before(cut) / (self.costs.flops(plan) + self.fixed_flops)

    def _flops_before(self, cut: Cut) -> float:
        return cut.of_gflops * 1e9 if cut.of_gflops else self.flops


def outline(
    parent: Detector, drop: str, profile: Profile | None = None, images: Sequence[Sample] = ()
) -> Pruner:
    """A pruner of the parent without the scales in `drop`, to tell what is within reach.

    Of `images` it takes only the shape, which a latency depends on.
    """
    return Pruner(_without_scales_in(drop, parent), images, profile=profile)


def _without_scales_in(drop: str, detector: Detector) -> Detector:
    scales = parts_of(drop) - {"blocks"}
    return without_detours(without_scales(detector, scales)) if scales else detector

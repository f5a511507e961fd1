"""Random cuts of untrained detectors, whose latencies tell what each kind of work costs.

They are what a pruner makes, but less alike, so that the kinds of work can be told apart. Most
are shallow, because exporting takes far longer than timing.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch

from calfnet.data.letterbox import Shape
from calfnet.models.detector import Detector, new_detector
from calfnet.pruning.activation import set_activation
from calfnet.pruning.costs import Costs, Plan
from calfnet.pruning.depth import units_of
from calfnet.pruning.groups import channel_groups
from calfnet.pruning.layers import scale_names
from calfnet.pruning.surgery import cut_down

# These take turns, and the two counts share no factor.
PARENTS = (*[("yolov8n-p2", "abc"), ("yolov8n", "a")] * 3, ("yolo11n", "abcde"))
SHAPES = ((192, 320), (96, 160), (256, 320), (192, 320), (384, 640))


def probes(seed: int = 0) -> Iterator[tuple[Detector, Shape]]:
    """Detectors and their inputs, without end. They are the same for the same seed."""

    @functools.cache
    def parent_of(architecture: str, classes: str) -> tuple:
        parent = new_detector(architecture, classes)
        groups = channel_groups(parent.network)
        return parent, groups, Costs(parent.network, groups)

    rng = np.random.default_rng(seed)
    for name, shape in zip(itertools.cycle(PARENTS), itertools.cycle(SHAPES), strict=False):
        parent, groups, costs = parent_of(*name)
        any_order = [torch.zeros(group.width) for group in groups]
        detector, *_ = cut_down(parent, groups, costs, _plan(parent, costs.full, rng), any_order)
        set_activation(detector.network, "relu" if rng.random() < 0.5 else "silu")
        yield dataclasses.replace(detector, imgsz=shape[1]), shape


def _plan(parent: Detector, full: np.ndarray, rng: np.random.Generator) -> Plan:
    # From equal widths throughout to the parent's proportions, around a typical width.
    typical, slope = 2 ** rng.uniform(2.5, 6), rng.uniform(0, 1)
    wanted = typical * (full / 64) ** slope * 2 ** rng.uniform(-0.7, 0.7, len(full))
    multiple = rng.choice([8, 16])
    widths = np.minimum(np.ceil(wanted / multiple).astype(int) * multiple, full)
    shallowness = min(1, rng.uniform(0.1, 1.5))
    forms = {
        unit: unit.forms[-1 if rng.random() < shallowness / 1.5 else rng.integers(len(unit.forms))]
        for unit in units_of(parent.network)
        if unit.forms and rng.random() < shallowness
    }
    scales = rng.permutation(scale_names(parent.network)).tolist()
    return Plan(widths, forms, frozenset(s for s in scales[1:] if rng.random() < shallowness))

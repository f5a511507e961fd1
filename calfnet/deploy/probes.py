"""Small random detectors, whose latencies tell what each kind of work costs.

They are small because exporting takes far longer than timing, and unlike each other so that the
kinds of work can be told apart.
"""

import itertools
from typing import Any

import numpy as np
from torch import nn
from ultralytics.nn.modules import Conv

from calfnet.data.letterbox import Shape
from calfnet.models.architectures import build_network
from calfnet.models.detector import Detector
from calfnet.pruning.activation import set_activation

SHAPES = ((96, 160), (192, 320), (192, 320), (256, 320), (384, 640))
# The most channels at each stride from 2 to 32, as in YOLOv8n or somewhat over.
WIDEST = (32, 48, 96, 128, 256)


def probe(number: int) -> tuple[Detector, Shape]:
    """The same detector and input for the same number."""
    rng = np.random.default_rng(number)
    slimness, multiple = 2 ** rng.uniform(-3, 0), int(rng.choice([8, 16]))

    def width(level: int) -> int:
        return multiple * int(np.ceil(WIDEST[level] * slimness * rng.uniform(0.5, 1) / multiple))

    rows: list[list[Any]] = []
    ends = []
    for level in range(rng.integers(3, 6)):
        rows.append([-1, 1, "Conv", [width(level), 3, 2]])
        if level and rng.random() < 0.4:
            rows.append([-1, int(rng.integers(1, 3)), "C2f", [2 * width(level - 1), True]])
        elif level and rng.random() < 0.15:
            rows.append([-1, 1, "DWConv", [rows[-1][3][0], 3]])
        ends.append(len(rows) - 1)
    if rng.random() < 0.4:
        rows.append([-1, 1, "SPPF", [width(level), 5]])
    scales = [(len(rows) - 1, level)]
    while level > 1 and rng.random() < 0.5:
        level -= 1
        rows.append([-1, 1, "nn.Upsample", [None, 2, "nearest"]])
        rows.append([[-1, ends[level]], 1, "Concat", [1]])
        rows.append([-1, 1, "Conv", [width(level), 1]])
        scales.insert(0, (len(rows) - 1, level))
    scales = scales[: rng.integers(1, 3)]
    head = [[[row for row, _ in scales], 1, "Detect", ["nc"]]]
    classes = tuple("abcde"[: rng.integers(1, 6)])
    network = build_network({"backbone": rows, "head": head}, len(classes))
    for towers in (network.model[-1].cv2, network.model[-1].cv3):
        for index, (row, _) in enumerate(scales):
            widths = [rows[row][3][0], *(width(1) for _ in range(rng.integers(3)))]
            hidden = [Conv(*pair, 3) for pair in itertools.pairwise(widths)]
            last = nn.Conv2d(widths[-1], towers[index][-1].out_channels, 1)
            towers[index] = nn.Sequential(*hidden, last).eval()
    set_activation(network, "relu" if number % 2 else "silu")
    shape = SHAPES[number % len(SHAPES)]
    return Detector(network=network, architecture="probe", classes=classes, imgsz=shape[1]), shape

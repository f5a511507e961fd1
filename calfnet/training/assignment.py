"""Task-aligned assignment of anchors to boxes, without a wait for the device.

It gives what Ultralytics' `TaskAlignedAssigner` gives. That one fills tensors of images x boxes
x anchors, and asks the device which entries count. The anchors inside a box follow from the box
alone, so here the host counts them, and the device works on just those pairs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from ultralytics.utils.metrics import bbox_iou

from calfnet.data.letterbox import Shape
from calfnet.hardware import upload

TOP_K = 10
SCORE_POWER, OVERLAP_POWER = 0.5, 6


class Assignment(NamedTuple):
    """Ten slots for each box. Unused slots have no weight."""

    anchor: Tensor
    """An index into the batch's anchors, image after image."""
    label: Tensor
    box: Tensor
    weight: Tensor
    """The class score to aim for. Slots that name the same anchor share it."""


@torch.no_grad()
def assign(
    scores: Tensor, predicted: Tensor, targets: np.ndarray, shape: Shape, strides: Sequence[int]
) -> Assignment:
    """Choose anchors, given class logits and boxes in pixels, each with one row for an anchor.

    `targets` has one row for each box: image, class, left, top, right and bottom.
    """
    device = scores.device
    owner, anchor, rank, most = _pairs(targets, shape, strides, device)
    truth = upload(targets, device)
    labels, boxes = truth[:, 1].long(), truth[:, 2:]
    overlap = bbox_iou(boxes[owner], predicted[anchor], xywh=False, CIoU=True)[:, 0].clamp_(0)
    confidence = scores[anchor, labels[owner]].float().sigmoid()
    alignment = confidence.pow(SCORE_POWER) * overlap.pow(OVERLAP_POWER)

    table = alignment.new_zeros(len(targets), max(most, TOP_K))
    table[owner, rank] = alignment
    best, place = table.topk(TOP_K, sorted=False)
    used = (best > 0).flatten()
    first = torch.searchsorted(owner, torch.arange(len(targets), device=device))
    pair = (first[:, None] + place).flatten() * used

    # An anchor that several boxes chose goes to the box, of all around it, that it overlaps most.
    chosen = anchor[pair]
    claims = overlap.new_zeros(len(scores)).index_add_(0, chosen, used.float())[chosen]
    leads = overlap == _maxima(overlap, anchor, len(scores))[anchor]
    from_end = torch.arange(len(owner), 0, -1, device=device)
    winner = len(owner) - _maxima(from_end * leads, anchor, len(scores))[chosen]
    pair = torch.where(claims > 1, winner, pair)

    box, alignment, overlap = owner[pair], alignment[pair] * used, overlap[pair] * used
    scale = _maxima(overlap, box, len(targets)) / (_maxima(alignment, box, len(targets)) + 1e-9)
    return Assignment(chosen, labels[box], boxes[box], alignment * scale[box] / claims.clamp(min=1))


def _maxima(values: Tensor, groups: Tensor, count: int) -> Tensor:
    return values.new_zeros(count).scatter_reduce_(0, groups, values, "amax")


def _pairs(
    targets: np.ndarray, shape: Shape, strides: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each (box, anchor inside it), its rank among that box's pairs, and the most a box has."""
    stride = np.array(strides)[:, None]
    cells = -(-np.array(shape[::-1]) // stride)
    level_start = np.cumsum([0, *cells.prod(1)])
    # A small box is widened, so that it holds an anchor.
    centre = (targets[:, None, 2:4] + targets[:, None, 4:]) / 2
    extent = np.maximum(targets[:, None, 4:] - targets[:, None, 2:4], strides[:2][-1])
    low = (np.floor((centre - extent / 2) / stride - 0.5) + 1).clip(0, cells).astype(np.int64)
    high = np.ceil((centre + extent / 2) / stride - 0.5).clip(0, cells).astype(np.int64)

    # A window is the block of one level's anchors that lies inside one box.
    counts = (high - low).prod(2)
    ends = counts.cumsum().reshape(counts.shape)
    image_start = targets[:, :1].astype(np.int64) * level_start[-1]
    corner = image_start + level_start[:-1] + low[..., 1] * cells[:, 0] + low[..., 0]
    columns = np.broadcast_arrays(
        counts,
        ends - counts,
        (ends - counts)[:, :1],
        corner,
        (high - low)[..., 0],
        cells[:, 0],
        np.arange(len(targets))[:, None],
    )
    windows = upload(np.stack(columns).reshape(7, -1), device)
    window = torch.repeat_interleave(windows[0], output_size=int(counts.sum()))
    start, box_start, first, width, row_length, owner = (row[window] for row in windows[1:])
    position = torch.arange(len(window), device=device)
    offset = position - start
    anchor = first + offset + offset // width * (row_length - width)
    return owner, anchor, position - box_start, int(counts.sum(1).max())

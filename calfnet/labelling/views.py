"""Boxes that a detector finds in several views of an image, which are surer than those of one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calfnet.data.overlap import areas, shared_areas
from calfnet.evaluation.predictor import Predictor, locate
from calfnet.evaluation.suppression import suppress

SCALES = (1, 1.25, 1.5)
SAME_OBJECT_IOU = 0.55


def in_views(
    predictor: Predictor, images: Sequence[np.ndarray], least: float
) -> list[list[np.ndarray]]:
    """For each image, its candidates at each scale, as it is and mirrored."""
    views = []
    for scale in SCALES[: 1 if predictor.shape else None]:
        scaled = replace(predictor, imgsz=round(predictor.imgsz * scale))
        mirrored = locate(scaled, [image[:, ::-1] for image in images], least)
        for rows, image in zip(mirrored, images, strict=True):
            rows[:, [0, 2]] = image.shape[1] - rows[:, [2, 0]]
        views += [locate(scaled, images, least), mirrored]
    return [list(each) for each in zip(*views, strict=True)]


def agreed(views: Sequence[np.ndarray]) -> np.ndarray:
    """A row for each object: its mean box, and each class's mean score over all the views."""
    views = [_objects(view) for view in views]
    rows, view = np.concatenate(views), np.repeat(np.arange(len(views)), list(map(len, views)))
    if not len(leaders := _objects(rows)):
        return leaders
    shared = shared_areas(rows[:, :4], leaders[:, :4])
    owner = (shared / (areas(rows[:, :4])[:, None] + areas(leaders[:, :4]) - shared)).argmax(1)
    scores = np.zeros((len(views), len(leaders), rows.shape[1] - 4), np.float32)
    np.maximum.at(scores, (view, owner), rows[:, 4:])
    weights = (owner == np.arange(len(leaders))[:, None]) * rows[:, 4:].max(1)
    boxes = weights @ rows[:, :4] / weights.sum(1, keepdims=True)
    return np.hstack([boxes, scores.mean(0)])


def _objects(rows: np.ndarray) -> np.ndarray:
    rows = rows[(rows[:, 4:].max(1) > 0) & (rows[:, 2:4] > rows[:, :2]).all(1)]
    return rows[suppress(rows[:, :4], rows[:, 4:].max(1), SAME_OBJECT_IOU)]

"""Grad-CAM: where in an image a detector finds its evidence."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from ultralytics.utils.metrics import box_iou
from ultralytics.utils.ops import xywh2xyxy

from calfnet.data.letterbox import input_shape, letterbox, placement
from calfnet.errors import CalfnetError, nearest
from calfnet.evaluation.predictor import as_input
from calfnet.models.detector import Detector

LEAST_OVERLAP = 0.3


def grad_cam(
    detector: Detector,
    image: np.ndarray,
    name: str | None = None,
    box: Sequence[float] | None = None,
) -> np.ndarray:
    """A map of the image's size, from 0 to 1, for detections of the class `name` near `box`.

    Without a name it is for each detection's own class, and without a box for all detections.
    The features are those that enter the head, at every scale. Each position is weighted by its
    own gradient: their mean, as for a classifier, would light up every animal that looks alike.
    """
    detector.require_yolo("explained")
    if name is not None and name not in detector.classes:
        raise CalfnetError(f"the model has no class {name!r}{nearest(name, detector.classes)}")
    size = (image.shape[0], image.shape[1])
    shape = input_shape([size], detector.imgsz)
    place = placement(size, shape, detector.imgsz)
    frame = torch.from_numpy(letterbox(image, shape, detector.imgsz))
    decoded, raw = detector.copy().network(as_input(frame[None]).requires_grad_())

    logits = raw["scores"][0]
    logits = logits.amax(0) if name is None else logits[detector.classes.index(name)]
    weights = logits.detach().sigmoid().square()
    if box is not None:
        wanted = torch.from_numpy(place.to_frame(np.array([box], float)))
        weights *= box_iou(wanted, xywh2xyxy(decoded[0, :4].detach().T))[0] >= LEAST_OVERLAP
    gradients = torch.autograd.grad((weights * logits).sum(), raw["feats"])

    def evidence(features: Tensor, gradient: Tensor) -> Tensor:
        cells = (features.detach() * gradient).sum(1, keepdim=True).relu()
        spread = functional.interpolate(cells, shape, mode="bilinear")
        return spread[0, 0] * cells.numel() / spread.numel()

    heat = torch.stack(list(map(evidence, raw["feats"], gradients))).sum(0).numpy()
    heat = heat[place.top : place.top + place.height, place.left : place.left + place.width]
    return cv2.resize(heat / max(heat.max(), 1e-20), size[::-1])


def overlay(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """The image, coloured where the map is high."""
    colours = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
    share = 0.75 * np.sqrt(heat)[..., None]
    return (image * (1 - share) + colours * share).astype(np.uint8)

"""One way to run any model: weights in PyTorch here, exports in `deploy.runtimes`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from ultralytics.utils.nms import non_max_suppression

from calfnet.data.letterbox import Shape, input_shape, letterbox, placement
from calfnet.hardware import best_device
from calfnet.models.detector import Detector, fused

NMS_IOU = 0.7
MAX_DETECTIONS = 300
# NMS takes quadratic time, and an untrained network puts every anchor over a low threshold.
MAX_CANDIDATES = 3000


@dataclass(frozen=True, kw_only=True)
class Predictor:
    """A model that is ready to run."""

    run: Callable[[Tensor], Tensor]
    """Images (N x 3 x H x W, RGB, 0 to 1) to N x (4 + classes) x anchors: xywh, then scores."""
    classes: tuple[str, ...]
    imgsz: int
    shape: Shape | None = None
    """The only (height, width) that it takes, if it is fixed."""


def torch_predictor(detector: Detector, device: torch.device | None = None) -> Predictor:
    """Run a fused copy of the detector in float32."""
    device = device or best_device()
    network = fused(detector.network).to(device, memory_format=torch.channels_last)

    @torch.inference_mode()
    def run(images: Tensor) -> Tensor:
        return network(images.to(device))[0]

    return Predictor(run=run, classes=detector.classes, imgsz=detector.imgsz)


def as_input(frames: Tensor) -> Tensor:
    """Bytes, N x H x W x 3, as a network's input."""
    return frames.permute(0, 3, 1, 2) / 255


def detect_frames(predictor: Predictor, frames: Tensor, confidence: float) -> list[Tensor]:
    """For each letterboxed frame, rows of left, top, right, bottom, confidence and class."""
    found = non_max_suppression(
        predictor.run(as_input(frames)).float(),
        confidence,
        NMS_IOU,
        multi_label=True,
        max_det=MAX_DETECTIONS,
        max_nms=MAX_CANDIDATES,
        max_time_img=float("inf"),  # Past its time limit, it would drop the remaining images.
    )
    return [rows.cpu() for rows in found]


def detect(
    predictor: Predictor, images: Sequence[np.ndarray], confidence: float = 0.25
) -> list[np.ndarray]:
    """As `detect_frames`, for RGB images of any size, with boxes in each image's own pixels."""
    sizes = [(image.shape[0], image.shape[1]) for image in images]
    shape = predictor.shape or input_shape(sizes, predictor.imgsz)
    frames = np.stack([letterbox(image, shape, predictor.imgsz) for image in images])
    found = detect_frames(predictor, torch.from_numpy(frames), confidence)
    results = [rows.numpy() for rows in found]
    for rows, size in zip(results, sizes, strict=True):
        rows[:, :4] = placement(size, shape, predictor.imgsz).to_image(rows[:, :4])
    return results

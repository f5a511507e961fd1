"""One way to run any model: weights in PyTorch here, exports in `deploy.runtimes`.

PyTorch is imported only for a model that runs in it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from calfnet.data.letterbox import Shape, input_shape, letterbox, placement
from calfnet.evaluation.suppression import MAX_CANDIDATES, candidates_in, detections

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from calfnet.models.detector import Detector


@dataclass(frozen=True, kw_only=True)
class Predictor:
    """A model that is ready to run."""

    run: Callable[[Tensor], Tensor]
    """Images (N x 3 x H x W, RGB, 0 to 1) to N x (4 + classes) x anchors: xywh, then scores."""
    classes: tuple[str, ...]
    imgsz: int
    shape: Shape | None = None
    """The only (height, width) that it takes, if it is fixed."""
    lean: Callable[[np.ndarray, float], np.ndarray] | None = None
    """An export's own way to one frame's candidates, which is quicker and needs no PyTorch."""

    def candidates(self, frames: np.ndarray | Tensor, confidence: float) -> list[np.ndarray]:
        """For each letterboxed frame (N x H x W x 3, RGB bytes), its anchors over `confidence`.

        A row has left, top, right and bottom in the frame, then each class's score.
        """
        if self.lean:
            return [self.lean(frame, confidence) for frame in np.asarray(frames)]
        import torch

        outputs = self.run(as_input(torch.as_tensor(frames))).float()
        if outputs.is_cuda:
            outputs = _best_anchors(outputs, confidence)
        return [candidates_in(output, confidence) for output in outputs.cpu().numpy()]


def _best_anchors(outputs: Tensor, confidence: float) -> Tensor:
    """Without the anchors that NMS would never see, which need not leave the GPU."""
    best = outputs[:, 4:].amax(1)
    count = min(int((best > confidence).sum(1).max()), MAX_CANDIDATES)
    return outputs.take_along_dim(best.topk(count).indices[:, None], 2)


def torch_predictor(detector: Detector, device: torch.device | None = None) -> Predictor:
    """Run a fused copy of the detector in float32."""
    import torch

    from calfnet.hardware import best_device
    from calfnet.models.detector import fused

    device = device or best_device()
    network = fused(detector.network).to(device, memory_format=torch.channels_last)

    @torch.inference_mode()
    def run(images: Tensor) -> Tensor:
        return network(images.to(device))[0]

    return Predictor(run=run, classes=detector.classes, imgsz=detector.imgsz)


def as_input(frames: Tensor) -> Tensor:
    """Bytes, N x H x W x 3, as a network's input."""
    return frames.permute(0, 3, 1, 2) / 255


def detect_frames(
    predictor: Predictor, frames: np.ndarray | Tensor, confidence: float
) -> list[np.ndarray]:
    """For each letterboxed frame, rows of left, top, right, bottom, confidence and class."""
    return [detections(rows, confidence) for rows in predictor.candidates(frames, confidence)]


def detect(
    predictor: Predictor, images: Sequence[np.ndarray], confidence: float = 0.25
) -> list[np.ndarray]:
    """As `detect_frames`, for RGB images of any size, with boxes in each image's own pixels."""
    return _in_own_pixels(predictor, images, lambda x: detect_frames(predictor, x, confidence))


def locate(
    predictor: Predictor, images: Sequence[np.ndarray], confidence: float
) -> list[np.ndarray]:
    """Likewise for `Predictor.candidates`."""
    return _in_own_pixels(predictor, images, lambda x: predictor.candidates(x, confidence))


def _in_own_pixels(
    predictor: Predictor,
    images: Sequence[np.ndarray],
    find: Callable[[np.ndarray], list[np.ndarray]],
) -> list[np.ndarray]:
    sizes = [(image.shape[0], image.shape[1]) for image in images]
    shape = predictor.shape or input_shape(sizes, predictor.imgsz)
    frames = np.empty((len(images), *shape, 3), np.uint8)
    for image, frame in zip(images, frames, strict=True):
        letterbox(image, shape, predictor.imgsz, out=frame)
    results = find(frames)
    for rows, size in zip(results, sizes, strict=True):
        rows[:, :4] = placement(size, shape, predictor.imgsz).to_image(rows[:, :4])
    return results

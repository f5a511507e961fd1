"""SSD and Faster R-CNN from torchvision: trained and scored like the rest, for comparison only."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.ops import box_convert

from calfnet.data.letterbox import Shape

MAX_DETECTIONS = 100
LOWEST_SCORE = 0.001


class TorchvisionNetwork(nn.Module):
    """Gives what a YOLO network gives. torchvision's label 0 is the background."""

    def __init__(self, name: str, class_count: int) -> None:
        super().__init__()
        self.yaml = {"torchvision": name}
        self.class_count = class_count
        untrained: dict[str, Any] = {"weights_backbone": None, "num_classes": class_count + 1}
        if name == "ssd":
            limits = {"score_thresh": LOWEST_SCORE, "detections_per_img": MAX_DETECTIONS}
            self.model = detection.ssd300_vgg16(**untrained, **limits)
            # torchvision sets this for the pixel range of VGG's pretrained weights.
            self.model.transform.image_std = [0.25] * 3
        else:
            self.model = detection.fasterrcnn_resnet50_fpn(
                **untrained, box_score_thresh=LOWEST_SCORE
            )

    def fuse(self, verbose: bool) -> Self:
        """There is nothing to fold."""
        return self

    def forward(self, images: Tensor) -> tuple[Tensor]:
        self._keep_size(images.shape[2:])
        result = images.new_zeros(len(images), 4 + self.class_count, MAX_DETECTIONS)
        for columns, found in zip(result, self.model(list(images)), strict=True):
            places = torch.arange(len(found["scores"]), device=images.device)
            columns[:4, places] = box_convert(found["boxes"], "xyxy", "cxcywh").T
            columns[3 + found["labels"], places] = found["scores"]
        return (result,)

    def losses(self, images: Tensor, targets: np.ndarray) -> Tensor:
        """The box and class losses and a zero, given rows as `augment` makes them."""
        self._keep_size(images.shape[2:])
        truths = []
        for index in range(len(images)):
            rows = torch.from_numpy(targets[targets[:, 0] == index]).to(images.device)
            truths.append({"boxes": rows[:, 2:], "labels": rows[:, 1].long() + 1})
        losses = self.model(list(images), truths)
        result = images.new_zeros(3)
        for name, value in losses.items():
            result[0 if "box" in name else 1] += value
        return result

    def _keep_size(self, shape: Shape | torch.Size) -> None:
        """Faster R-CNN would scale images up to 800 pixels. SSD always takes 300 x 300."""
        self.model.transform.min_size, self.model.transform.max_size = (min(shape),), max(shape)

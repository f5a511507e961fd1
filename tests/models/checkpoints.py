"""Checkpoints as Ultralytics' trainer saves them."""

import torch
from ultralytics.nn.tasks import DetectionModel

from tests.networks import IMAGES, enlivened


def ultralytics_checkpoint(
    path, name="yolov8n", edit=lambda network: None, classes=("cow", "calf")
):
    network = DetectionModel(f"{name}.yaml", nc=len(classes), verbose=False)
    network.names = dict(enumerate(classes))
    enlivened(network, IMAGES[..., :64])
    edit(network)
    torch.save({"model": network, "train_args": {"imgsz": 128}}, path)
    return network.eval()

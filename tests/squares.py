"""A detector that learns red and green squares in seconds, to export and to promote."""

import hashlib

import cv2
import numpy as np
import pytest

CLASSES = ("red calf", "grünes Kalb's")


@pytest.fixture(scope="session")
def squares(tmp_path_factory):
    """Frames of 192 x 128 with a square in each half."""
    from calfnet.data.dataset import Box, Dataset, Sample

    folder, rng, samples = tmp_path_factory.mktemp("squares"), np.random.default_rng(0), []
    for index in range(96):
        pixels, boxes = rng.integers(60, 100, (128, 192, 3), np.uint8), []
        for half in (0, 96):
            label, side, left, top = rng.integers((0, 40, half, 0), (2, 64, half + 32, 64)).tolist()
            pixels[top : top + side, left : left + side, 2 - label] = 240
            boxes.append(Box(label, left, top, left + side, top + side))
        path = folder / f"{index}.png"
        cv2.imwrite(path, pixels)
        sample = Sample(
            name=path.name,
            path=path,
            digest=hashlib.sha256(path.read_bytes()).hexdigest(),
            width=192,
            height=128,
            boxes=tuple(boxes),
            split="train" if index < 64 else "val",
            recording=str(index),
            lighting="day",
            occlusion="light",
        )
        samples.append(sample)
    return Dataset(classes=CLASSES, samples=tuple(samples), synthetic=True)


@pytest.fixture(scope="session")
def square_detector(squares):
    """Pruned, so that its layers have widths that no architecture names."""
    from calfnet.models.detector import new_detector
    from calfnet.pruning.prune import Cut, Pruner
    from calfnet.training.loop import train
    from calfnet.training.settings import Training

    dense = new_detector("yolov8n", CLASSES, 96)
    narrow = Pruner(dense).prune(Cut(sp=6, method="lamp", scope="layer", refit=False))
    return train(narrow, squares, Training(epochs=15, batch=8))

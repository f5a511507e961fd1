import numpy as np
import pytest
import torch
import torchvision  # noqa: F401  Ultralytics takes its NMS once it is loaded.
from ultralytics.utils.nms import non_max_suppression

from calfnet.evaluation.predictor import _best_anchors
from calfnet.evaluation.suppression import MAX_CANDIDATES, candidates_in, detections


def random_output(seed, anchors, classes, spread):
    """Boxes that crowd within `spread` pixels, some past the frame's edge, with no equal scores."""
    random = np.random.default_rng(seed)
    centres, sizes = random.uniform(-20, spread, (2, anchors)), random.uniform(20, 60, (2, anchors))
    scores = random.permutation(anchors * classes).reshape(classes, -1) / (anchors * classes)
    return np.vstack([centres, sizes, scores**3]).astype(np.float32)


@pytest.mark.parametrize("confidence", [0.001, 0.25, 1])
@pytest.mark.parametrize(
    ("anchors", "classes", "spread"), [(1, 1, 9), (40, 3, 30), (4000, 1, 10), (2000, 5, 600)]
)
def test_boxes_are_those_of_ultralytics_validator(anchors, classes, spread, confidence):
    for seed in range(3):
        output = random_output(seed, anchors, classes, spread)
        settings = {"multi_label": True, "max_nms": MAX_CANDIDATES, "max_time_img": 99}
        (expected,) = non_max_suppression(torch.tensor(output)[None], confidence, 0.7, **settings)
        found = detections(candidates_in(output, confidence), confidence)
        np.testing.assert_array_equal(found, expected.numpy())


@pytest.mark.parametrize("confidence", [0.001, 0.9, 1])
def test_what_stays_on_the_gpu_changes_no_box(confidence):
    outputs = np.stack([random_output(seed, 5000, 2, 20) for seed in range(2)])
    fewer = _best_anchors(torch.tensor(outputs), confidence).numpy()
    assert fewer.shape[2] <= MAX_CANDIDATES
    for pair in zip(outputs, fewer, strict=True):
        found = (detections(candidates_in(output, confidence), confidence) for output in pair)
        np.testing.assert_array_equal(*found)

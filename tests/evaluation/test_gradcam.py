import numpy as np
import pytest

from calfnet.data.images import read_image
from calfnet.errors import CalfnetError
from calfnet.evaluation.gradcam import grad_cam


def share_inside(heat, boxes):
    inside = np.zeros(heat.shape, bool)
    for _, left, top, right, bottom in boxes:
        inside[top:bottom, left:right] = True
    return heat[inside].sum() / heat.sum(), inside.mean()


def test_most_of_the_mass_is_on_the_animals(dense, pen):
    shares = [share_inside(grad_cam(dense, read_image(s.path)), s.boxes) for s in pen.split("test")]
    mass, area = np.mean(shares, 0)
    assert area < 0.35 < 0.5 < mass


def test_a_class_or_a_box_singles_out_its_object_in_a_pruned_model(square_detector, squares):
    mixed = [s for s in squares.split("val") if s.boxes[0].label != s.boxes[1].label][:6]
    by_class, by_box = [], []
    for sample in mixed:
        image, box = read_image(sample.path), sample.boxes[0]
        by_class.append(
            share_inside(grad_cam(square_detector, image, squares.classes[box.label]), [box])
        )
        by_box.append(share_inside(grad_cam(square_detector, image, box=box[1:]), [box]))
    assert np.mean(by_class, 0)[0] > 0.5
    assert np.mean(by_box, 0)[0] > 0.5


def test_an_unknown_class_is_named(dense, pen):
    with pytest.raises(CalfnetError, match="did you mean 'lying'"):
        grad_cam(dense, read_image(pen.samples[0].path), "lieing")

import pytest

from calfnet.errors import CalfnetError
from calfnet.models.detector import new_detector
from calfnet.pruning import calibration, pipeline
from calfnet.pruning.layers import scale_names
from calfnet.pruning.pipeline import Request, cut_to_fit
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import Cut
from calfnet.pruning.workload import workload_of


@pytest.fixture(autouse=True)
def few_calibration_images(monkeypatch):
    monkeypatch.setattr(calibration, "PIXELS", 0)
    monkeypatch.setattr(calibration, "POSITIONS", 400)


@pytest.fixture(scope="module")
def parent(pen):
    cut = Cut(sp=8, method="lamp", scope="layer", refit=False)
    return Pruner(new_detector("yolov8n-p2", pen.classes, 64)).prune(cut)


@pytest.fixture(scope="module")
def shape(parent, pen):
    return Pruner(parent, pen.split("train")).shape


def never(detector):
    raise AssertionError("nothing needed training")


@pytest.mark.slow
def test_a_cut_that_loses_accuracy_is_tried_again_with_relu_and_without_p2(
    parent, shape, pen, profile, monkeypatch
):
    # The parent scores 0.9, the cut that keeps P2 0.5, and the one without it 0.8.
    scores = iter([0.5, 0.9, 0.8])
    monkeypatch.setattr(pipeline, "validation_metrics", lambda *_: next(scores))
    monkeypatch.setattr(pipeline, "fitness", float)
    budget, adapted = 0.7 * profile.predict(parent, shape), []
    request = Request(cut=Cut(sp=1, max_ms=budget), profile=profile)
    pruned = cut_to_fit(parent, pen, request, lambda each: adapted.append(each) or each)
    assert [scale_names(each.network) for each in adapted] == [["P3", "P4", "P5"]]
    assert "P2" not in scale_names(pruned.network)
    assert not workload_of(pruned.network).has_silu.any()
    assert profile.predict(pruned, shape) <= budget


def test_a_device_slower_than_its_profile_still_meets_the_budget(parent, shape, pen, profile):
    def measure(detector):
        return 1.2 * profile.predict(detector, shape)

    cut = Cut(sp=1, method="lamp", refit=False, max_ms=0.95 * measure(parent))
    pruned = cut_to_fit(parent, pen, Request(cut=cut, profile=profile, measure=measure), never)
    assert 0.9 * cut.max_ms < measure(pruned) <= cut.max_ms
    assert workload_of(pruned.network).has_silu.any()


def test_a_budget_out_of_reach_is_refused_before_any_training(parent, pen, profile):
    with pytest.raises(CalfnetError, match=r"0\.001 ms cannot be reached"):
        cut_to_fit(parent, pen, Request(cut=Cut(sp=1, max_ms=0.001), profile=profile), never)

import itertools
import time

import pytest

from calfnet.deploy import latency
from calfnet.deploy.latency import Latency, cut_within, time_in_turns, time_predictor
from calfnet.errors import CalfnetError
from calfnet.evaluation.predictor import Predictor
from calfnet.models.detector import new_detector, size_of
from calfnet.pruning.prune import Cut, Pruner


@pytest.fixture
def costing(monkeypatch):
    """Makes predictors whose runs move a stopped clock by what a function of the time gives."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def costing(cost):
        def run(image):
            now[0] += cost(now[0], image)
            return image

        return Predictor(run=run, classes=(), imgsz=96)

    return costing


def test_the_median_ignores_warm_up_and_one_slow_run(costing):
    costs = itertools.chain([9, 9, 0.02, 0.5], itertools.repeat(0.02))
    predictor = costing(lambda _, image: next(costs) * (image.shape == (1, 3, 64, 96)))
    assert time_predictor(predictor, (64, 96), seconds=1).median_ms == pytest.approx(20)


def test_a_busy_spell_does_not_fall_on_one_model(costing):
    predictors = [costing(lambda now, _: 0.03 if now < 0.8 else 0.01) for _ in range(2)]
    assert [each.median_ms for each in time_in_turns(predictors, 1)] == pytest.approx([10, 10])


def test_a_latency_budget_gives_the_gentlest_cut_that_meets_it(monkeypatch):
    # A device that takes 1 ms, and 1 more for each GFLOP.
    monkeypatch.setattr(latency, "runtime_predictor", lambda each, *_: 1 + size_of(each)["gflops"])
    monkeypatch.setattr(
        latency, "time_predictor", lambda ms, **_: Latency(median_ms=ms, p90_ms=ms, runs=1)
    )
    pruner, cut = Pruner(new_detector("yolov8n", "a", 64)), Cut(sp=1, method="lamp", scope="layer")
    assert 8.08 / 2.05 <= cut_within(pruner, cut, 3, "onnx").sp <= 8.08 / 1.9
    with pytest.raises(CalfnetError, match="1 ms cannot be reached"):
        cut_within(pruner, cut, 1, "onnx")

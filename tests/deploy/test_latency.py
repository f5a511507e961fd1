import itertools
import time

import pytest

from calfnet.deploy.latency import time_in_turns, time_predictor
from calfnet.evaluation.predictor import Predictor


@pytest.fixture
def costing(monkeypatch):
    """Makes predictors whose runs move a stopped clock by what a function of the time gives."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def costing(cost):
        def lean(frame, confidence):
            now[0] += cost(now[0], frame)
            return frame

        return Predictor(run=None, lean=lean, classes=(), imgsz=96)

    return costing


def test_the_median_ignores_warm_up_and_one_slow_run(costing):
    costs = itertools.chain([9, 9, 0.02, 0.5], itertools.repeat(0.02))
    predictor = costing(lambda _, image: next(costs) * (image.shape == (64, 96, 3)))
    assert time_predictor(predictor, (64, 96), seconds=1).median_ms == pytest.approx(20)


def test_a_busy_spell_does_not_fall_on_one_model(costing):
    predictors = [costing(lambda now, _: 0.03 if now < 0.8 else 0.01) for _ in range(2)]
    assert [each.median_ms for each in time_in_turns(predictors, 1)] == pytest.approx([10, 10])

import time

import pytest

from calfnet.deploy.latency import time_predictor
from calfnet.evaluation.predictor import Predictor


def test_the_median_ignores_warm_up_and_one_slow_run(monkeypatch):
    costs, now = iter([9] * 5 + [0.02] * 3 + [0.5] + [0.02] * 99), [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def run(image):
        assert image.shape == (1, 3, 64, 96)
        now[0] += next(costs)
        return image

    latency = time_predictor(Predictor(run=run, classes=(), imgsz=96), (64, 96), seconds=0.99)
    assert (latency.median_ms, latency.runs) == (pytest.approx(20), 26)

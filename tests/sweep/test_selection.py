import pytest

from calfnet.evaluation.margins import class_keys
from calfnet.sweep.selection import best_of, pareto_front, verdict
from tests.sweep.trials import sweep_of, trial


@pytest.mark.parametrize(
    ("changes", "qualifies"),
    [
        ({"val_map50": 0.891}, True),
        ({"val_map50": 0.889}, False),
        ({"val_map50/class/lying": 0.6}, False),
        ({"val_map50/lighting/night": 0.864}, False),
        ({"val_map50/occlusion/heavy": 0.1}, True),
        ({"val_map50_95": 0.57}, False),
        ({"test_map50": 0}, True),
    ],
)
def test_best_is_the_cheapest_that_holds_up_on_validation(changes, qualifies):
    trials = [trial(2), trial(6, changes)]
    assert best_of(trials, sweep_of(), "latency_ms") is trials[qualifies]


def test_latency_decides_and_its_budget_binds():
    slow, quick = trials = trial(6, {"latency_ms": 9}), trial(3, {"latency_ms": 5})
    assert best_of(trials, sweep_of(), "latency_ms") is quick
    assert best_of(trials, sweep_of(), "gflops") is slow
    assert best_of(trials, sweep_of(), "predicted_ms") is slow
    assert best_of(trials, sweep_of(max_latency_ms=6), "gflops") is quick
    assert "the fastest takes 5.0 ms" in verdict(sweep_of(*trials, max_latency_ms=4))


def test_the_front_keeps_what_wins_on_any_one_count():
    small = trial(2, {"latency_ms": 9, "params": 1, "val_map50": 0.7})
    quick = trial(3, {"latency_ms": 1, "params": 9, "val_map50": 0.8})
    beaten = trial(4, {"latency_ms": 2, "params": 9, "val_map50": 0.75})
    exact = trial(5, {"latency_ms": 9, "params": 9})
    front = pareto_front([small, quick, beaten, exact], "latency_ms", "params")
    assert front == [small, quick, exact]


def test_a_stopped_trial_never_ranks():
    trials = [trial(9, state="stopped"), trial(2, {"val_map50": 0.95}), trial(3)]
    assert best_of(trials, sweep_of(), "gflops").name == "sp3"
    assert [each.name for each in pareto_front(trials, "gflops")] == ["sp3", "sp2"]


def test_the_verdict_gives_the_gain_or_the_nearest_miss():
    sweep = sweep_of(trial(3, {"val_map50/class/lying": 0.2}), trial(6, {"val_map50": 0.1}))
    assert verdict(sweep).startswith("No model qualifies")
    assert "sp3, has mAP50 for lying 0.200 against 0.800" in verdict(sweep)
    sweep.best_name = "sp6"
    assert "3.5 times as fast" in verdict(sweep)


def test_class_names_become_distinct_metric_names():
    keys = class_keys(["lying", "grünes Kalb's", "a/b", "a:b"])
    assert list(keys.values()) == ["lying", "grünes Kalb_s", "a_b.2", "a_b.3"]

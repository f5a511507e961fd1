"""What the search draws and stops, given trials of known outcome."""

import math
import statistics

import pytest

from benchmarks.search import simulated
from calfnet.pruning.settings import Cut
from calfnet.sweep.loading import load_recipe
from calfnet.sweep.search import reason_to_stop
from calfnet.sweep.space import Space
from tests.sweep.trials import DENSE, sweep_of, trial


def surface(point):
    """With sparsity, sp 12 is the last to qualify, and without it sp 8."""
    loss = 0.05 * max(0, math.log(point["sp"] / (12 if point["sr"] else 8)))
    cost = (1 + 12 / point["sp"]) * (1 if point["drop"] == "P2" else 2)
    return {"val_map50": 0.8901 - loss, "val_map50_95": 0.6, "predicted_ms": cost, "gflops": cost}


def drawn(*settings, recipe="default", workers=2):
    recipe = load_recipe(recipe, settings)
    search, keys = recipe.search, ("sp", "sr", "method", "drop")
    options = {key: getattr(search, key) for key in keys} | {"imgsz": [64]} | search.settings
    options["activation"] = recipe.activations
    deepest = {(drop, method): [Cut(sp=30)] for drop in search.drop for method in search.method}
    space = Space(options, 64, deepest)
    points = [point for point, _ in simulated(surface, DENSE, space, recipe, workers)]
    assert len({point["name"] for point in points}) == len(points)
    assert all(map(space.holds, points))
    return points


def test_ten_trials_come_near_the_fastest_that_qualifies():
    found = []
    for seed in range(5):
        results = map(surface, drawn("search.trials=10", f"finetune.seed={seed}"))
        found.append(min(each["predicted_ms"] for each in results if each["val_map50"] > 0.89))
    assert statistics.median(found) < 1.1 * (1 + 12 / 12)


def test_the_search_grows_with_the_cluster_and_always_tries_no_sparsity():
    small, large = drawn(), drawn(workers=8)
    assert 6 <= len(small) < len(large) / 2
    assert len({p["sr"] for p in small}) == 2 < len({p["sr"] for p in large}) / 2
    assert 0 in {point["sr"] for point in small}


@pytest.mark.slow
def test_a_large_cluster_is_not_kept_waiting_for_a_trickle_of_last_draws(monkeypatch):
    def fastest(points):
        return min(
            each["predicted_ms"] for each in map(surface, points) if each["val_map50"] > 0.89
        )

    prompt = drawn("search.trials=200", workers=16)
    monkeypatch.setattr("calfnet.sweep.search.LEAST_BUSY", 0)
    thorough = drawn("search.trials=200", workers=16)
    assert len(prompt) < len(thorough) and prompt == thorough[: len(prompt)]
    assert fastest(prompt) < 1.05 * fastest(thorough)


def test_the_papers_grid_is_run_whole():
    points = drawn(recipe="paper")
    assert len({(p["sp"], p["sr"], p["method"]) for p in points}) == 2 * 6 * 5


def test_a_training_setting_is_drawn_from_its_range():
    rates = {p["finetune.learning_rate"] for p in drawn("finetune.learning_rate=0.001..0.1")}
    assert len(rates) > 3


def test_short_of_time_the_first_trial_needs_no_parent():
    first = drawn("max_minutes=1")[0]
    assert (first["sr"], first["drop"], first["activation"]) == (0, "none", "relu")


MISS = {"val_map50": 0.85}


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (trial(3, state="running", curve=[(10, 0.905)]), ""),
        (trial(3, state="running", curve=[(10, 0.99)]), ""),
        (trial(3, curve=[(10, 0.99)]), ""),
        (trial(9, state="running", curve=[(10, 0.905)]), ""),
        (trial(9, state="running", curve=[(10, 0.93)]), "sp9 is faster, and was ahead"),
        (trial(9), "sp9 qualifies and is faster"),
        (trial(9, MISS, curve=[(10, 0.93)]), ""),
        (trial(3, MISS, curve=[(10, 0.89)]), ""),
        (trial(3, MISS, curve=[(10, 0.91)]), "it cannot qualify: sp3 was ahead"),
    ],
)
def test_a_trial_stops_only_if_it_cannot_qualify_or_a_faster_one_is_as_good(other, reason):
    own = trial(6, state="running", curve=[(0, 0.5), (10, 0.904)])
    found = reason_to_stop(own, sweep_of(other, own), load_recipe("default"))
    assert found.startswith(reason)
    assert bool(found) == bool(reason)
    assert not reason_to_stop(own, sweep_of(other, own), load_recipe("paper"))


def test_a_trial_over_the_latency_budget_stops_at_its_refit():
    own = trial(2, state="running", curve=[(0, 0.9)])
    assert "over the budget" in reason_to_stop(
        own, sweep_of(own, max_latency_ms=5), load_recipe("default")
    )

from dataclasses import replace
from types import SimpleNamespace

import pytest

from calfnet.errors import CalfnetError
from calfnet.pruning.settings import Cut
from calfnet.sweep.ranking import best_of, front, verdict
from calfnet.sweep.recipe import Candidate, Goal, Resources
from calfnet.sweep.resources import Share, survey, trials_a_gpu
from calfnet.sweep.search import Chooser
from calfnet.sweep.shelf import Output
from calfnet.sweep.stages import Stage
from calfnet.sweep.stopping import AshaByCost
from calfnet.sweep.trial import Trial
from calfnet.training.settings import Training

DENSE = {
    "val_map50": 0.9,
    "val_map50_95": 0.6,
    "val_map50/class/0": 0.8,
    "val_map50/lighting/night": 0.9,
    "val_images/lighting/night": 60,
    "val_map50/occlusion/heavy": 0.9,
    "val_images/occlusion/heavy": 5,
}


def stage(sp):
    return Stage(dataset="", parent="", training=Training(epochs=8), cut=Cut(sp=sp))


def finished(sp, changes=(), candidate=None):
    trial = Trial(name=f"sp{sp}", stage=stage(sp), candidate=candidate)
    metrics = {**DENSE, "gflops": 12 / sp, "latency_ms": 2 + 12 / sp, **dict(changes)}
    trial.finish(Output(weights="", metrics=metrics, history=[], scales=[]))
    return trial


@pytest.mark.parametrize(
    ("changes", "qualifies"),
    [
        ({"val_map50": 0.891}, True),
        ({"val_map50": 0.889}, False),
        ({"val_map50/class/0": 0.6}, False),
        ({"val_map50/lighting/night": 0.864}, False),
        ({"val_map50/occlusion/heavy": 0.1}, True),
        ({"val_map50_95": 0.57}, False),
        ({"test_map50": 0}, True),
    ],
)
def test_best_is_the_cheapest_that_holds_up_on_validation(changes, qualifies):
    trials = [finished(2), finished(6, changes)]
    assert best_of(trials, DENSE, Goal()) is trials[qualifies]


def test_latency_decides_and_its_budget_binds():
    slow, quick = finished(6, {"latency_ms": 9}), finished(3, {"latency_ms": 5})
    assert best_of([slow, quick], DENSE, Goal()) is quick
    assert best_of([slow, quick], DENSE, Goal(objective="gflops")) is slow
    assert best_of([slow, quick], DENSE, Goal(objective="gflops", max_latency_ms=6)) is quick
    assert "the fastest takes 5.0 ms" in verdict([slow, quick], DENSE, Goal(max_latency_ms=4), [])


def test_the_front_keeps_what_wins_on_any_one_count():
    small = finished(2, {"latency_ms": 9, "params": 1, "val_map50": 0.7})
    quick = finished(3, {"latency_ms": 1, "params": 9, "val_map50": 0.8})
    beaten = finished(4, {"latency_ms": 2, "params": 9, "val_map50": 0.75})
    exact = finished(5, {"latency_ms": 9, "params": 9})
    assert front([small, quick, beaten, exact], "latency_ms", "params") == [small, quick, exact]


def test_a_stopped_trial_never_ranks():
    stopped = Trial(name="x", stage=stage(9), state="stopped", metrics={**DENSE, "gflops": 1})
    trials = [
        stopped,
        finished(2, {"val_map50": 0.95}),
        finished(3),
        finished(2.5, {"val_map50": 0.5}),
    ]
    assert best_of(trials, DENSE, Goal()).name == "sp3"
    assert [trial.name for trial in front(trials, "gflops")] == ["sp3", "sp2"]


def test_with_no_qualifier_the_verdict_says_so_and_why():
    statement = verdict([finished(3, {"val_map50/class/0": 0.2})], DENSE, Goal(), ["lying"])
    assert statement.startswith("No model qualifies")
    assert "20.0 against 80.0 for lying" in statement


def test_the_search_homes_in_on_the_largest_sp_that_holds_and_repeats_nothing():
    candidates = [Candidate(sp, sr, "lamp") for sp in range(2, 32) for sr in (0, 0.001, 0.01)]

    def outcome(candidate):
        if candidate.sr == 0.01:
            return Trial(name="", stage=stage(candidate.sp), candidate=candidate, state="stopped")
        loss = 0.01 * max(0, candidate.sp - 11)
        return finished(candidate.sp, {"val_map50": 0.895 - loss}, candidate)

    found = []
    for seed in range(0, 500, 100):
        trials = list(
            Chooser(dict.fromkeys(candidates), Goal(), DENSE, seed).proposals([], 16, outcome)
        )
        assert len({trial.candidate for trial in trials}) == 16
        found.append(best_of(trials, DENSE, Goal()).candidate.sp)
    assert sorted(found)[1] >= 10


def test_with_screening_few_fine_tunes_find_the_fastest_that_holds():
    def scored(candidate, recovered):
        loss = max(0, 0.004 * candidate.sp - recovered)
        trial = finished(candidate.sp, {"val_map50": 0.9005 - loss}, candidate)
        return trial if recovered else replace(trial, stage=trial.stage.screen())

    candidates = [Candidate(sp, 0, "lamp") for sp in range(2, 40)]
    screened = {candidate: scored(candidate, 0) for candidate in candidates}
    for seed in range(0, 500, 100):
        chooser = Chooser(screened, Goal(), DENSE, seed)
        trials = list(chooser.proposals([], 38, lambda candidate: scored(candidate, 0.038)))
        assert trials[0].candidate.sp == 2
        assert best_of(trials, DENSE, Goal()).candidate.sp == 12
        assert len(trials) <= 12


def test_a_weak_trial_is_stopped_only_beside_one_of_like_cost():
    scheduler = AshaByCost()

    def decision(sp, map50, epoch=2):
        trial = SimpleNamespace(trial_id=f"{sp}-{map50}", config={"stage": lambda: stage(sp)})
        scheduler.on_trial_add(None, trial)
        result = {"calfnet/epoch": epoch, "calfnet/val_map50": map50}
        return scheduler.on_trial_result(None, trial, result)

    assert decision(3, 0.9) == "CONTINUE"
    assert decision(3.2, 0.5) == "STOP"
    assert decision(8, 0.4) == "CONTINUE"
    assert decision(3, 0.1, epoch=0) == decision(3, 0.2, epoch=8) == "CONTINUE"


def nodes(*resources):
    return [{"Alive": True, "Resources": each} for each in resources]


def test_trials_split_the_cores_of_a_machine_without_gpus():
    cluster = survey(nodes({"CPU": 2}), Resources())
    assert (cluster.share(1), cluster.share(6)) == (Share(2, 0), Share(1, 0))
    assert cluster.slots(Share(1, 0)) == 2


def test_trials_spread_over_gpus_before_they_share_one():
    cluster = survey(nodes({"CPU": 4}, {"CPU": 16, "GPU": 2}, {"CPU": 16, "GPU": 2}), Resources())
    assert cluster.share(40) == Share(8, 1)
    packing = type(cluster)(nodes=cluster.nodes, asked=cluster.asked, trials_a_gpu=3)
    assert (packing.share(4), packing.share(40)) == (Share(8, 1), Share(2, 0.333))
    assert packing.slots(packing.share(40)) == 12
    assert [trials_a_gpu(gib * 2**30, 24 * 2**30) for gib in (0.1, 4, 30)] == [8, 3, 1]


@pytest.mark.parametrize(
    ("asked", "message"),
    [(Resources(gpus=1), "has no GPU"), (Resources(cpus=3), "no node has more than 2")],
)
def test_a_request_that_would_wait_for_ever_is_refused(asked, message):
    with pytest.raises(CalfnetError, match=message):
        survey(nodes({"CPU": 2}), asked)

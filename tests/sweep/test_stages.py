from dataclasses import replace

import pytest
import torch

from calfnet.pruning.settings import Cut
from calfnet.sweep import stages
from calfnet.sweep.loading import load_recipe
from calfnet.sweep.records import Output
from calfnet.sweep.space import Space
from calfnet.sweep.stages import Context, Stage, sparsity_run
from calfnet.training.settings import Training

POINT = {"sp": 4.0, "sr": 0.001, "method": "lamp", "drop": "P2", "activation": "same", "imgsz": 64}


def test_a_key_holds_all_that_changes_the_result_and_nothing_else(monkeypatch):
    stage = Stage(dataset="d", parent="p", training=Training(), cut=Cut(sp=3))
    assert stage.key == replace(stage, cut=Cut(sp=3.0), sr=0).key
    assert stage.key != replace(stage, workers=2).key
    for dtype in ("float32", "bfloat16"):
        monkeypatch.setattr(stages, "fastest_dtype", lambda _, dtype=dtype: getattr(torch, dtype))
        named = [replace(stage, training=Training(precision=p)) for p in ("float32", "bfloat16")]
        assert [each.training.precision for each in named if each.key == stage.key] == [dtype]


def trained(monkeypatch, score, *settings, **changes):
    """Weights are named after their epochs of sparsity training, which `score` rates a cut by."""
    ran = []

    def run_stage(stage, *_):
        if stage.cut:
            scores = dict.fromkeys(("val_map50", "val_map50_95"), score(int(stage.parent)))
            return Output(weights="cut", metrics=scores)
        ran.append(stage)
        return Output(weights=str(int(stage.parent) + stage.training.epochs), metrics={})

    monkeypatch.setattr(stages, "run_stage", run_stage)
    point = POINT | changes
    space = Space({key: [value] for key, value in point.items()}, 64, {("P2", "lamp"): [Cut(sp=9)]})
    recipe, dense = load_recipe("default", settings), Output(weights="0", metrics={})
    context = Context(cache=None, dataset="", recipe=recipe, space=space, dense=dense)
    return int(sparsity_run(context, point, lambda event: None)), ran


@pytest.mark.parametrize(("peak", "epochs", "kept"), [(0, 20, 10), (40, 80, 40), (9000, 500, 500)])
def test_sparsity_training_is_one_run_that_ends_when_cuts_no_longer_gain(
    monkeypatch, peak, epochs, kept
):
    best, ran = trained(monkeypatch, lambda done: 0.5 + 0.002 * (peak - abs(done - peak)))
    assert (sum(stage.training.epochs for stage in ran), best) == (epochs, kept)
    assert [stage.drop for stage in ran] == ["P2", *["none"] * (len(ran) - 1)]


def test_without_screening_it_runs_in_full_and_without_a_penalty_once(monkeypatch):
    assert trained(monkeypatch, None, "search.screen=false")[0] == 500
    assert trained(monkeypatch, None, sr=0.0)[0] == 10

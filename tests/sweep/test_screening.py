"""When sparsity training goes on, and which cuts are tried, given stages of known outcome."""

from types import SimpleNamespace

import pytest

from calfnet.sweep.loading import load_recipe
from calfnet.sweep.recipe import Parent
from calfnet.sweep.screening import Screening
from calfnet.sweep.shelf import Output
from calfnet.sweep.stages import Stage
from calfnet.sweep.trial import Trial


def screening_with(score, *changes):
    """A parent's weights are named after its epochs, which `score` gets along with the sp."""
    recipe = load_recipe("default", ["search.sr=0,0.001", "search.drop=none", *changes])

    def run(trials, count):
        for trial in trials:
            stage = trial.stage
            value = score(int(stage.parent), stage.cut.sp) if stage.cut else 0.9
            metrics = {"val_map50": value, "val_map50_95": value}
            epochs = str(stage.training.epochs * bool(stage.sr))
            trial.finish(Output(weights=epochs, metrics=metrics, history=[], scales=[]))

    dense = Trial(name="dense", stage=Stage(dataset="", parent="0", training=recipe.dense))
    run([dense], 1)
    plan = {each: recipe.search.cut(each) for each in recipe.search.candidates()}
    screening = Screening(SimpleNamespace(run=run), recipe, plan, dense)
    screening.grow({candidate.parent for candidate in plan})
    return screening


@pytest.mark.parametrize(
    ("peak", "tried", "kept"),
    [(0, [10], 10), (30, [10, 30, 90], 30), (9000, [10, 30, 90, 270, 500], 500)],
)
def test_sparsity_training_grows_while_it_helps_up_to_the_cap(peak, tried, kept):
    screening = screening_with(lambda epochs, sp: 0.5 + 0.0005 * (peak - abs(epochs - peak)))
    assert [t.stage.training.epochs for t in screening.trials if t.stage.sr] == tried
    assert screening.parents[Parent(0.001, False)].weights == str(kept)
    assert {t.stage.parent for c, t in screening.screened.items() if c.sr} == {str(kept)}
    assert len({trial.name for trial in screening.trials}) == len(screening.trials)


def test_without_screening_sparsity_training_runs_in_full():
    (trial,) = screening_with(None, "search.screen=false").trials
    assert (trial.name, trial.stage.training.epochs) == ("sparse-sr0.001", 500)


def test_no_cut_goes_deeper_than_a_hopeless_one():
    screening = screening_with(lambda epochs, sp: 0.8 if sp < 4 else 0.1)
    assert {candidate.sp for candidate in screening.screened} == {2, 3, 4.5}

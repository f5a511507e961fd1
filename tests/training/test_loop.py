from dataclasses import replace

import pytest
import torch

from calfnet.errors import CalfnetError
from calfnet.evaluation.accuracy import evaluate
from calfnet.evaluation.predictor import torch_predictor
from calfnet.models.weights import widths_of
from calfnet.training.loop import Checkpoints, train
from calfnet.training.settings import Training
from calfnet.training.sparsity import (
    PAPER_IMAGES,
    Sparsity,
    near_zero_share,
    pulls,
    scales_of,
)
from tests.networks import same_weights


@pytest.fixture
def few(pen):
    return replace(pen, samples=pen.split("train")[:32] + pen.split("val")[:2])


def test_training_learns_the_pen(dense, pen):
    assert evaluate(torch_predictor(dense), pen.split("test"), pen.classes).map50 > 0.3
    assert dense.synthetic


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA's kernels are not deterministic")
@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_a_resumed_run_ends_with_the_very_same_weights(narrow, few, optimizer):
    settings, sparsity = (
        Training(epochs=4, batch=8, accumulate=3, optimizer=optimizer),
        Sparsity(1e-4),
    )
    saved, epochs = [], []
    keeping = Checkpoints(load=lambda: None, save=saved.append, seconds=0)
    whole = train(narrow, few, settings, sparsity=sparsity, checkpoints=keeping)
    resaved = []
    resuming = Checkpoints(load=lambda: saved[1], save=resaved.append, seconds=0)
    resumed = train(
        narrow, few, settings, sparsity=sparsity, checkpoints=resuming, report=epochs.append
    )
    assert same_weights(resumed, whole)
    assert not same_weights(whole, narrow)
    assert widths_of(resumed.network) == widths_of(narrow.network)
    assert [metrics["epoch"] for metrics in epochs] == [1, 2, 3, 4]
    assert len(resaved) == 1


def test_the_penalty_empties_channels_and_its_absence_does_not(dense, pen):
    settings = Training(epochs=5, learning_rate=0.01)
    assert near_zero_share(train(dense, pen, settings, sparsity=Sparsity(0.001)).network) > 0.3
    assert near_zero_share(dense.network) < 0.01


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"batch": 4},
        {"batch": 8, "accumulate": 2},
        {"epochs": 4},
        {"precision": "bfloat16", "epochs": 1, "batch": 32},
        {"precision": "float16", "epochs": 1, "batch": 32},
    ],
)
def test_sr_pulls_as_far_at_any_batch_length_and_precision(narrow, few, change, monkeypatch):
    # With next to no learning, the penalty is all that moves the scales from 1.
    monkeypatch.setattr("calfnet.training.sparsity.LONGEST_STEP", 1e-9)
    settings = Training(epochs=2, optimizer="sgd", learning_rate=1e-9, precision="float32")
    trained = train(narrow, few, replace(settings, **change), sparsity=Sparsity(0.0002))
    paper_steps, mean_rate = 500 * 2334 / 64, 0.005
    expected = 1 - 0.0002 * paper_steps * mean_rate / (1 - 0.937)
    assert torch.cat(scales_of(trained.network)).tolist() == pytest.approx(
        [expected] * len(torch.cat(scales_of(narrow.network))), abs=0.01
    )


def test_a_run_longer_than_the_paper_s_pulls_further():
    short, paper, long = (sum(pulls(0.01, [1, 0.5], n * PAPER_IMAGES)) for n in (0.1, 1, 3))
    assert (short, long) == pytest.approx((paper, 3 * paper))


def test_divergence_is_an_error_that_names_its_epoch(narrow, few):
    with pytest.raises(CalfnetError, match="diverged in epoch"):
        train(narrow, few, Training(epochs=3, learning_rate=1e30, optimizer="sgd"))


@pytest.mark.parametrize(
    ("fitness", "places"),
    [
        (lambda epoch: 0.3 + 0.01 * epoch, list(range(40))),
        (lambda epoch: 0.3 + 0.01 * min(epoch, 8), [*range(14), *range(30, 40)]),
        (lambda epoch: 0.01, list(range(40))),
    ],
    ids=["gaining", "levelled off", "slow to start"],
)
def test_a_run_that_no_longer_gains_skips_to_its_last_epochs(
    narrow, few, monkeypatch, fitness, places
):
    ran, history = [], []
    monkeypatch.setattr(
        "calfnet.training.loop.Trainer.run_epoch", lambda _, place: ran.append(place) or [1, 1, 1]
    )
    monkeypatch.setattr(
        "calfnet.training.loop.validation_metrics",
        lambda *_: dict.fromkeys(("val_map50", "val_map50_95"), fitness(len(ran))),
    )
    train(narrow, few, Training(epochs=40, patience=6), report=history.append)
    assert ran == places
    assert [metrics["epoch"] for metrics in history] == list(range(1, len(places) + 1))
    assert "val_map50" in history[-1]

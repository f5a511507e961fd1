from dataclasses import replace

import pytest

from calfnet.training import fine_tuning
from calfnet.training.fine_tuning import fine_tune
from calfnet.training.settings import Training
from tests.networks import same_weights


def test_fine_tuning_that_does_harm_gives_back_its_start(dense, pen):
    harmful, epochs = Training(epochs=1, learning_rate=1), []
    assert same_weights(fine_tune(dense, pen, harmful, report=epochs.append), dense)
    assert [metrics["epoch"] for metrics in epochs] == [0, 1]
    assert epochs[0]["val_map50"] > epochs[1]["val_map50"]


@pytest.mark.parametrize(
    ("unlike", "ease", "mosaic"), [(0, True, False), (0, False, True), (8, True, True)]
)
def test_augmentation_is_eased_only_if_validation_scores_like_training(
    square_detector, squares, monkeypatch, unlike, ease, mosaic
):
    def train(detector, dataset, settings, report):
        used.append(settings.augmentation.mosaic)
        report({"val_map50": 0, "val_map50_95": 0})

    # A quarter of the validation images may get the labels of others.
    samples, used = list(squares.samples), []
    for index in range(-unlike, 0):
        samples[index] = replace(samples[index], boxes=samples[index + unlike].boxes)
    monkeypatch.setattr(fine_tuning, "train", train)
    fine_tune(square_detector, replace(squares, samples=tuple(samples)), Training(ease=ease))
    assert used == [mosaic]

"""Measuring the models that a search ends with. Nothing here chooses among them."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from calfnet.data.dataset import Dataset
from calfnet.data.letterbox import input_shape
from calfnet.deploy.formats import export_onnx
from calfnet.deploy.latency import time_predictor
from calfnet.deploy.runtimes import open_predictor
from calfnet.sweep.journal import Journal
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.stages import scores_of
from calfnet.sweep.trial import Trial

TIMED_SECONDS = 0.5


def measure_finalists(
    trials: Sequence[Trial], dataset: Dataset, shelf: Shelf, journal: Journal
) -> None:
    """Export each, time it on this machine now that no trial runs, and score the test split."""
    sizes = [(sample.height, sample.width) for sample in dataset.samples]
    for trial in {trial.name: trial for trial in trials}.values():
        detector = shelf.detector(trial.weights)
        with tempfile.TemporaryDirectory() as folder:
            export_onnx(
                detector, path := Path(folder, "model.onnx"), input_shape(sizes, detector.imgsz)
            )
            latency = time_predictor(open_predictor(path), seconds=TIMED_SECONDS)
            journal.run_of(trial).log_file(path, "model")
        tested = scores_of(detector, dataset, "test") if dataset.split("test") else {}
        journal.log_final(trial, {"latency_ms": latency.median_ms, **tested})

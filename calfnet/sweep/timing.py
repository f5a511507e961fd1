"""Timing a sweep's models in the target runtime, at moments when no trial runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from calfnet.data.dataset import Dataset
from calfnet.data.letterbox import input_shape
from calfnet.deploy.formats import export_onnx
from calfnet.deploy.latency import runtime_predictor, time_in_turns
from calfnet.deploy.runtimes import open_predictor
from calfnet.evaluation.predictor import Predictor
from calfnet.progress import progress
from calfnet.sweep.journal import Journal
from calfnet.sweep.ranking import affordable, front
from calfnet.sweep.recipe import Candidate, Goal
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.trial import Trial

SECONDS_A_MODEL = 0.5
QUIET_PERCENT, SETTLING_SECONDS = 20, 8


def time_trials(
    trials: Sequence[Trial], goal: Goal, dataset: Dataset, journal: Journal, again: bool = False
) -> None:
    """Give each its `latency_ms`. A resumed sweep gets its earlier times, and so its choices."""
    known = journal.timings(trials)
    if again or not known:
        predictors = [
            _predictor(trial, goal, dataset, journal.shelf)
            for trial in progress(trials, "exporting")
        ]
        _settle()
        known = [each.median_ms for each in time_in_turns(predictors, SECONDS_A_MODEL)]
        journal.keep_timings(trials, known)
    for trial, latency in zip(trials, known, strict=True):
        journal.log_final(trial, {"latency_ms": latency})


def onnx_of(trial: Trial, dataset: Dataset, shelf: Shelf) -> Path:
    """A trial's export in the shape of the data's images, made once on this machine."""
    path = shelf.path(trial.weights).with_name(dataset.version) / "model.onnx"
    if not path.exists():
        detector = shelf.detector(trial.weights)
        export_onnx(detector, path, input_shape(dataset.sizes, detector.imgsz))
    return path


def _predictor(trial: Trial, goal: Goal, dataset: Dataset, shelf: Shelf) -> Predictor:
    if goal.runtime == "onnx":
        return open_predictor(onnx_of(trial, dataset, shelf), goal.threads)
    detector = shelf.detector(trial.weights)
    return runtime_predictor(detector, goal.runtime, dataset.sizes, goal.threads)


def _settle() -> None:
    """Ray's workers keep the cores busy for some seconds after their last trial."""
    for _ in range(2 * SETTLING_SECONDS):
        if psutil.cpu_percent(0.5) < QUIET_PERCENT:
            return


def shortlist(
    screened: Mapping[Candidate, Trial], goal: Goal, dataset: Dataset, journal: Journal
) -> dict[Candidate, Trial]:
    """The screened candidates within the budget that no cheaper one matches in accuracy."""
    # With the same layers and input, more GFLOPs take more time, which saves timing the rest.
    alike: dict[tuple[str, int], list[Trial]] = {}
    for candidate, trial in sorted(screened.items()):
        alike.setdefault((candidate.drop, candidate.imgsz), []).append(trial)
    trials = [trial for each in alike.values() for trial in front(each, "gflops")]
    if trials and goal.is_timed:
        time_trials(trials, goal, dataset, journal)
    return {t.candidate: t for t in front(affordable(trials, goal), goal.cost) if t.candidate}

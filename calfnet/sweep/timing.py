"""Timing a sweep's models in the target runtime, at moments when no trial runs."""

from collections.abc import Mapping, Sequence

import psutil

from calfnet.data.dataset import Dataset
from calfnet.deploy.latency import runtime_predictor, time_in_turns
from calfnet.progress import progress
from calfnet.sweep.journal import Journal
from calfnet.sweep.ranking import affordable, front
from calfnet.sweep.recipe import Candidate, Goal
from calfnet.sweep.trial import Trial

SECONDS_A_MODEL = 0.5
QUIET_PERCENT, SETTLING_SECONDS = 20, 8


def time_trials(
    trials: Sequence[Trial], goal: Goal, dataset: Dataset, journal: Journal, again: bool = False
) -> None:
    """Give each its `latency_ms`. A resumed sweep gets its earlier times, and so its choices."""
    known = journal.timings(trials)
    if again or not known:
        sizes = [(sample.height, sample.width) for sample in dataset.samples]
        predictors = [
            runtime_predictor(journal.shelf.detector(t.weights), goal.runtime, sizes, goal.threads)
            for t in progress(trials, "exporting")
        ]
        _settle()
        known = [each.median_ms for each in time_in_turns(predictors, SECONDS_A_MODEL)]
        journal.keep_timings(trials, known)
    for trial, latency in zip(trials, known, strict=True):
        journal.log_final(trial, {"latency_ms": latency})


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

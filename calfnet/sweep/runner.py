"""Running trials on Ray Tune. Workers compute and report; the driver alone keeps the records."""

import contextlib
import logging
import math
import os
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from ray import tune
from ray.tune.search import BasicVariantGenerator, Searcher

from calfnet.errors import CalfnetError
from calfnet.hardware import release_freed_memory
from calfnet.services.gpus import use_given_device
from calfnet.services.nodes import this_place
from calfnet.services.resources import Share
from calfnet.sweep.records import Point, Progress, Trial
from calfnet.sweep.run_logger import RunLogger
from calfnet.sweep.stages import Report
from calfnet.training.loop import OutOfMemoryError

# A trial whose worker is lost goes on from its checkpoint this many times.
RETRIES = 5
TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",  # The search says how many are drawn at once.
    "RAY_AIR_NEW_OUTPUT": "0",
}

Work = Callable[[Point, Report], None]


def run_trials(
    work: Work,
    trials: Searcher | Sequence[Point],
    share: Share,
    logger: RunLogger,
    reason_to_stop: Callable[[Trial], str] = lambda trial: "",
    deadline: float = math.inf,
) -> None:
    """Run `work` for each config that a search draws, or that is given. Its `name` is its trial's.

    Past the deadline, by `time.monotonic`, trials are stopped and keep their checkpoints.
    """
    if not trials or is_past(deadline):
        return
    os.environ.update(TUNE_SETTINGS)
    # It would complain of the result files that Tune was told not to write.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    is_search = isinstance(trials, Searcher)
    # Ray prints its notices on standard output, which belongs to the command's result.
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(sys.stderr),
        _interruptible() as interrupts,
    ):
        tune.Tuner(
            tune.with_resources(
                _trainable(work, share.cpus), {"cpu": share.cpus, "gpu": share.gpus}
            ),
            param_space={} if is_search else tune.grid_search(list(trials)),
            tune_config=tune.TuneConfig(
                search_alg=trials if is_search else BasicVariantGenerator(),
                num_samples=-1 if is_search else 1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            # Checkpoints are in calfnet's store, so nodes need no shared folder for Tune's.
            run_config=tune.RunConfig(
                storage_path=folder,
                verbose=0,
                stop=_Stopper(logger, reason_to_stop, deadline, interrupts),
                callbacks=[logger],
                failure_config=tune.FailureConfig(max_failures=RETRIES),
            ),
        ).fit()


def is_past(deadline: float) -> bool:
    return time.monotonic() > deadline


def _trainable(work: Work, threads: int) -> Callable[[Point], None]:
    def trainable(config: Point) -> None:
        torch.set_num_threads(threads)
        # Numba's lock has a tracking process, which Ray ends before the worker itself.
        warnings.filterwarnings("ignore", "resource_tracker: process died")
        release_freed_memory()  # That of the worker's last trial, which had another thread.
        attempt(work, config, lambda event: tune.report({"event": event}))

    return trainable


def attempt(work: Work, config: Point, report: Report) -> None:
    """A fault that would only happen again is reported, where Tune would retry the trial."""
    try:
        use_given_device()
        work(config, lambda event: report(replace(event, place=this_place())))
    except (CalfnetError, torch.OutOfMemoryError) as error:
        is_crowded = isinstance(error, OutOfMemoryError | torch.OutOfMemoryError)
        report(Progress(trial=config["name"], failure=str(error), out_of_memory=is_crowded))


class _Stopper(tune.Stopper):
    """Judges a trial by what it reported before, since Tune asks ahead of its callbacks."""

    def __init__(
        self,
        logger: RunLogger,
        reason_to_stop: Callable[[Trial], str],
        deadline: float,
        interrupts: list[Any],
    ) -> None:
        self.logger, self.reason_to_stop = logger, reason_to_stop
        self.deadline, self.interrupts = deadline, interrupts

    def __reduce__(self) -> tuple[type, tuple]:
        return str, ()

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        trial = self.logger.sweep.trial(result["config"]["name"])
        if not trial or trial.state != "running" or result["event"].output:
            return False
        trial.reason = self.reason_to_stop(trial)
        return bool(trial.reason)

    def stop_all(self) -> bool:
        return bool(self.interrupts) or is_past(self.deadline)


@contextlib.contextmanager
def _interruptible() -> Iterator[list[Any]]:
    """Holds a Ctrl-C back until Tune has given up its workers. A second one waits for nothing."""
    interrupts: list[Any] = []
    handler = signal.getsignal(signal.SIGINT)
    signal.signal(
        signal.SIGINT, lambda *_: interrupts.append(signal.signal(signal.SIGINT, handler))
    )
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, handler)
    if interrupts:
        raise KeyboardInterrupt

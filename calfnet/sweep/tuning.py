"""Running trials on Ray Tune. Workers compute and report; the driver alone keeps the records."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from ray import tune
from ray.tune.search import ConcurrencyLimiter, Searcher

from calfnet.errors import CalfnetError
from calfnet.store.objects import Store
from calfnet.sweep.resources import Cluster, Share
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.stages import Stage, run_stage
from calfnet.sweep.stopping import AshaByCost
from calfnet.sweep.trial import Trial
from calfnet.training.loop import Metrics, OutOfMemoryError

# A trial whose worker is lost goes on from its checkpoint this many times.
RETRIES = 5
TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class Observer(Protocol):
    def began(self, trial: Trial) -> None: ...
    def progressed(self, trial: Trial, metrics: Metrics) -> None: ...
    def ended(self, trial: Trial) -> None: ...


def run_trials(
    trials: Iterable[Trial],
    count: int,
    cluster: Cluster,
    store: Store,
    observer: Observer,
    early_stopping: bool = False,
) -> None:
    """Bring `count` trials to an end. The next is drawn from `trials` only when a slot is free."""
    share = cluster.share(max(count, 1))
    drawn = _tune(trials, share, cluster, store, observer, early_stopping)
    crowded = [trial for trial in drawn if trial.out_of_memory and 0 < share.gpus < 1]
    for trial in crowded:
        trial.state = "waiting"
    _tune(crowded, Share(share.cpus, 1), cluster, store, observer, False)


def _tune(
    trials: Iterable[Trial],
    share: Share,
    cluster: Cluster,
    store: Store,
    observer: Observer,
    early_stopping: bool,
) -> list[Trial]:
    feed = _Feed(trials, Shelf(store), observer)
    if not feed.peek():
        return []
    os.environ.update(TUNE_SETTINGS)
    # It would complain of the result files that Tune was told not to write.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    slots = max(1, cluster.slots(share))
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(slots)
    seconds = cluster.asked.checkpoint_seconds

    def work(config: dict[str, Any]) -> None:
        _work(config["stage"](), store, share.cpus, seconds)

    # Ray prints its notices on standard output, which belongs to the command's result.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        tune.Tuner(
            tune.with_resources(work, {"cpu": share.cpus, "gpu": share.gpus}),
            tune_config=tune.TuneConfig(
                search_alg=ConcurrencyLimiter(_Draws(feed), slots),
                scheduler=AshaByCost() if early_stopping else None,
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            # Checkpoints are in calfnet's store, so nodes need no shared folder for Tune's.
            run_config=tune.RunConfig(
                storage_path=folder,
                verbose=0,
                callbacks=[_Relay(feed)],
                failure_config=tune.FailureConfig(max_failures=RETRIES),
            ),
        ).fit()
    return list(feed.running.values())


def _work(stage: Stage, store: Store, threads: int, checkpoint_seconds: float) -> None:
    torch.set_num_threads(threads)
    tune.report({"started": True})  # Tune prints a notice for a trial that ends with no result.
    if Shelf(store).output(stage.key):
        return
    try:
        checkpoints = Shelf(store).checkpoints(stage.key, checkpoint_seconds)
        run_stage(stage, store, lambda metrics: tune.report({"calfnet": metrics}), checkpoints)
    except (CalfnetError, torch.OutOfMemoryError) as error:
        # Tune would try it again, and the same would happen.
        crowded = isinstance(error, OutOfMemoryError | torch.OutOfMemoryError)
        tune.report({"failure": str(error), "out_of_memory": crowded})


class _Feed:
    """The trials that need a worker. Those that the store has an output for end on the spot."""

    def __init__(self, trials: Iterable[Trial], shelf: Shelf, observer: Observer) -> None:
        self.shelf, self.observer = shelf, observer
        self.running: dict[str, Trial] = {}
        self._trials = iter(trials)
        self._next: Trial | None = None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        """Tune snapshots its searcher and callbacks. A sweep resumes from the store instead."""
        return str, ()

    def peek(self) -> Trial | None:
        while not self._next and (trial := next(self._trials, None)):
            if trial.state != "waiting":
                continue
            self.observer.began(trial)
            if output := self.shelf.output(trial.stage.key):
                trial.finish(output)
                self.observer.ended(trial)
            else:
                self._next = trial
        return self._next

    def take(self, tune_id: str) -> Trial | None:
        trial, self._next = self.peek(), None
        if trial:
            self.running[tune_id] = trial
        return trial


class _Draws(Searcher):
    """Hands Tune the feed's trials."""

    def __init__(self, feed: _Feed) -> None:
        super().__init__()
        self.feed = feed

    def suggest(self, trial_id: str) -> Any:
        if trial := self.feed.take(trial_id):
            stage = trial.stage  # In a closure, because Tune takes records apart.
            return {"stage": lambda: stage}
        return Searcher.FINISHED

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """`_Relay` has recorded the outcome, and the next draw reads it."""

    def save(self, checkpoint_path: str) -> None:
        """See `_Feed.__reduce__`."""
        with open(checkpoint_path, "wb"):  # noqa: PTH123
            pass


class _Relay(tune.Callback):
    """Passes Tune's events on to the trials and their observer."""

    def __init__(self, feed: _Feed) -> None:
        self.feed = feed

    def on_trial_result(self, trial: Any, result: dict[str, Any], **_: Any) -> None:
        own = self.feed.running[trial.trial_id]
        if "failure" in result:
            own.state, own.reason = "failed", result["failure"]
            own.out_of_memory = result["out_of_memory"]
        elif "calfnet" in result:
            own.metrics |= result["calfnet"]
            self.feed.observer.progressed(own, result["calfnet"])

    def on_trial_complete(self, trial: Any, **_: Any) -> None:
        own, shelf = self.feed.running[trial.trial_id], self.feed.shelf
        if output := shelf.output(own.stage.key):
            own.finish(output)
        elif own.state != "failed":
            own.state = "stopped"
            own.reason = f"behind trials of like cost at epoch {own.metrics.get('epoch', 0):g}"
            shelf.drop_checkpoint(own.stage.key)
        self.feed.observer.ended(own)

    def on_trial_error(self, trial: Any, **_: Any) -> None:
        own = self.feed.running[trial.trial_id]
        own.state, own.reason = "failed", str(trial.get_error()).strip().splitlines()[-1]
        self.feed.observer.ended(own)

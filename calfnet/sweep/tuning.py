"""Running trials on Ray Tune. Workers compute and report; the driver alone keeps the records."""

import contextlib
import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from ray import tune
from ray.tune.search import Searcher

from calfnet.errors import CalfnetError
from calfnet.hardware import release_freed_memory
from calfnet.progress import say
from calfnet.services.nodes import this_place
from calfnet.store.objects import Store
from calfnet.sweep.mailbox import Mailbox, open_mailbox
from calfnet.sweep.resources import Cluster, Share
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.stages import Stage, run_stage
from calfnet.sweep.stopping import AshaByCost
from calfnet.sweep.trial import Trial
from calfnet.training.loop import Checkpoints, Metrics, OutOfMemoryError

# A trial whose worker is lost goes on from its checkpoint this many times.
RETRIES = 5
# An autoscaler sees demand for at least this many more trials at a time.
WAITING_TICKETS = 16
OUT_OF_TIME = "out of time"
TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class Observer(Protocol):
    def began(self, trial: Trial) -> None: ...
    def progressed(self, trial: Trial, metrics: Metrics) -> None: ...
    def ended(self, trial: Trial) -> None: ...


Compute = Callable[[Stage, Store, Callable[[Metrics], None], Checkpoints], None]


def run_trials(
    trials: Iterable[Trial],
    count: int,
    cluster: Cluster,
    store: Store,
    observer: Observer,
    early_stopping: bool = False,
    deadline: float | None = None,
    compute: Compute = run_stage,
) -> None:
    """Bring about `count` trials to an end. Each is drawn from `trials` when a worker is ready."""
    shelf, share = Shelf(store), cluster.share(max(count, 1))
    feed = _Feed(trials, count, shelf, observer, deadline)
    if not feed.peek():
        return
    _tune(feed, share, cluster, early_stopping, compute)
    crowded = [t for t in feed.started.values() if t.out_of_memory and 0 < share.gpus < 1]
    for trial in crowded:
        trial.state = "waiting"
    feed = _Feed(crowded, len(crowded), shelf, observer, deadline)
    _tune(feed, Share(share.cpus, 1), cluster, False, compute)
    # Not before the work: a sweep that has paused for long needs its own old checkpoints.
    shelf.drop_old_checkpoints()


def _tune(
    feed: "_Feed", share: Share, cluster: Cluster, early_stopping: bool, compute: Compute
) -> None:
    if not feed.peek():
        return
    os.environ.update(TUNE_SETTINGS)
    # It would complain of the result files that Tune was told not to write.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(cluster.slots(share) + WAITING_TICKETS)
    shelf, seconds = feed.shelf, cluster.asked.checkpoint_seconds

    def work(config: dict[str, Any]) -> None:
        torch.set_num_threads(share.cpus)
        tune.report({"place": this_place()})
        for stage in mailbox.take(config["ticket"])[-1:]:
            _work(stage, shelf, seconds, compute)

    # Ray prints its notices on standard output, which belongs to the command's result.
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(sys.stderr),
        open_mailbox() as mailbox,
        _Interrupt() as interrupt,
    ):
        tune.Tuner(
            tune.with_resources(work, {"cpu": share.cpus, "gpu": share.gpus}),
            tune_config=tune.TuneConfig(
                search_alg=_Tickets(feed),
                scheduler=_Turns(early_stopping),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            # Checkpoints are in calfnet's store, so nodes need no shared folder for Tune's.
            run_config=tune.RunConfig(
                storage_path=folder,
                verbose=0,
                stop=_Deadline(feed),
                callbacks=[_Relay(feed, mailbox), interrupt],
                failure_config=tune.FailureConfig(max_failures=RETRIES),
            ),
        ).fit()


def _work(stage: Stage, shelf: Shelf, checkpoint_seconds: float, compute: Compute) -> None:
    if shelf.output(stage.key):
        return
    release_freed_memory()  # That of the worker's last trial, which had another thread.
    try:
        checkpoints = shelf.checkpoints(stage.key, checkpoint_seconds)
        compute(stage, shelf.store, lambda metrics: tune.report({"calfnet": metrics}), checkpoints)
    except (CalfnetError, torch.OutOfMemoryError) as error:
        # Tune would try it again, and the same would happen.
        crowded = isinstance(error, OutOfMemoryError | torch.OutOfMemoryError)
        tune.report({"failure": str(error), "out_of_memory": crowded})


class _Feed:
    """The trials that need a worker. Those that the store has an output for end on the spot."""

    def __init__(
        self,
        trials: Iterable[Trial],
        count: int,
        shelf: Shelf,
        observer: Observer,
        deadline: float | None,
    ) -> None:
        self.shelf, self.observer, self.deadline = shelf, observer, deadline
        self.tickets: set[str] = set()
        """Tune's ids for the tickets that have no worker yet."""
        self.started: dict[str, Trial] = {}
        self._trials, self._undrawn = iter(trials), count
        self._next: Trial | None = None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        """Tune snapshots its searcher and callbacks. A sweep resumes from the store instead."""
        return str, ()

    def expected(self) -> int:
        """How many more trials may need a worker."""
        return max(0, self._undrawn) + bool(self._next)

    def is_late(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    def peek(self) -> Trial | None:
        while not self._next and (trial := next(self._trials, None)):
            self._undrawn -= 1
            if trial.state != "waiting":
                continue
            if self.is_late() and not self.shelf.output(trial.stage.key):
                trial.state, trial.reason = "stopped", OUT_OF_TIME
            else:
                self.observer.began(trial)
                self._next = trial
                self.recheck()
        if not self._next:
            self._undrawn = 0
        return self._next

    def recheck(self) -> None:
        if self._next and (output := self.shelf.output(self._next.stage.key)):
            trial, self._next = self._next, None
            trial.finish(output)
            self.observer.ended(trial)

    def trial_for(self, ticket: str) -> Trial | None:
        """The first call draws it. There is none if the trials have run out meanwhile."""
        if ticket in self.tickets:
            self.tickets.remove(ticket)
            if trial := self.peek():
                self.started[ticket], self._next = trial, None
        return self.started.get(ticket)

    def progressed(self, trial: Trial, metrics: Metrics) -> None:
        trial.metrics |= metrics
        self.observer.progressed(trial, metrics)


class _Tickets(Searcher):
    """Gives Tune a blank ticket for each trial to come.

    Waiting tickets are the demand that makes an autoscaler add workers, and they start on any
    node that joins. What a ticket trains is chosen only then, from all results so far.
    """

    def __init__(self, feed: _Feed) -> None:
        super().__init__()
        self.feed = feed

    def suggest(self, trial_id: str) -> Any:
        feed = self.feed
        if len(feed.tickets) < feed.expected() or (not feed.tickets and feed.peek()):
            feed.tickets.add(trial_id)
            return {"ticket": trial_id}
        return None if feed.tickets else Searcher.FINISHED

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """`_Relay` has recorded the outcome, and the next draw reads it."""

    def save(self, checkpoint_path: str) -> None:
        """See `_Feed.__reduce__`."""
        with open(checkpoint_path, "wb"):  # noqa: PTH123
            pass


class _Turns(AshaByCost):
    """Says which ticket gets a worker that has come free, and shows ASHA those with a stage."""

    def __init__(self, early_stopping: bool) -> None:
        super().__init__()
        self.early_stopping = early_stopping

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """A trial that lost its worker, else the newest ticket.

        The oldest may have a worker that is still starting, which Tune would end in exchange.
        """
        waiting = [
            trial
            for trial in reversed(tune_controller.get_trials())
            if trial.status == trial.PENDING and not trial.temporary_state.ray_actor
        ]
        return max(waiting, key=lambda trial: "stage" in trial.config, default=None)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        """A ticket has no stage yet, so ASHA takes it in at its first result."""

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if not (self.early_stopping and "stage" in trial.config):
            return self.CONTINUE
        if "place" in result:
            super().on_trial_add(tune_controller, trial)
        return super().on_trial_result(tune_controller, trial, result)


class _Deadline(tune.Stopper):
    """Stops each trial at its first report past the feed's deadline."""

    def __init__(self, feed: _Feed) -> None:
        self.feed = feed

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self.feed.is_late()

    def stop_all(self) -> bool:
        return False


class _Interrupt(tune.Callback):
    """Passes Ctrl-C through Tune as an error, which alone makes it give its workers back."""

    def __enter__(self) -> "_Interrupt":
        self.pressed, self.handler = False, signal.signal(signal.SIGINT, self._press)
        return self

    def _press(self, *_: Any) -> None:
        self.pressed = True
        signal.signal(signal.SIGINT, self.handler)  # A second one waits for nothing.

    def on_step_begin(self, **_: Any) -> None:
        if self.pressed:
            raise InterruptedError

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, self.handler)
        if self.pressed:
            raise KeyboardInterrupt from None


class _Relay(tune.Callback):
    """Passes Tune's events on to the trials and their observer."""

    def __init__(self, feed: _Feed, mailbox: Mailbox) -> None:
        self.feed, self.mailbox = feed, mailbox

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        """See `_Feed.__reduce__`."""
        return str, ()

    def on_trial_start(self, trial: Any, **_: Any) -> None:
        if own := self.feed.trial_for(trial.trial_id):
            stage = own.stage  # In a closure, because Tune takes records apart.
            trial.config["stage"] = lambda: stage
            self.mailbox.put(trial.trial_id, stage)

    def on_trial_result(self, trial: Any, result: dict[str, Any], **_: Any) -> None:
        if not (own := self.feed.trial_for(trial.trial_id)):
            return
        if "place" in result:
            own.places.append(result["place"])
        elif "failure" in result:
            own.state, own.reason = "failed", result["failure"]
            own.out_of_memory = result["out_of_memory"]
        elif "calfnet" in result:
            self.feed.progressed(own, result["calfnet"])

    def on_trial_complete(self, trial: Any, **_: Any) -> None:
        if not (own := self.feed.trial_for(trial.trial_id)):
            return
        if output := self.feed.shelf.output(own.stage.key):
            own.finish(output)
        elif own.state != "failed" and self.feed.is_late():
            # It keeps its checkpoint and gets no verdict, so a run with more time goes on.
            own.state, own.reason = "stopped", OUT_OF_TIME
            say(f"{own.name}: stopped, {OUT_OF_TIME}")
            return
        elif own.state != "failed":
            own.state = "stopped"
            own.reason = f"behind trials of like cost at epoch {own.metrics.get('epoch', 0):g}"
            self.feed.shelf.drop_checkpoint(own.stage.key)
        self.feed.observer.ended(own)

    def on_trial_error(self, trial: Any, **_: Any) -> None:
        if own := self.feed.trial_for(trial.trial_id):
            own.state, own.reason = "failed", str(trial.get_error()).strip().splitlines()[-1]
            self.feed.observer.ended(own)

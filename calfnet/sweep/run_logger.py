"""Keeping a sweep's records as its trials report: in the store, in MLflow and on the terminal."""

import copy
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray import tune

from calfnet.progress import say
from calfnet.pruning.charts import scales_chart
from calfnet.store.tracking import EXPERIMENT, Run, Status, Tracker
from calfnet.sweep.cache import StageCache
from calfnet.sweep.records import Metrics, Progress, Sweep, Trial, stored_form, write_sweep
from calfnet.training.loop import fitness
from calfnet.training.progress import epoch_line

STATUS: dict[str, Status] = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
SECONDS_BETWEEN_LINES = 15
OUT_OF_TIME, OUT_OF_MEMORY = "out of time", "out of memory: "
# In the sweep's record and report, and not among MLflow's columns.
UNLOGGED = ("val_images/", "val_threshold", "test_images/", "test_map50/", "test_threshold")


class RunLogger(tune.Callback):
    """One parent run for the sweep and one child run for each trial, found again on a resume.

    The store and MLflow are written to from threads, so that Tune's loop waits for neither.
    """

    def __init__(self, sweep: Sweep, tracker: Tracker, run: Run, cache: StageCache) -> None:
        self.sweep, self.tracker, self.run, self.cache = sweep, tracker, run, cache
        self.runs: dict[str, Run] = {}
        self._spoke: dict[str, float] = {}
        self._logged: dict[str, set[tuple[float, ...]]] = {}
        self._to_mlflow, self._to_store = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._pending: list[Future] = []
        self._saving: Future | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        """Tune snapshots its callbacks. A sweep resumes from the store instead."""
        return str, ()

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        self.record(result["event"])

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        own = self.sweep.trial(trial.config["name"])
        if own and own.state == "running":
            self.end(own, "stopped", own.reason)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        failure = str(trial.get_error()).strip().splitlines()[-1]
        self.record(Progress(trial=trial.config["name"], failure=failure))

    def record(self, event: Progress) -> None:
        trial = self.sweep.trial(event.trial)
        assert trial
        is_new = trial.name not in self.runs
        self._later(self.run_of, trial)
        trial.places += [event.place] * (event.place not in ("", *trial.places))
        trial.stages += [event.stage] * (event.stage not in ("", *trial.stages))
        for metrics in event.epochs:
            self._record_epoch(trial, metrics)
        if output := event.output:
            trial.weights, trial.onnx = output.weights, output.onnx
            trial.metrics |= output.metrics
            self.end(trial, "finished", scales=output.scales)
        elif event.failure:
            reason = OUT_OF_MEMORY * event.out_of_memory + event.failure
            parent = self.sweep.trial(trial.parent)
            for each in (t for t in (parent, trial) if t and t.state == "running"):
                self.end(each, "failed", reason)
        elif is_new or event.stage:
            self.save()

    def end(self, trial: Trial, state: Any, reason: str = "", scales: Any = ()) -> None:
        trial.state, trial.reason = state, reason
        if trial.weights:
            reason = f"validation mAP50 {trial.metrics['val_map50']:.3f}"
            reason += f", {trial.metrics['gflops']:.2f} GFLOPs"
        if "predicted_ms" in trial.metrics:
            reason += f", predicted {trial.metrics['predicted_ms']:.2f} ms"
        say(f"{trial.name}: {state}, {reason}")
        self.save()
        self._later(self._log_end, copy.deepcopy(trial), scales)

    def log_final(self, trial: Trial, metrics: Metrics, tags: Mapping[str, Any] = {}) -> None:
        """MLflow's table shows a metric's last step, so the kept model's come after all epochs."""
        run, step = self.run_of(trial), int(trial.metrics.get("epoch", 0)) + 1
        run.log_metrics({k: v for k, v in metrics.items() if not k.startswith(UNLOGGED)}, step)
        run.set_tags(tags)

    def log_model(self, trial: Trial) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            (files := Path(scratch, "model")).mkdir()
            for path in (self.cache.weights(trial.weights), self.cache.export(trial.onnx)):
                shutil.copy(path, files)
            self.run_of(trial).log_model(files)

    def run_of(self, trial: Trial) -> Run:
        if trial.name not in self.runs:
            params = {"stage": trial.kind, **trial.settings}
            run = self.tracker.open_run(EXPERIMENT, trial.name, trial.name, self.run, params)
            run.log_dataset(self.sweep.data, self.sweep.dataset)
            self.runs[trial.name] = run
        return self.runs[trial.name]

    def save(self) -> None:
        if self._saving:
            self._saving.cancel()  # If it still waits its turn, this one takes its place.
        self._saving = self._to_store.submit(write_sweep, self.cache.store, stored_form(self.sweep))

    def wait(self) -> None:
        """Until all so far is in the store, and in MLflow or its outbox."""
        while self._pending:
            self._pending.pop(0).result()
        if self._saving:
            self._saving.result()

    @contextmanager
    def closing(self) -> Iterator[None]:
        """However the block ends, no run is left running."""
        status: Status = "KILLED"
        reason = "interrupted; the same command goes on"
        try:
            yield
            self.save()
            self.wait()
            status, reason = "FINISHED", ""
        except Exception as error:
            status, reason = "FAILED", str(error)
            raise
        finally:
            self._to_mlflow.shutdown()
            self.tracker.close_children(self.run, "KILLED")
            self.run.finish(status, reason)

    def _later(self, work: Callable[..., Any], *arguments: Any) -> None:
        self._pending = [each for each in self._pending if not each.done() or each.exception()]
        self._pending.append(self._to_mlflow.submit(work, *arguments))

    def _record_epoch(self, trial: Trial, metrics: Metrics) -> None:
        """A trial that goes on from a checkpoint reports its earlier epochs again."""
        epoch, logged = int(metrics["epoch"]), self._logged.setdefault(trial.name, set())
        if (epoch, len(metrics)) in logged:
            return
        logged.add((epoch, len(metrics)))
        trial.metrics |= metrics
        if "val_map50" in metrics and epoch not in dict(trial.curve):
            trial.curve.append((epoch, fitness(metrics)))
        curves = {k: v for k, v in metrics.items() if "/" not in k and not k.startswith(UNLOGGED)}
        self._later(lambda: self.run_of(trial).log_metrics(curves, epoch))
        is_due = time.monotonic() > self._spoke.get(trial.name, 0) + SECONDS_BETWEEN_LINES
        if is_due or {"val_map50", "cut_fitness"} & metrics.keys():
            self._spoke[trial.name] = time.monotonic()
            say(f"{trial.name}: {epoch_line(metrics)}")
            self.save()

    def _log_end(self, trial: Trial, scales: list[int]) -> None:
        run = self.run_of(trial)
        if trial.weights:
            curves = ("epoch", "epoch_seconds", "box_loss", "class_loss", "dfl_loss", "cut_fitness")
            self.log_final(trial, {k: v for k, v in trial.metrics.items() if k not in curves})
            run.log_file(self.cache.weights(trial.weights), "model")
        if trial.onnx:
            self.log_model(trial)
        if scales:
            axes = scales_chart({trial.name: scales})
            with attaching(run) as folder:
                axes.figure.figure.savefig(folder / "batchnorm_scales.png")
        run.set_tags({"calfnet.state": trial.state, "calfnet.ran_on": "; ".join(trial.places)})
        run.finish(STATUS[trial.state], trial.reason)


@contextmanager
def attaching(run: Run) -> Iterator[Path]:
    """Give a folder, whose files are logged to `run` when the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
        for path in sorted(Path(folder).iterdir()):
            run.log_file(path)

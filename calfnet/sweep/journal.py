"""A sweep's records: runs in MLflow, progress on the terminal and state in the store."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from calfnet.evaluation.pages import chart
from calfnet.progress import say
from calfnet.store.tracking import EXPERIMENT, Run, Status, Tracker
from calfnet.sweep.recipe import Candidate
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.stages import digest_of
from calfnet.sweep.trial import State, Trial
from calfnet.training.loop import Metrics
from calfnet.training.progress import epoch_line

STATUS: dict[State, Status] = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
SECONDS_BETWEEN_LINES = 15


class Journal:
    """One parent run for the sweep and one child run for each trial, found again on a resume."""

    def __init__(
        self,
        tracker: Tracker,
        shelf: Shelf,
        key: str,
        name: str,
        params: Mapping[str, Any],
        tags: Mapping[str, Any],
    ) -> None:
        self.tracker, self.shelf, self.tags = tracker, shelf, tags
        self._state_key = f"sweeps/{key}.json"
        self._state = shelf.read(self._state_key) or {
            "candidates": [],
            "stopped": {},
            "timings": {},
            "result": None,
        }
        own = {**tags, "calfnet.key": key}
        self.run = tracker.open_run(EXPERIMENT, key, name, params=flat(params), tags=own)
        self._runs: dict[str, Run] = {}
        self._logged: dict[str, set[float]] = defaultdict(set)
        self._spoke: dict[str, float] = {}

    def earlier_candidates(self) -> list[Candidate]:
        """What this sweep has chosen before, in order."""
        return [Candidate(*values) for values in self._state["candidates"]]

    def recall(self, trial: Trial) -> Trial:
        """Mark a trial as stopped if this sweep has stopped it before."""
        if earlier := self._state["stopped"].get(trial.stage.key):
            trial.state, trial.reason, trial.metrics = (
                "stopped",
                earlier["reason"],
                earlier["metrics"],
            )
        return trial

    @property
    def result(self) -> dict[str, Any] | None:
        """What `conclude` was last given."""
        return self._state["result"]

    def timings(self, trials: Sequence[Trial]) -> list[float] | None:
        """The milliseconds of these trials, if they have been timed side by side before."""
        return self._state["timings"].get(digest_of([trial.weights for trial in trials]))

    def keep_timings(self, trials: Sequence[Trial], milliseconds: Sequence[float]) -> None:
        self._state["timings"][digest_of([trial.weights for trial in trials])] = milliseconds
        self.shelf.write(self._state_key, self._state)

    def run_of(self, trial: Trial) -> Run:
        return self._runs[trial.name]

    def began(self, trial: Trial) -> None:
        stage = trial.stage
        params: dict[str, Any] = {
            "stage": stage.kind,
            "dataset": stage.dataset,
            "parent_weights": stage.parent,
        }
        params |= asdict(stage.training) | (asdict(stage.cut) if stage.cut else {"sp": 1})
        params |= {
            name: getattr(trial.candidate or stage, name) for name in ("sr", "drop", "imgsz")
        }
        tags = {**self.tags, "calfnet.kind": stage.kind}
        self._runs[trial.name] = self.tracker.open_run(
            EXPERIMENT, trial.name + stage.key, trial.name, self.run, flat(params), tags
        )
        if stage.kind == "pruned" and trial.candidate not in [None, *self.earlier_candidates()]:
            self._state["candidates"].append(trial.candidate)
            self.shelf.write(self._state_key, self._state)

    def progressed(self, trial: Trial, metrics: Metrics) -> None:
        self._log_epoch(trial, metrics)
        if time.monotonic() - self._spoke.get(trial.name, 0) >= SECONDS_BETWEEN_LINES:
            self._spoke[trial.name] = time.monotonic()
            say(f"{trial.name}: {epoch_line(trial.metrics, trial.stage.training.epochs)}")

    def ended(self, trial: Trial) -> None:
        run = self.run_of(trial)
        if trial.output:
            for metrics in trial.output.history:
                self._log_epoch(trial, metrics)
            self.log_final(trial, trial.metrics)
            run.log_file(self.shelf.path(trial.weights), "model")
            with attaching(run) as folder:
                _draw_scales(trial.output.scales, folder / "batchnorm_scales.png")
            say(
                f"{trial.name}: finished, validation mAP50 {trial.metrics['val_map50']:.3f},"
                f" {trial.metrics['gflops']:.2f} GFLOPs"
            )
        else:
            say(f"{trial.name}: {trial.state}, {trial.reason}")
        if trial.state == "stopped":
            self._state["stopped"][trial.stage.key] = {
                "reason": trial.reason,
                "metrics": trial.metrics,
            }
            self.shelf.write(self._state_key, self._state)
        places = {"calfnet.ran_on": "; ".join(trial.places)} if trial.places else {}
        run.set_tags({"calfnet.state": trial.state, **places})
        run.finish(STATUS[trial.state], trial.reason)

    def log_final(self, trial: Trial, metrics: Metrics) -> None:
        """MLflow's table shows a metric's last step, so the kept model's come after all epochs."""
        trial.metrics |= metrics
        self.run_of(trial).log_metrics(metrics, trial.stage.training.epochs + 1)

    def conclude(
        self, finalists: Sequence[Trial], best: Trial | None, verdict: str, result: dict[str, Any]
    ) -> None:
        """Record what `calfnet promote` and `bench` read. The first finalist is the dense one."""
        self._state["result"] = result
        self.shelf.write(self._state_key, self._state)
        for trial in finalists:
            self.run_of(trial).set_tags({"calfnet.best": trial is best})
        self.run.set_tags(
            {
                "calfnet.dense_run": self.run_of(finalists[0]).id,
                "calfnet.best_run": self.run_of(best).id if best else "",
                "calfnet.verdict": verdict,
                "mlflow.note.content": verdict,
            }
        )
        if best:
            self.run.log_metrics({f"best_{k}": v for k, v in best.metrics.items() if "/" not in k})

    @contextmanager
    def closing(self) -> Iterator[None]:
        """However the block ends, no run is left running."""
        status: Status = "KILLED"
        reason = "interrupted; the same command goes on"
        try:
            yield
            status, reason = "FINISHED", ""
        except Exception as error:
            status, reason = "FAILED", str(error)
            raise
        finally:
            self.tracker.close_children(self.run, "KILLED")
            self.run.finish(status, reason)

    def _log_epoch(self, trial: Trial, metrics: Metrics) -> None:
        if metrics["epoch"] not in self._logged[trial.name]:
            self._logged[trial.name].add(metrics["epoch"])
            self.run_of(trial).log_metrics(metrics, int(metrics["epoch"]))


@contextmanager
def attaching(run: Run) -> Iterator[Path]:
    """Give a folder, whose files are logged to `run` when the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
        for path in sorted(Path(folder).iterdir()):
            run.log_file(path)


def flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys, as `--set` takes them."""
    leaves: dict[str, Any] = {}
    for key, value in settings.items():
        is_branch = isinstance(value, Mapping)
        leaves |= flat(value, f"{prefix}{key}.") if is_branch else {f"{prefix}{key}": value}
    return leaves


def _draw_scales(counts: list[int], path: Path) -> None:
    axes = chart("BatchNorm scale, absolute", "channels")
    axes.stairs(counts, [edge / 100 for edge in range(len(counts) + 1)], fill=True)
    axes.figure.figure.savefig(path)

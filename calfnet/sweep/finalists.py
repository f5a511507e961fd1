"""The end of a sweep: time its finalists, score them on test, choose the best, and report."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from calfnet.data.dataset import Dataset
from calfnet.deploy.latency import device_name, time_in_turns
from calfnet.deploy.runtimes import open_predictor, require_runtime
from calfnet.deploy.shipping import ship
from calfnet.errors import CalfnetError
from calfnet.evaluation.margins import flat_scores
from calfnet.evaluation.predictor import Predictor, torch_predictor
from calfnet.models.weights import load_detector
from calfnet.progress import progress, say
from calfnet.store.datasets import stage_dataset
from calfnet.store.objects import open_store
from calfnet.store.sweep_runs import find_sweep, trial_runs
from calfnet.store.tracking import connect_tracking
from calfnet.sweep.cache import StageCache
from calfnet.sweep.recipe import Goal
from calfnet.sweep.records import Sweep, Trial, sweep_of
from calfnet.sweep.report import report_page
from calfnet.sweep.run_logger import RunLogger, attaching
from calfnet.sweep.selection import best_of, pareto_front, shortfall, verdict
from calfnet.sweep.study import cost_name

SECONDS_A_MODEL = 0.5
QUIET_PERCENT, SETTLING_SECONDS = 20, 8


def conclude(logger: RunLogger, dataset: Dataset) -> None:
    """A sweep that ends with the finalists that it had before keeps their times and its choice."""
    sweep = logger.sweep
    finished = [trial for trial in sweep.pruned if trial.weights]
    # Every qualifier is one, since another device may rank it first.
    front = pareto_front(finished, cost_name(sweep.goal))
    finalists = [
        sweep.dense,
        *(t for t in finished if t in front or not shortfall(t.metrics, sweep)),
    ]
    if any("finalist" not in trial.metrics for trial in finalists):
        for trial in finalists:
            trial.metrics["finalist"] = 1
        measure(logger, dataset, sweep.goal)
    if (
        finished
        and not sweep.best
        and sweep.goal.shipped_precision == "int8"
        and not sweep.goal.precision
    ):
        say("No model qualifies in INT8, so the finalists are judged in float32.")
        measure(logger, dataset, replace(sweep.goal, precision="fp32"))
    sweep.weights = logger.cache.weights(sweep.best.weights) if sweep.best else None


def measure(logger: RunLogger, dataset: Dataset, goal: Goal) -> None:
    """Time the finalists on this device as `goal` would ship them, and choose the best.

    The dense model stays in float32, in which its scores set the margins.
    """
    sweep, finalists = logger.sweep, logger.sweep.finalists
    predictors = [
        _prepared(trial, logger, dataset, goal) for trial in progress(finalists, "exporting")
    ]
    logger.wait()
    for _ in range(5 * SETTLING_SECONDS):  # Ray's workers keep the cores busy as they end.
        if psutil.cpu_percent(0.2) < QUIET_PERCENT:
            break
    for trial, latency in zip(finalists, time_in_turns(predictors, SECONDS_A_MODEL), strict=True):
        trial.metrics["latency_ms"] = latency.median_ms
    sweep.goal, sweep.device = goal, device_name(goal.runtime)
    best = best_of(finalists[1:], sweep, sweep.cost)
    sweep.best_name = best.name if best else ""
    sweep.front = tuple(t.name for t in pareto_front(finalists[1:], "latency_ms", "params"))
    sweep.weights = logger.cache.weights(best.weights) if best else None
    sweep.verdict = verdict(sweep)

    for trial in finalists:
        final = ("val_", "test_", "latency_ms", "finalist")
        scores = {name: value for name, value in trial.metrics.items() if name.startswith(final)}
        logger.log_final(trial, scores, {"calfnet.best": trial is best})
        logger.run_of(trial).log_file(logger.cache.export(trial.onnx), "model")
        logger.run_of(trial).finish()
    with attaching(logger.run) as folder:
        (folder / "report.html").write_text(report_page(sweep, dataset, logger.cache), "utf-8")
    best_run = logger.run_of(best).id if best else ""
    tags = {"calfnet.verdict": sweep.verdict, "mlflow.note.content": sweep.verdict}
    logger.run.set_tags(tags | {"calfnet.best_run": best_run})
    shown = ("val_map50", "test_map50", "latency_ms") if best else ()
    logger.run.log_metrics(
        {f"best_{k}": best.metrics[k] for k in shown if best and k in best.metrics}
    )
    logger.save()


def _prepared(trial: Trial, logger: RunLogger, dataset: Dataset, goal: Goal) -> Predictor:
    """The trial in the goal's runtime, with its export and scores brought up to date."""
    before, cache = logger.sweep.goal, logger.cache
    precision = "fp32" if trial.kind == "dense" else goal.shipped_precision
    is_changed = trial.kind != "dense" and (
        precision != before.shipped_precision
        or (precision == "int8" and goal.runtime != before.runtime)
    )
    detector = load_detector(cache.weights(trial.weights))
    if goal.runtime == "onnx" and trial.onnx and not is_changed:
        predictor = open_predictor(cache.export(trial.onnx), goal.threads)
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            predictor, onnx = ship(
                detector, goal.runtime, precision, dataset, Path(folder), goal.threads
            )
        if is_changed or not trial.onnx:
            trial.onnx = cache.add_export(onnx)
            logger.log_model(trial)
    scored = predictor if precision == "int8" else torch_predictor(detector)
    if is_changed:
        trial.metrics |= flat_scores(scored, dataset, "val")
    if dataset.split("test") and (is_changed or "test_map50" not in trial.metrics):
        trial.metrics |= flat_scores(scored, dataset, "test")
    return predictor


def choose_here(name: str, **changes: Any) -> Sweep:
    """Time a sweep's finalists on this device, with `changes` to its goal, and choose anew."""
    tracker, cache = connect_tracking(), StageCache(open_store())
    with tracker.explained():
        found = find_sweep(tracker, name)
        children = trial_runs(tracker, found)
    if found.info.status != "FINISHED":
        raise CalfnetError(
            f"the sweep {found.info.run_name} is {found.info.status}. Let it finish."
        )
    sweep = sweep_of(cache.store, found)
    logger = RunLogger(sweep, tracker, tracker.address_of(found), cache)
    logger.runs |= {run.info.run_name: tracker.address_of(run, logger.run) for run in children}
    goal = replace(sweep.goal, **changes)
    require_runtime(goal.runtime, goal.shipped_precision)
    sweep.cost = sweep.cost.replace("predicted", "latency")
    measure(logger, stage_dataset(cache.store, sweep.dataset), goal)
    logger.wait()
    return sweep

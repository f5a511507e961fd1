"""The end of a sweep: time its finalists, choose the best, score the test split and report."""

from collections.abc import Sequence
from dataclasses import replace

import pydantic

from calfnet.data.dataset import Dataset
from calfnet.deploy.latency import device_name
from calfnet.errors import CalfnetError
from calfnet.pruning.settings import Runtime
from calfnet.store.datasets import stage_dataset
from calfnet.store.objects import open_store
from calfnet.store.registry import find_sweep
from calfnet.store.tracking import connect_tracking
from calfnet.sweep.journal import Journal, attaching
from calfnet.sweep.ranking import accuracy, best_of, front, ranked, shortfalls, verdict
from calfnet.sweep.recipe import Goal
from calfnet.sweep.report import report_page
from calfnet.sweep.result import Sweep
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.stages import scores_of
from calfnet.sweep.timing import onnx_of, time_trials
from calfnet.sweep.trial import Trial

# A model that needed no fine-tuning is a finalist only if it is this close to the dense accuracy.
REACH = 0.03
STORED = pydantic.TypeAdapter(Sweep)


def conclude(trials: Sequence[Trial], goal: Goal, dataset: Dataset, journal: Journal) -> Sweep:
    """`trials` starts with the dense one. A sweep that ends as it did before keeps its times."""
    sweep = Sweep(
        name=journal.run.name,
        run_id=journal.run.id,
        url=journal.tracker.run_url(journal.run),
        synthetic=dataset.synthetic,
        trials=list(trials),
        goal=goal,
        device=device_name(goal.runtime),
    )
    finalists = _finalists(sweep)
    if journal.result and journal.timings(finalists):
        earlier = STORED.validate_python(journal.result)
        sweep = replace(sweep, goal=earlier.goal, device=earlier.device)
    time_trials(finalists, sweep.goal, dataset, journal)
    for trial in finalists:
        _export_and_test(trial, dataset, journal)
    return _choose(sweep, dataset, journal)


def choose_here(name: str | None, runtime: Runtime | None, threads: int | None) -> Sweep:
    """Time a sweep's finalists on this device, and choose its best anew."""
    tracker, shelf = connect_tracking(), Shelf(open_store())
    with tracker.explained():
        run = find_sweep(tracker, name)
    if run.info.status != "FINISHED":
        raise CalfnetError(f"the sweep {run.info.run_name} is {run.info.status}. Let it finish.")
    key = run.data.tags["calfnet.key"]
    if not shelf.read(f"sweeps/{key}.json"):
        raise CalfnetError(
            f"{shelf.store.uri} does not hold the sweep {run.info.run_name}. Set CALFNET_STORE to"
            " the store that it ran with."
        )
    journal = Journal(tracker, shelf, key, run.info.run_name, {}, {})
    try:
        sweep = STORED.validate_python(journal.result)
        goal = replace(sweep.goal, runtime=runtime or sweep.goal.runtime, threads=threads)
        sweep = replace(sweep, goal=goal, device=device_name(goal.runtime))
        dataset = stage_dataset(shelf.store, sweep.trials[0].stage.dataset)
        for trial in sweep.finalists:
            journal.began(trial)
            journal.run_of(trial).finish()
        time_trials(sweep.finalists, goal, dataset, journal, again=True)
        return _choose(sweep, dataset, journal)
    finally:
        journal.run.finish()


def _finalists(sweep: Sweep) -> list[Trial]:
    """The dense model, the front, and every qualifier, since another device may rank it first."""
    dense, *others = sweep.trials
    tuned = [trial for trial in others if trial.output and trial.stage.kind == "pruned"]
    screened = [t for t in ranked(others, sweep.goal) if t.stage.kind == "screened"]
    near = [trial for trial in screened if not tuned or accuracy(trial) > accuracy(dense) - REACH]
    costs = [sweep.goal.cost] if ranked(tuned, sweep.goal) == tuned else ["gflops"]
    qualified = [t for t in tuned if not shortfalls(t.metrics, dense.metrics, sweep.goal)]
    chosen = [*front(tuned + near, *costs), *qualified, best_of(near, dense.metrics, sweep.goal)]
    return [dense, *(trial for trial in others if any(trial is each for each in chosen))]


def _export_and_test(trial: Trial, dataset: Dataset, journal: Journal) -> None:
    journal.run_of(trial).log_file(onnx_of(trial, dataset, journal.shelf), "model")
    detector = journal.shelf.detector(trial.weights)
    tested = scores_of(detector, dataset, "test") if dataset.split("test") else {}
    journal.log_final(trial, {"finalist": 1, **tested})


def _choose(sweep: Sweep, dataset: Dataset, journal: Journal) -> Sweep:
    dense, *pruned = sweep.finalists
    best = best_of(pruned, dense.metrics, sweep.goal)
    sweep = replace(
        sweep,
        best=best,
        front=tuple(trial.name for trial in front(pruned, "latency_ms", "params")),
        weights=journal.shelf.path(best.weights) if best else None,
        verdict=verdict(pruned, dense.metrics, sweep.goal, dataset.classes),
    )
    with attaching(journal.run) as folder:
        (folder / "report.html").write_text(report_page(sweep, dataset, journal.shelf), "utf-8")
    stored = STORED.dump_python(replace(sweep, weights=None, best=None), mode="json")
    journal.conclude(sweep.finalists, best, sweep.verdict, stored)
    return sweep

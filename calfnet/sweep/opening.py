"""Opening a sweep or a comparison: its data, its services and its records, old or new."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import yaml

from calfnet.data.dataset import Dataset
from calfnet.progress import say
from calfnet.services.cluster import check_shared, connect_ray
from calfnet.services.resources import Cluster, ready_cluster
from calfnet.store.datasets import import_dataset
from calfnet.store.objects import open_store
from calfnet.store.registry import registered_name
from calfnet.store.sweep_runs import trial_runs, trials_page
from calfnet.store.tracking import EXPERIMENT, connect_tracking
from calfnet.sweep.cache import StageCache
from calfnet.sweep.recipe import STAGES, Recipe
from calfnet.sweep.records import Sweep, read_sweep
from calfnet.sweep.run_logger import OUT_OF_TIME, STATUS, RunLogger, attaching
from calfnet.sweep.stages import STAGE_VERSION, digest_of


def open_sweep(
    kind: str, recipe: Recipe, dataset: Dataset, origin: Mapping[str, Any]
) -> tuple[RunLogger, Cluster]:
    """Check the services, store the data, and open the records that the settings identify."""
    task = registered_name(recipe.task, recipe.data or "")
    store, tracker = open_store(), connect_tracking()
    store.check()
    connect_ray()
    check_shared(store, tracker)
    cluster = ready_cluster(recipe.resources.gpus, recipe.resources.cpus)

    version, data = import_dataset(store, dataset), task.removeprefix("calfnet-")
    settings = {key: asdict(recipe)[key] for key in (*STAGES, "search", "best", "compare")}
    settings["best"]["profile"] = None  # Its content is in `origin`, and its path is no matter.
    key = digest_of([STAGE_VERSION, kind, recipe.name, task, version, origin, settings])
    name = recipe.name or f"{data}{'-synthetic' * dataset.synthetic}-{key[:6]}"
    params = {f"best.{k}": v for k, v in settings["best"].items() if "_drop" in k or "slice" in k}
    params |= {k: origin[k] for k in ("model", "imgsz") if k in origin}
    tags = {
        "kind": kind,
        "key": key,
        "task": task,
        "dataset": version,
        "synthetic": dataset.synthetic,
    }
    run = tracker.open_run(
        EXPERIMENT, key, name, None, params, {f"calfnet.{k}": v for k, v in tags.items()}
    )
    run.log_dataset(data, version)
    with attaching(run) as folder:
        (folder / "settings.yaml").write_text(yaml.safe_dump(settings), "utf-8")

    sweep = read_sweep(store, key) or Sweep(
        key=key,
        name=name,
        data=data,
        dataset=version,
        synthetic=dataset.synthetic,
        goal=recipe.best,
        cost="gflops" if recipe.best.objective == "gflops" else "latency_ms",
    )
    with tracker.explained():
        sweep.run_id, sweep.url = run.id, trials_page(tracker, run.id)
        logged = {
            r.info.run_name: r.info.status
            for r in trial_runs(tracker, tracker.client.get_run(run.id))
        }
    say(f"{kind.capitalize()} {name}: objects in {store.uri}, runs in {sweep.url or tracker.uri}")
    logger = RunLogger(sweep, tracker, run, cache := StageCache(store))
    for trial in sweep.trials:
        is_whole = trial.state == "finished" and cache.holds(trial.weights, trial.onnx)
        if not (is_whole or (trial.state == "stopped" and trial.reason != OUT_OF_TIME)):
            trial.state, trial.reason, trial.weights, trial.onnx = "waiting", "", "", ""
            trial.metrics, trial.curve = (
                {k: v for k, v in trial.metrics.items() if k == "box_loss"},
                [],
            )
        elif logged.get(trial.name) != STATUS[trial.state]:  # The driver was lost in between.
            logger.end(trial, trial.state, trial.reason)
    return logger, cluster

"""Finding sweeps and their trials among MLflow's runs, showing them, and deleting them."""

import json
from typing import Any

from calfnet.errors import CalfnetError, nearest
from calfnet.store.tracking import EXPERIMENT, Tracker, every_page

# MLflow's page takes a saved view from the experiment's tag of this name.
VIEW_TAG = "mlflow.sharedViewState."
NAME = "attributes.`Run Name`"
COLUMNS = ["metrics.`latency_ms`", "metrics.`val_map50`", "tags.`calfnet.best`"]
COLUMNS += ["attributes.`Models`", "metrics.`val_map50_95`", "metrics.`test_map50`"]


def sweep_runs(tracker: Tracker) -> list[Any]:
    """The parent run of each sweep, the newest first."""
    experiment = tracker.client.get_experiment_by_name(EXPERIMENT)
    condition = "tags.`calfnet.kind` = 'sweep'"
    return list(tracker.search(experiment.experiment_id, condition)) if experiment else []


def find_sweep(tracker: Tracker, name: str | None) -> Any:
    """A sweep's parent run, by its name or id, or else the latest finished."""
    sweeps = sweep_runs(tracker)
    if name is None:
        finished = [run for run in sweeps if run.info.status == "FINISHED"]
        if not finished:
            raise CalfnetError(f"no sweep has finished in {tracker.uri}. Run `calfnet sweep`.")
        return max(finished, key=lambda run: run.info.end_time)
    named = [run for run in sweeps if name in (run.info.run_name, run.info.run_id)]
    if not named:
        names = [run.info.run_name for run in sweeps]
        raise CalfnetError(f"{tracker.uri} has no sweep named {name!r}{nearest(name, names)}")
    return max(named, key=lambda run: (run.info.status == "RUNNING", run.info.end_time or 0))


def trial_runs(tracker: Tracker, sweep: Any) -> list[Any]:
    condition = f"tags.mlflow.parentRunId = '{sweep.info.run_id}'"
    return list(tracker.search(sweep.info.experiment_id, condition))


def trials_page(tracker: Tracker, run_id: str) -> str | None:
    """The address of a sweep's trials, with their scores and the fastest first."""
    if not (page := tracker.page(EXPERIMENT)):
        return None
    view = {
        "searchFilter": f"tags.mlflow.parentRunId = '{run_id}' and params.stage != 'screened'",
        "orderByKey": "metrics.`latency_ms`",
        "orderByAsc": True,
        "selectedColumns": COLUMNS,
        "columnOrder": [NAME, *COLUMNS],
        "columnWidths": {NAME: 260},
    }
    experiment = tracker.experiment_id(EXPERIMENT)
    tracker.client.set_experiment_tag(experiment, VIEW_TAG + run_id, json.dumps(view))
    return f"{page}&viewStateShareKey={run_id}"


def delete_runs(tracker: Tracker, sweep: Any) -> int:
    """Delete a sweep's runs, files and logged models. A registered model's stay."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    client, experiment = tracker.client, sweep.info.experiment_id
    runs = {run.info.run_id: run for run in [*trial_runs(tracker, sweep), sweep]}
    sources = " ".join(version.source for version in every_page(client.search_model_versions))
    for model in list(every_page(client.search_logged_models, [experiment])):
        if model.source_run_id in runs and model.model_id not in sources:
            get_artifact_repository(model.artifact_location, client.tracking_uri).delete_artifacts()
            client.delete_logged_model(model.model_id)
    for run_id, run in runs.items():
        if run_id not in sources:
            get_artifact_repository(run.info.artifact_uri, client.tracking_uri).delete_artifacts()
        client.delete_run(run_id)
    if VIEW_TAG + sweep.info.run_id in client.get_experiment(experiment).tags:
        client.delete_experiment_tag(experiment, VIEW_TAG + sweep.info.run_id)
    return len(runs)

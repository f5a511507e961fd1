"""What a sweep and a comparison both need: their data, and the services that run trials."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calfnet.data.dataset import Dataset
from calfnet.data.pen_dataset import pen_dataset
from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.progress import say
from calfnet.services.cluster import check_shared, connect_ray
from calfnet.store.datasets import import_dataset, resolve_dataset
from calfnet.store.objects import open_store
from calfnet.store.tracking import connect_tracking
from calfnet.sweep.journal import Journal
from calfnet.sweep.recipe import DEMO_DATA, Recipe
from calfnet.sweep.resources import Cluster, ready_cluster, refreshed
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.stages import STAGE_VERSION, digest_of, run_stage
from calfnet.sweep.trial import Trial
from calfnet.sweep.tuning import Compute, run_trials


@dataclass(kw_only=True)
class Workshop:
    name: str
    url: str | None
    shelf: Shelf
    cluster: Cluster
    journal: Journal
    deadline: float | None = None
    """By `time.monotonic`. Past it, trials are stopped and keep their checkpoints."""
    compute: Compute = run_stage

    def run(self, trials: Iterable[Trial], count: int, early_stopping: bool = False) -> None:
        self.cluster = refreshed(self.cluster)
        # Tune's loop calls the journal, and starts no trial while it waits for MLflow.
        with self.journal.tracker.outbox.in_background():
            run_trials(
                trials,
                count,
                self.cluster,
                self.shelf.store,
                self.journal,
                early_stopping,
                self.deadline,
                self.compute,
            )


def dataset_of(recipe: Recipe) -> Dataset:
    if not recipe.data:
        raise CalfnetError("the recipe names no data. Give --data.")
    if recipe.data == DEMO_DATA:
        return pen_dataset(home() / "cache" / "synthetic-pen")
    return resolve_dataset(recipe.data)


def open_workshop(
    kind: str, recipe: Recipe, dataset: Dataset, settings: Mapping[str, Any]
) -> Workshop:
    """Check the services, store the data, and open the parent run that `settings` identify."""
    store, tracker = open_store(), connect_tracking()
    store.check()
    connect_ray()
    check_shared(store, tracker)
    cluster = ready_cluster(recipe.resources)

    task, params = _task(recipe), {**settings, "dataset": import_dataset(store, dataset)}
    key = digest_of([STAGE_VERSION, kind, recipe.name, task, params])
    name = recipe.name or f"{task}{'-synthetic' * dataset.synthetic}-{key[:6]}"
    tags = {
        "calfnet.kind": kind,
        "calfnet.task": f"calfnet-{task}",
        "calfnet.dataset": dataset.version,
        "calfnet.synthetic": dataset.synthetic,
        "calfnet.classes": ", ".join(f"{i} {label}" for i, label in enumerate(dataset.classes)),
    }
    journal = Journal(tracker, shelf := Shelf(store), key, name, params, tags)
    url = tracker.run_url(journal.run)
    say(f"{kind.capitalize()} {name}: objects in {store.uri}, runs in {url or tracker.uri}")
    return Workshop(name=name, url=url, shelf=shelf, cluster=cluster, journal=journal)


def _task(recipe: Recipe) -> str:
    """What follows `calfnet-` in the registered name."""
    if recipe.task or recipe.data == DEMO_DATA:
        return recipe.task or "demo"
    path = Path(recipe.data or "").resolve()
    name = path.parent.name if path.name in ("data.yaml", "data.yml") else path.name
    name = re.sub(r"[^\w.-]+", "-", re.sub(r"\.(zip|ya?ml)$", "", name)).strip("-")
    return name if name not in ("", "demo") else f"{name}data"

"""Promoting a model, rolling back, and finding a registered model's weights."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from calfnet.errors import CalfnetError, nearest
from calfnet.store import versions
from calfnet.store.logged_models import WEIGHTS_FILE, digest_of
from calfnet.store.sweep_runs import find_sweep
from calfnet.store.tracking import Tracker, connect_tracking

if TYPE_CHECKING:
    from calfnet.store.promotion import Applicant


class Promotion(NamedTuple):
    """The champion that a registered model now has."""

    name: str
    version: int


def promote(sweep: str | None = None, force: bool = False, trial: str | None = None) -> Promotion:
    """Make a sweep's best model, or its trial of that name, the champion of its task.

    The sweep is by default the latest finished. A model that is worse than the champion, or the
    first time than its dense parent, is refused unless `force` is set.
    """
    tracker = connect_tracking()
    with tracker.explained():
        run = find_sweep(tracker, sweep)
        from calfnet.store.promotion import from_trial

        return _promote(tracker, lambda scratch: from_trial(tracker, run, trial, scratch), force)


def promote_file(model: str, data: str, task: str | None, force: bool = False) -> Promotion:
    """The same for any weights file, which is judged on the validation split of `data`."""
    from calfnet.store.promotion import from_file

    name, weights, tracker = registered_name(task, data), resolve_model(model), connect_tracking()
    with tracker.explained():
        return _promote(tracker, lambda scratch: from_file(weights, data, name, scratch), force)


def _promote(tracker: Tracker, fetch: Callable[[Path], "Applicant"], force: bool) -> Promotion:
    from calfnet.store.promotion import register, vet

    with tempfile.TemporaryDirectory() as scratch:
        applicant = fetch(Path(scratch))
        name, digest = applicant.name, digest_of(applicant.files / WEIGHTS_FILE)
        champion = versions.champion_of(tracker, name)
        version = versions.version_with(tracker, name, digest, applicant.run)
        if champion and version and champion.version == version.version:
            return Promotion(name, int(version.version))
        comparison = vet(tracker, applicant, champion, force)
        version = version or register(tracker, applicant, comparison)
    former = versions.history_of(tracker, versions.find_model(tracker, name)).former
    former += [int(champion.version)] if champion else []
    versions.crown(tracker, name, int(version.version), former)
    return Promotion(name, int(version.version))


def rollback(name: str | None = None) -> Promotion:
    """Restore the champion before this one, by default of the model whose alias moved last."""
    tracker = connect_tracking()
    with tracker.explained():
        models: dict[str, Any] = {
            model.name: model
            for model in versions.models(tracker)
            if versions.HISTORY_TAG in model.tags or model.name == name
        }
        if not models:
            raise CalfnetError(f"no model has been promoted in {tracker.uri}.")
        histories = {key: versions.history_of(tracker, model) for key, model in models.items()}
        name = name or max(histories, key=lambda key: histories[key].moved)
        if name not in models:
            raise CalfnetError(f"no promoted model is named {name!r}{nearest(name, models)}")
        usable = {int(version.version) for version in versions.versions_of(tracker, name)}
        usable -= {int(models[name].aliases.get(versions.CHAMPION, 0))}
        former = histories[name].former
        while former:
            if (version := former.pop()) in usable:
                versions.crown(tracker, name, version, former)
                return Promotion(name, version)
        raise CalfnetError(f"{name} had no champion before this one.")


def registered_name(task: str | None, data: str) -> str:
    """calfnet-TASK, where the task is by default the data's name, or `demo` for the demo's."""
    from calfnet.data.loading import DEMO_DATA

    if task and not re.fullmatch(r"[\w.-]{1,200}", task):
        raise CalfnetError(f"task is {task!r}, but takes letters, digits, - _ and . only.")
    if task or data == DEMO_DATA:
        return f"calfnet-{task or 'demo'}"
    path = Path(data).resolve()
    name = path.parent.name if path.name in ("data.yaml", "data.yml") else path.name
    name = re.sub(r"[^\w.-]+", "-", re.sub(r"\.(zip|ya?ml)$", "", name)).strip("-")
    return f"calfnet-{name}" + "data" * (name in ("", "demo"))


def fetch_report(sweep: str | None = None) -> bytes:
    """The HTML report of a sweep, by default of the latest finished."""
    tracker = connect_tracking()
    with tracker.explained(), tempfile.TemporaryDirectory() as folder:
        run = find_sweep(tracker, sweep).info
        if run.status != "FINISHED":
            raise CalfnetError(f"the sweep {run.run_name} is {run.status}, so it has no report.")
        return Path(
            tracker.client.download_artifacts(run.run_id, "report.html", folder)
        ).read_bytes()


def resolve_model(address: str) -> Path:
    """The local file that MODEL means: a path, `models:/name@alias` or `models:/name/version`."""
    if not address.startswith("models:"):
        return Path(address).expanduser()
    parts = re.fullmatch(r"models:/([^/]+)(?:@([\w-]+)|/(\d+))", address)
    if parts is None:
        raise CalfnetError(f"{address} is neither models:/name@alias nor models:/name/version.")
    name, alias, number = parts.groups()
    tracker = connect_tracking()
    with tracker.explained():
        model = versions.find_model(tracker, name)
        if model is None:
            names = [model.name for model in versions.models(tracker)]
            raise CalfnetError(f"{tracker.uri} has no model named {name!r}{nearest(name, names)}")
        if alias and alias not in model.aliases:
            raise CalfnetError(f"{name} has no alias {alias!r}{nearest(alias, model.aliases)}")
        version = tracker.client.get_model_version(name, number or model.aliases[alias])
        return versions.weights_of(tracker, version)

"""Promoting a sweep's best model, rolling back, and finding a registered model's weights."""

import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from calfnet.errors import CalfnetError, nearest
from calfnet.store import versions
from calfnet.store.tracking import EXPERIMENT, Tracker, connect_tracking, every_page


class Promotion(NamedTuple):
    """The champion that a registered model now has."""

    name: str
    version: int


def promote(sweep: str | None = None, force: bool = False) -> Promotion:
    """Make the best model of a sweep, by default of the latest finished, its task's champion.

    A model that is worse than the champion, or the first time than its dense parent, is refused
    unless `force` is set.
    """
    tracker = connect_tracking()
    with tracker.explained():
        run = find_sweep(tracker, sweep)
        from calfnet.store.candidate import fetch_candidate, register, vet

        with fetch_candidate(tracker, run) as candidate:
            name = candidate.task
            champion = versions.champion_of(tracker, name)
            version = versions.version_with(tracker, name, candidate.digest)
            if champion and version and champion.version == version.version:
                return Promotion(name, int(version.version))
            verdict = vet(tracker, candidate, champion, force)
            version = version or register(tracker, candidate, verdict)
        former = versions.history_of(versions.find_model(tracker, name))["former"]
        former += [int(champion.version)] if champion else []
        versions.crown(tracker, name, int(version.version), former)
        return Promotion(name, int(version.version))


def rollback(name: str | None = None) -> Promotion:
    """Restore the champion before this one, by default of the model whose alias moved last."""
    tracker = connect_tracking()
    with tracker.explained():
        promoted = {m.name: m for m in versions.models(tracker) if versions.HISTORY_TAG in m.tags}
        if not promoted:
            raise CalfnetError(f"no model has been promoted in {tracker.uri}.")
        name = name or max(promoted, key=lambda key: versions.history_of(promoted[key])["moved"])
        if name not in promoted:
            raise CalfnetError(f"no promoted model is named {name!r}{nearest(name, promoted)}")
        champion = versions.champion_of(tracker, name)
        found = every_page(tracker.client.search_model_versions)
        usable = {int(version.version) for version in found if version.name == name}
        usable -= {int(champion.version)} if champion else set()
        former = versions.history_of(promoted[name])["former"]
        while former:
            if (version := former.pop()) in usable:
                versions.crown(tracker, name, version, former)
                return Promotion(name, version)
        raise CalfnetError(f"{name} had no champion before this one.")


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


def find_sweep(tracker: Tracker, name: str | None) -> Any:
    """A sweep's parent run, by its name or id, or else the latest finished."""
    experiment = tracker.client.get_experiment_by_name(EXPERIMENT)
    condition = "tags.`calfnet.kind` = 'sweep'"
    sweeps = list(tracker.search(experiment.experiment_id, condition)) if experiment else []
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

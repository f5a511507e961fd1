"""Versions of a registered model, its `champion` alias, and the champions before that one."""

import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.store.logged_models import FILES, MODEL_TAG, WEIGHTS_FILE, digest_of
from calfnet.store.tracking import Tracker, every_page

CHAMPION = "champion"
WEIGHTS_TAG = "calfnet.weights"
"""On a version: the SHA-256 of its weights file."""
HISTORY_TAG = "calfnet.history"
"""On a registered model: the champion that calfnet set last, when, and the former ones."""
FORMAT = 1


class History(NamedTuple):
    former: list[int]
    """The champions before the present one, oldest first."""
    moved: float


def find_model(tracker: Tracker, name: str) -> Any | None:
    return next((model for model in models(tracker) if model.name == name), None)


def models(tracker: Tracker) -> Iterator[Any]:
    return every_page(tracker.client.search_registered_models)


def champion_of(tracker: Tracker, name: str) -> Any | None:
    model = find_model(tracker, name)
    if model is None or CHAMPION not in model.aliases:
        return None
    return tracker.client.get_model_version_by_alias(name, CHAMPION)


def versions_of(tracker: Tracker, name: str) -> list[Any]:
    return [each for each in every_page(tracker.client.search_model_versions) if each.name == name]


def version_with(tracker: Tracker, name: str, digest: str, run: Any) -> Any | None:
    """The version with these weights, or the one made from the run's model in MLflow's pages."""
    model_id = run.data.tags.get(MODEL_TAG) if run else None
    for version in versions_of(tracker, name):
        if version.tags.get(WEIGHTS_TAG) == digest or (model_id and model_id in version.source):
            return version
    return None


def history_of(tracker: Tracker, model: Any) -> History:
    """If the alias has been moved in MLflow's pages, the champion that calfnet set is a former."""
    history = json.loads(model.tags.get(HISTORY_TAG, '{"format": 1, "former": [], "moved": 0}'))
    if history["format"] > FORMAT:
        raise CalfnetError(f"{model.name} was promoted by a newer calfnet. Upgrade this one.")
    former, present = history["former"], int(model.aliases.get(CHAMPION, 0))
    found = {int(each.version): each for each in versions_of(tracker, model.name)}
    # A history that does not name its champion had one of those that calfnet registered.
    own = [n for n, each in found.items() if WEIGHTS_TAG in each.tags and n not in former]
    last = history.get("champion", present if present in own else max(own, default=present))
    if last == present:
        return History(former, history["moved"])
    made = found[present].last_updated_timestamp / 1000 if present else 0
    return History([*former, last], max(history["moved"], made))


def crown(tracker: Tracker, name: str, version: int, former: list[int]) -> None:
    """Move the alias, and record the champions that a rollback goes back through."""
    history = {"format": FORMAT, "champion": version, "former": former[-500:], "moved": time.time()}
    tracker.client.set_registered_model_alias(name, CHAMPION, str(version))
    tracker.client.set_registered_model_tag(name, HISTORY_TAG, json.dumps(history))


def weights_of(tracker: Tracker, version: Any) -> Path:
    """A version's weights file in this node's cache."""
    folder, stated = home() / "cache" / "models", version.tags.get(WEIGHTS_TAG, "")
    if stated.isalnum() and (path := folder / f"{stated}.safetensors").exists():
        return path
    with tempfile.TemporaryDirectory() as scratch:
        digest = digest_of(fetched := file_of(tracker, version, WEIGHTS_FILE, Path(scratch)))
        if stated not in ("", digest):
            raise CalfnetError(f"the weights of {_label(version)} do not match their checksum.")
        with replacing(path := folder / f"{digest}.safetensors") as draft:
            shutil.copyfile(fetched, draft)
    return path


def file_of(tracker: Tracker, version: Any, name: str, folder: Path) -> Path:
    """Download a version's weights or export into `folder`."""
    from mlflow.artifacts import download_artifacts, list_artifacts

    root = tracker.client.get_model_version_download_uri(version.name, version.version)
    uri = tracker.client.tracking_uri
    held = list_artifacts(f"{root}/{FILES}", tracking_uri=uri)
    if not any(Path(file.path).name == name for file in held):
        raise CalfnetError(f"{_label(version)} is no model of calfnet's: it has no {name}.")
    address = f"{root}/{FILES}/{name}"
    return Path(download_artifacts(address, dst_path=str(folder), tracking_uri=uri))


def _label(version: Any) -> str:
    return f"version {version.version} of {version.name}"

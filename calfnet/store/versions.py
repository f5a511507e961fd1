"""Versions of a registered model, its `champion` alias, and the champions before that one."""

import hashlib
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.store.tracking import Tracker, every_page

CHAMPION = "champion"
WEIGHTS_FILE = "weights.safetensors"
WEIGHTS_TAG = "calfnet.weights"
"""On a version: the SHA-256 of its weights file."""
HISTORY_TAG = "calfnet.history"
"""On a registered model: its former champions, oldest first, and when the alias last moved."""
FORMAT = 1


def digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def find_model(tracker: Tracker, name: str) -> Any | None:
    return next((model for model in models(tracker) if model.name == name), None)


def models(tracker: Tracker) -> Iterator[Any]:
    return every_page(tracker.client.search_registered_models)


def champion_of(tracker: Tracker, name: str) -> Any | None:
    model = find_model(tracker, name)
    if model is None or CHAMPION not in model.aliases:
        return None
    return tracker.client.get_model_version_by_alias(name, CHAMPION)


def version_with(tracker: Tracker, name: str, digest: str) -> Any | None:
    """The version whose weights file has this digest."""
    found = every_page(tracker.client.search_model_versions, f"tags.`{WEIGHTS_TAG}` = '{digest}'")
    return next((version for version in found if version.name == name), None)


def history_of(model: Any) -> dict[str, Any]:
    history = json.loads(model.tags.get(HISTORY_TAG, '{"format": 1, "former": [], "moved": 0}'))
    if history["format"] > FORMAT:
        raise CalfnetError(f"{model.name} was promoted by a newer calfnet. Upgrade this one.")
    return history


def crown(tracker: Tracker, name: str, version: int, former: list[int]) -> None:
    """Move the alias, and record the champions that a rollback goes back through."""
    history = {"format": FORMAT, "former": former[-500:], "moved": time.time()}
    tracker.client.set_registered_model_alias(name, CHAMPION, str(version))
    tracker.client.set_registered_model_tag(name, HISTORY_TAG, json.dumps(history))


def weights_of(tracker: Tracker, version: Any) -> Path:
    """A version's weights file in this node's cache."""
    from mlflow.artifacts import download_artifacts

    label = f"version {version.version} of {version.name}"
    digest = version.tags.get(WEIGHTS_TAG, "")
    if not digest.isalnum():
        raise CalfnetError(f"{label} was not registered by calfnet, and has no weights file.")
    path = home() / "cache" / "models" / f"{digest}.safetensors"
    if not path.exists():
        folder = tracker.client.get_model_version_download_uri(version.name, version.version)
        with tempfile.TemporaryDirectory() as scratch, replacing(path) as draft:
            address = f"{folder}/data/model/{WEIGHTS_FILE}"
            fetched = download_artifacts(
                address, dst_path=scratch, tracking_uri=tracker.client.tracking_uri
            )
            draft.write_bytes(Path(fetched).read_bytes())
            if digest_of(draft) != digest:
                raise CalfnetError(f"the weights file of {label} does not match its checksum.")
    return path

"""Datasets in the store: images under their digests, a manifest for each version, and names."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from filelock import FileLock

from calfnet.data.dataset import Box, Dataset, Sample, count_boxes
from calfnet.data.threads import in_threads
from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.store.mirror import mirror
from calfnet.store.objects import Store, open_store

FORMAT = 1
IMAGES, VERSIONS, NAMES = "datasets/images/", "datasets/versions/", "datasets/names/"
COLUMNS = [field.name for field in fields(Sample) if field.name != "path"]


def resolve_dataset(data: str | Path) -> Dataset:
    """The dataset that DATA means on a command line, with its images on this machine."""
    from calfnet.data.loading import load_dataset, require_held_out

    if source := find_source(data := str(data)):
        return load_dataset(source)
    dataset = stage_named(data)
    require_held_out(dataset)
    return dataset


def stage_named(name: str) -> Dataset:
    store = open_store()
    return stage_dataset(store, find_version(store, name))


def find_source(data: str) -> Path | None:
    """The files that DATA means, fetched if they are in S3. None for an imported dataset."""
    if data.startswith("s3://"):
        return mirror(data)
    path = Path(data).expanduser()
    if data and path.exists():
        return path
    if not _is_name(data):
        raise CalfnetError(f"{data!r} does not exist. Name a folder, a zip or a data.yaml.")
    return None


def check_name(name: str) -> None:
    if not _is_name(name):
        raise CalfnetError(
            f"{name!r} cannot name a dataset: use up to 60 letters, digits, - _ and ."
        )


def _is_name(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]{0,59}", text)) and not text.endswith((".yaml", ".zip"))


def find_version(store: Store, name: str) -> str:
    """The newest version under a name. A version stands for itself."""
    if summary := read_name(store, name):
        return summary["version"]
    if store.exists(f"{VERSIONS}{name}.json"):
        return name
    close = get_close_matches(name, [summary["name"] for summary in list_datasets(store)], 1)
    hint = f"Did you mean {close[0]!r}?" if close else "`calfnet data list` shows those."
    raise CalfnetError(
        f"{name!r} is neither a file or folder here, nor an imported dataset. {hint}"
    )


def read_name(store: Store, name: str) -> dict[str, Any] | None:
    """What the store holds under a name: its version, size and earlier versions."""
    key = f"{NAMES}{name}.json"
    return _read_json(store, key) if store.exists(key) else None


def list_datasets(store: Store) -> list[dict[str, Any]]:
    return [_read_json(store, key) for key in store.keys(NAMES)]


def import_dataset(store: Store, dataset: Dataset, name: str | None = None) -> str:
    """Upload what the store lacks, and give the version. The manifest goes last, as the seal."""
    if name is not None:
        check_name(name)
    key = f"{VERSIONS}{dataset.version}.json"
    if not store.exists(key):

        def upload(sample: Sample) -> None:
            if not store.exists(_image_key(sample)):
                store.write(_image_key(sample), _unchanged(sample))

        _each_image(upload, dataset.samples, "Uploading images")
        store.write(key, _manifest(dataset))
    if name is not None:
        _name_version(store, name, dataset)
    return dataset.version


def read_version(store: Store, version: str) -> Dataset:
    """A version's labels and splits. Its images are in place only after `stage_dataset`."""
    return _parse(_read_json(store, f"{VERSIONS}{version}.json"), version)


def stage_dataset(store: Store, version: str) -> Dataset:
    """A version with its images in this node's cache. Only the first caller downloads."""
    cache = home() / "cache" / "datasets"
    cache.mkdir(parents=True, exist_ok=True)
    staged = cache / f"{version}.json"
    with FileLock(staged.with_suffix(".lock")):
        is_staged = staged.exists()
        dataset = (
            _parse(json.loads(staged.read_bytes()), version)
            if is_staged
            else read_version(store, version)
        )

        def download(sample: Sample) -> None:
            content = store.read(_image_key(sample))
            if hashlib.sha256(content).hexdigest() != sample.digest:
                raise CalfnetError(
                    f"The store's copy of {sample.name} is damaged. Delete {_image_key(sample)} "
                    f"and {VERSIONS}{version}.json from {store.uri}, and import the dataset again."
                )
            with replacing(sample.path) as draft:
                draft.write_bytes(content)

        _each_image(download, [s for s in dataset.samples if not s.path.exists()], "Staging images")
        if not is_staged:
            with replacing(staged) as draft:
                draft.write_bytes(_manifest(dataset))
    return dataset


def _name_version(store: Store, name: str, dataset: Dataset) -> None:
    before = read_name(store, name)
    if before and before["version"] == dataset.version:
        return
    summary = {
        "format": FORMAT,
        "name": name,
        "version": dataset.version,
        "images": len(dataset.samples),
        "boxes": count_boxes(dataset.classes, dataset.samples),
        "synthetic": dataset.synthetic,
        "earlier": [*before["earlier"], before["version"]] if before else [],
    }
    store.write(f"{NAMES}{name}.json", json.dumps(summary).encode())


def _image_key(sample: Sample) -> str:
    return f"{IMAGES}{sample.digest[:2]}/{sample.digest}"


def _unchanged(sample: Sample) -> bytes:
    content = sample.path.read_bytes() if sample.path.is_file() else b""
    if hashlib.sha256(content).hexdigest() != sample.digest:
        raise CalfnetError(f"{sample.path} changed after it was checked. Run the command again.")
    return content


def _each_image(move: Callable[[Sample], None], samples: Sequence[Sample], label: str) -> None:
    in_threads(move, list({sample.path: sample for sample in samples}.values()), label)


def _manifest(dataset: Dataset) -> bytes:
    def rows(samples: Sequence[Sample]) -> list[dict[str, Any]]:
        return [{column: getattr(sample, column) for column in COLUMNS} for sample in samples]

    manifest = {
        "format": FORMAT,
        "classes": dataset.classes,
        "synthetic": dataset.synthetic,
        "samples": rows(dataset.samples),
        "left_out": rows(dataset.left_out),
    }
    return json.dumps(manifest, default=lambda number: number.item()).encode()


def _parse(manifest: dict[str, Any], version: str) -> Dataset:
    images = home() / "cache" / "images"

    def sample(row: dict[str, Any]) -> Sample:
        # Other tools, Ultralytics among them, know an image by its extension.
        path = images / row["digest"][:2] / (row["digest"] + Path(row["name"]).suffix.lower())
        boxes = tuple(Box(*box) for box in row.pop("boxes"))
        return Sample(**row, path=path, boxes=boxes)

    dataset = Dataset(
        classes=tuple(manifest["classes"]),
        synthetic=manifest["synthetic"],
        samples=tuple(map(sample, manifest["samples"])),
        left_out=tuple(map(sample, manifest["left_out"])),
    )
    if dataset.version != version:
        raise CalfnetError(f"The manifest {VERSIONS}{version}.json was altered: its hash differs.")
    return dataset


def _read_json(store: Store, key: str) -> dict[str, Any]:
    try:
        content = json.loads(store.read(key))
    except ValueError as error:
        raise CalfnetError(
            f"{key} in {store.uri} is damaged. Delete it and import again."
        ) from error
    if content["format"] > FORMAT:
        raise CalfnetError(
            f"{key} in {store.uri} was written by a newer calfnet. Upgrade this one."
        )
    return content

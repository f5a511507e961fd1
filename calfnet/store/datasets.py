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

from calfnet.data.dataset import SPLITS, Box, Dataset, Sample, Split, count_boxes
from calfnet.data.formats.folder import split_above
from calfnet.data.threads import in_threads
from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.store.interface import Store
from calfnet.store.mirror import mirror
from calfnet.store.objects import open_store

# Manifests of format 1 have no camera, and no model-labelled image.
FORMAT = 2
IMAGES, VERSIONS, NAMES = "datasets/images/", "datasets/versions/", "datasets/names/"
SUPPLIED = "datasets/supplied/"
COLUMNS = [field.name for field in fields(Sample) if field.name not in ("path", "supplied_split")]


class NameMovedError(CalfnetError):
    """Another import gave a name a new version first."""


def resolve_dataset(data: str | Path, whole: bool = False) -> Dataset:
    """The dataset that DATA means on a command line, with its images on this machine.

    If `whole`, it is for scoring every image: no split is made, and none need be held out.
    """
    from calfnet.data.loading import load_dataset, require_held_out

    if isinstance(source := find_source(str(data)), Path):
        return load_dataset(source, whole)
    if not whole:
        require_held_out(source)
    return source


def find_source(data: str) -> Path | Dataset:
    """The files that DATA means, fetched if they are in S3, or a dataset that is ready made."""
    from calfnet.data.loading import DEMO_DATA

    if data == DEMO_DATA:
        from calfnet.data.pen_dataset import pen_dataset

        return pen_dataset(home() / "cache" / "synthetic-pen")
    if data.startswith("s3://"):
        return mirror(data)
    path = Path(data).expanduser()
    if data and path.exists():
        return path
    if not _is_name(data):
        raise CalfnetError(f"{data!r} does not exist. Name a folder, a zip or a data.yaml.")
    store = open_store()
    return stage_dataset(store, find_version(store, data))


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
    _keep_supplied_splits(store, dataset)
    key = f"{VERSIONS}{dataset.version}.json"
    if not store.exists(key):

        def upload(sample: Sample) -> None:
            if not store.exists(_image_key(sample)):
                store.write(_image_key(sample), _unchanged(sample))

        _each_image(upload, dataset.samples, "Uploading images")
        store.write(key, _manifest(dataset))
    if name is not None:
        move_name(store, name, dataset, read_name(store, name))
    return dataset.version


def read_version(store: Store, version: str) -> Dataset:
    """A version's labels and splits. Its images are in place only after `stage_dataset`."""
    return _parse(store, _read_json(store, f"{VERSIONS}{version}.json"), version)


def stage_dataset(store: Store, version: str) -> Dataset:
    """A version with its images in this node's cache. Only the first caller downloads."""
    cache = home() / "cache" / "datasets"
    cache.mkdir(parents=True, exist_ok=True)
    staged = cache / f"{version}.json"
    with FileLock(staged.with_suffix(".lock")):
        is_staged = staged.exists()
        dataset = (
            _parse(store, json.loads(staged.read_bytes()), version)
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


def move_name(store: Store, name: str, dataset: Dataset, before: dict[str, Any] | None) -> None:
    """Point a name at an imported dataset, if `read_name` still gives `before`."""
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
    with store.locked(f"{NAMES}{name}"):
        if read_name(store, name) != before:
            raise NameMovedError(f"Another import has changed {name} meanwhile.")
        store.write(f"{NAMES}{name}.json", json.dumps(summary).encode())


def _keep_supplied_splits(store: Store, dataset: Dataset) -> None:
    """They lie apart from the manifest, since they are no part of the version and may come later.

    Of copies of one image, the one in the earliest split counts.
    """
    samples = dataset.samples + dataset.left_out
    splits = {s.digest[:16]: n for n in reversed(SPLITS) for s in samples if s.supplied_split == n}
    if splits and splits != _supplied_splits(store, dataset.version):
        content = json.dumps({"format": FORMAT, "splits": splits})
        store.write(f"{SUPPLIED}{dataset.version}.json", content.encode())


def _supplied_splits(store: Store, version: str) -> dict[str, Split]:
    key = f"{SUPPLIED}{version}.json"
    return _read_json(store, key)["splits"] if store.exists(key) else {}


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


def _parse(store: Store, manifest: dict[str, Any], version: str) -> Dataset:
    images, supplied = home() / "cache" / "images", _supplied_splits(store, version)
    if not supplied:  # The images' folders may still be named after their splits.
        rows = manifest["samples"] + manifest["left_out"]
        named = {row["digest"][:16]: split for row in rows if (split := split_above(row["name"]))}
        supplied = named if set(named.values()) != {"train"} else {}

    def sample(row: dict[str, Any]) -> Sample:
        # Other tools, Ultralytics among them, know an image by its extension.
        path = images / row["digest"][:2] / (row["digest"] + Path(row["name"]).suffix.lower())
        boxes = tuple(Box(*box) for box in row.pop("boxes"))
        return Sample(
            **row, path=path, boxes=boxes, supplied_split=supplied.get(row["digest"][:16])
        )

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

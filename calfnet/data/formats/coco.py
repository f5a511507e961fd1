"""COCO JSON, as CVAT, Roboflow, Label Studio and VIA write it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from calfnet.data.formats.export import MALFORMED, Annotations, Entry, stated_size
from calfnet.data.formats.folder import Folder, normal, split_in_name
from calfnet.data.formats.shapes import enclose, turned_corners
from calfnet.errors import CalfnetError

# Categories alone are no mark: Label Studio lists them in a notes.json beside YOLO labels.
MARKS = re.compile(rb'"(category_id|file_name)"\s*:')


def label_files(folder: Folder) -> list[Path]:
    return [f for f in folder.marked(MARKS, ".json") if not f.name.startswith("captions_")]


def read(folder: Folder, files: Sequence[Path]) -> Annotations:
    export = Annotations(folder)
    for file in files:
        try:
            _read_file(export, file, folder.read_json(file))
        except MALFORMED as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise CalfnetError(
                f"{folder.name(file)} is not a COCO file of images, annotations and categories: "
                f"{cause}."
            ) from error
    export.add_unmentioned()
    return export


def _read_file(export: Annotations, file: Path, content: dict[str, Any]) -> None:
    categories = _by_id(content["categories"], "categories")
    used = {str(annotation["category_id"]) for annotation in content["annotations"]}
    parents = {
        c.get("supercategory") for c in categories.values() if c["name"] != c.get("supercategory")
    }
    # Roboflow adds the project itself as a category, which no box has.
    names = {
        number: "" if category["name"] is None else normal(str(category["name"]))
        for number, category in categories.items()
        if number in used or category["name"] not in parents
    }
    export.classes += names.values()
    split = export.folder.split_of(file) or split_in_name(file)
    entries = {}
    for number, image in _by_id(content["images"], "images").items():
        entries[number] = export.named_entry(image["file_name"], file, None, split)
        entries[number].stated_size = stated_size(image.get("width"), image.get("height"))
    for annotation in content["annotations"]:
        if (entry := entries.get(str(annotation["image_id"]))) is None:
            message = f"an annotation is of image {annotation['image_id']}, which is not listed"
            export.file_error(file, "missing image", message)
        else:
            _read_annotation(export, entry, annotation, names)


def _by_id(items: list[dict[str, Any]], what: str) -> dict[str, dict[str, Any]]:
    by_id = {str(item["id"]): item for item in items}
    if len(by_id) < len(items):
        raise ValueError(f"two {what} have the same id")
    return by_id


def _read_annotation(
    export: Annotations, entry: Entry, annotation: dict[str, Any], names: dict[str, str]
) -> None:
    what = f"annotation {annotation.get('id')} on {entry.name}"
    if (name := names.get(str(annotation["category_id"]))) is None:
        message = f"{what} has category {annotation['category_id']}, which is not listed"
        export.error(entry, "unknown class", message)
        return
    try:
        box, parts = annotation.get("bbox") or [], annotation.get("segmentation")
        if any(box) or not parts:  # Some tools write a box of zeros beside a polygon.
            left, top, width, height = map(float, box)
            degrees = float((annotation.get("attributes") or {}).get("rotation", 0))  # From CVAT.
            points = turned_corners(left, top, left + width, top + height, degrees)
        else:
            parts = parts if isinstance(parts[0], list) else [parts]  # VIA writes one flat list.
            points = [float(value) for part in parts for value in part]
            export.note(entry, "polygon", f"{what} is a polygon, taken as the box around it")
        entry.shapes.append(enclose(name, points, None))
    except MALFORMED:
        export.error(entry, "bad row", f"{what} needs a bbox of x, y, width and height")
    if annotation.get("iscrowd") == 1:
        export.note(entry, "crowd", f"{what} is marked iscrowd, and was kept as one box")

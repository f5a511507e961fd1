"""VGG Image Annotator 1 and 2: the CSV export, the JSON export and the saved project."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from calfnet.data.formats.export import MALFORMED, Annotations, Entry
from calfnet.data.formats.folder import Folder, normal, split_in_name
from calfnet.data.formats.shapes import ellipse_corners, enclose
from calfnet.errors import CalfnetError

MARKS = re.compile(rb'(?i)region.shape.attributes|"(shape_attributes|_via_img_metadata)"\s*:')
COLUMNS = ("filename", "region_shape_attributes", "region_attributes")
CLASS_ATTRIBUTES = ("label", "category", "behaviour", "behavior")
UNNAMED = "object"


class Region(NamedTuple):
    """An image that has no region is given as one whose `shape` is empty."""

    image: str
    shape: dict[str, Any]
    labels: dict[str, list[str]]
    """The values of each attribute that has any."""
    line: int | None = None


def label_files(folder: Folder) -> list[Path]:
    return folder.marked(MARKS, ".csv", ".json")


def read(folder: Folder, files: Sequence[Path]) -> Annotations:
    export = Annotations(folder)
    for file in files:
        rows = _csv_regions if file.suffix.lower() == ".csv" else _json_regions
        regions = list(rows(folder, file))
        attribute = _class_attribute(folder.name(file), regions)
        entries: dict[str, Entry] = {}
        for region in regions:
            if (image := region.image) not in entries:
                entries[image] = export.named_entry(image, file, region.line, split_in_name(file))
            if region.shape:
                names = [UNNAMED] if attribute is None else region.labels.get(attribute, [""])
                _read_region(export, entries[image], region, names)
    export.classes = sorted({shape.name for entry in export.entries for shape in entry.shapes})
    export.add_unmentioned()
    return export


def _csv_regions(folder: Folder, file: Path) -> Iterator[Region]:
    header: list[str] = []
    for line, cells in folder.read_table(file, lambda cell: _column(cell) == COLUMNS[1]):
        names = list(map(_column, cells))
        try:
            if not header or names == header:
                header = names
                continue
            image, shape, attributes = (cells[header.index(column)] for column in COLUMNS)
            yield Region(image, json.loads(shape), _labels(json.loads(attributes)), line)
        except MALFORMED as error:
            # Its image is not known, so no image could be left out in its place.
            raise CalfnetError(
                f"{folder.name(file)} line {line}: expected {', '.join(COLUMNS)}, the last two "
                "as JSON. Use the file as VIA 2 exported it."
            ) from error
    if not header:
        raise CalfnetError(f"{folder.name(file)} needs VIA 2's header row, with {COLUMNS[1]}.")


def _column(title: str) -> str:
    """VIA 1 starts its header with #."""
    return title.lstrip("#").lower().replace(" ", "_")


def _json_regions(folder: Folder, file: Path) -> Iterator[Region]:
    content = folder.read_json(file)
    try:
        for image in content.get("_via_img_metadata", content).values():
            name, regions = normal(image["filename"]), image["regions"]
            yield Region(name, {}, {})
            for region in regions.values() if isinstance(regions, dict) else regions:
                yield Region(name, region["shape_attributes"], _labels(region["region_attributes"]))
    except MALFORMED as error:
        raise CalfnetError(
            f"{folder.name(file)} is not as VIA 2 writes it: each image needs a filename and "
            "regions, with shape_attributes and region_attributes."
        ) from error


def _labels(attributes: dict[str, Any]) -> dict[str, list[str]]:
    """A checkbox's value maps its ticked options to true. Any other is text."""
    labels = {}
    for attribute, value in attributes.items():
        ticked = filter(value.get, value) if isinstance(value, dict) else [value]
        if names := [name for v in ticked if v is not None and (name := normal(str(v)))]:
            labels[attribute] = names
    return labels


def _class_attribute(file: str, regions: Sequence[Region]) -> str | None:
    """The attribute that holds the class, or None where regions have none."""
    used = sorted({attribute for region in regions for attribute in region.labels})
    for wanted in (("class",), CLASS_ATTRIBUTES):
        if len(named := [name for name in used if name.strip().lower() in wanted]) == 1:
            return named[0]
    if len(used) > 1:
        raise CalfnetError(
            f"{file}: its regions have the attributes {', '.join(used)}, and any could be the "
            "class. In VIA, rename that one to 'class' and export again."
        )
    return used[0] if used else None


def _read_region(export: Annotations, entry: Entry, region: Region, names: Sequence[str]) -> None:
    what = f"a region on {entry.name}"
    try:
        if (points := _outline(region.shape)) is None:
            export.note(entry, "not a box", f"{what} has no area, and was not used", region.line)
            return
        entry.shapes.append(enclose(names[0], points, region.line))
    except MALFORMED:
        message = f"{what} is no shape that VIA draws: {str(region.shape)[:80]}"
        export.error(entry, "bad row", message, region.line)
        return
    if len(names) > 1:  # The file keeps them in the order of ticking, which means nothing.
        message = f"{what} is labelled {' and '.join(names)}, but a box has one class"
        export.error(entry, "several labels", message, region.line)
    if region.shape["name"] != "rect":
        message = f"{what} is a {region.shape['name']}, taken as the box around it"
        export.note(entry, "polygon", message, region.line)


def _outline(shape: dict[str, Any]) -> list[float] | None:
    def numbers(*names: str) -> list[float]:
        return [float(shape[name]) for name in names]

    match shape["name"]:
        case "rect":
            left, top, width, height = numbers("x", "y", "width", "height")
            return [left, top, left + width, top + height]
        case "circle":
            return ellipse_corners(*numbers("cx", "cy", "r", "r"))
        case "ellipse":
            x, y, across, down = numbers("cx", "cy", "rx", "ry")
            return ellipse_corners(x, y, across, down, math.degrees(float(shape.get("theta", 0))))
        case "polygon":
            points = zip(shape["all_points_x"], shape["all_points_y"], strict=True)
            return [float(value) for point in points for value in point]
        case "point" | "polyline":
            return None
    raise ValueError(shape["name"])

"""VGG Image Annotator 3: the CSV export, in which CBVD-5 is published, and the saved project.

A box there may have several labels, and a detector's box has one. It takes the label that comes
last in the file's list of options: CBVD-5 lists postures first, then the activities done in them.
"""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from calfnet.data.formats.export import MALFORMED, Annotations, Entry
from calfnet.data.formats.folder import Folder, normal, split_in_name
from calfnet.data.formats.shapes import ellipse_corners, enclose
from calfnet.errors import CalfnetError

CSV_MARKS = re.compile(rb"VGG Image Annotator|spatial_coordinates", re.IGNORECASE)
JSON_MARKS = re.compile(rb'"fid_list"\s*:')
RECTANGLE, CIRCLE, ELLIPSE, POLYGON, EXTREME_RECTANGLE, EXTREME_CIRCLE = 2, 3, 4, 7, 8, 9
Options = dict[tuple[str, str], str]
"""The class name of each attribute and option."""


def label_files(folder: Folder) -> list[Path]:
    return folder.marked(CSV_MARKS, ".csv") + folder.marked(JSON_MARKS, ".json")


def read(folder: Folder, files: Sequence[Path]) -> Annotations:
    export = Annotations(folder)
    for file in files:
        (_read_csv if file.suffix.lower() == ".csv" else _read_project)(export, file)
    export.add_unmentioned()
    return export


def _read_csv(export: Annotations, file: Path) -> None:
    folder = export.folder
    rows = folder.read_table(file, lambda cell: _column(cell) == "file_list")
    notes = (re.match(r"# ATTRIBUTE = (.*)", line) for _, line in folder.read_lines(file))
    try:
        options = _options(json.loads(next(filter(None, notes))[1]))
        columns = list(map(_column, rows[0][1]))
    except (*MALFORMED, StopIteration) as error:
        raise CalfnetError(
            f"{folder.name(file)}: its '# ATTRIBUTE =' or '# CSV_HEADER =' line is missing or was "
            "altered, as a spreadsheet does. Use the file as VIA exported it."
        ) from error
    export.classes += options.values()
    entries: dict[str, Entry] = {}
    for number, cells in rows:
        if cells == rows[0][1] or cells[0].startswith("#"):
            continue
        row = dict(zip(columns, cells, strict=False))
        try:
            (image,) = json.loads(row["file_list"])
            if image not in entries:
                entries[image] = export.named_entry(str(image), file, number, split_in_name(file))
        except MALFORMED as error:
            # Its image is not known, so no image could be left out in its place.
            raise CalfnetError(
                f"{folder.name(file)} line {number}: file_list must hold one file, as in "
                '["pen.jpg"]. Use the file as VIA exported it.'
            ) from error
        try:
            shape, values = json.loads(row["spatial_coordinates"]), json.loads(row["metadata"])
            _read_region(export, entries[image], shape, values, options, number)
        except MALFORMED:
            message = "spatial_coordinates or metadata are not as VIA writes them"
            export.error(entries[image], "bad row", message, number)


def _column(title: str) -> str:
    """One title follows `# CSV_HEADER =`."""
    return title.rpartition("=")[2].strip().lower().replace(" ", "_")


def _read_project(export: Annotations, file: Path) -> None:
    project, entries = export.folder.read_json(file), {}
    try:
        options = _options(project["attribute"])
        export.classes += options.values()
        for _, region in sorted(project["metadata"].items()):
            (key,) = map(str, project["view"][str(region["vid"])]["fid_list"])
            if key not in entries:
                image = project["file"][key]["fname"]
                entries[key] = export.named_entry(image, file, None, split_in_name(file))
            _read_region(export, entries[key], region["xy"], region["av"], options, None)
    except MALFORMED as error:
        raise CalfnetError(
            f"{export.folder.name(file)} is not as VIA 3 saves a project of images: each region "
            "needs numbers in xy, and a view of one file."
        ) from error


def _options(attributes: dict[str, Any]) -> Options:
    def as_listed(items: dict[str, Any]) -> list[tuple[str, Any]]:
        """JavaScript lists numeric keys first, by their value."""
        return sorted(items.items(), key=lambda i: int(i[0]) if i[0].isdecimal() else math.inf)

    return {
        (key, option): normal(label)
        for key, attribute in as_listed(attributes)
        for option, label in as_listed(attribute.get("options", {}))
    }


def _read_region(
    export: Annotations,
    entry: Entry,
    coordinates: list[Any],
    values: dict[str, Any],
    options: Options,
    line: int | None,
) -> None:
    kind, *numbers = list(map(float, coordinates)) or [0]
    if (points := _outline(kind, numbers)) is None:
        export.note(entry, "not a box", "a point, a line or a tag, and not used", line)
        return
    if kind not in (RECTANGLE, EXTREME_RECTANGLE):
        export.note(entry, "polygon", "an outline, taken as the box around it", line)
    with_options = {key for key, _ in options}
    ticked = {
        (key, option.strip())
        for key, value in values.items()
        for option in str(value).split(",")
        if key in with_options and option.strip()
    }
    if unknown := ticked - options.keys():
        message = f"option {min(unknown)[1]} is not among the file's attributes"
        export.error(entry, "unknown class", message, line)
        return
    name, *others = [options[key] for key in reversed(options) if key in ticked] or [""]
    if others:
        message = f"labelled {', '.join(reversed(others))} and {name}; the last that is kept counts"
        export.note(entry, "several labels", message, line)
    entry.shapes.append(enclose(name, points, line)._replace(others=tuple(others)))


def _outline(kind: float, numbers: list[float]) -> list[float] | None:
    if kind == RECTANGLE:
        left, top, width, height = numbers
        return [left, top, left + width, top + height]
    if kind == CIRCLE:
        x, y, radius = numbers
        return ellipse_corners(x, y, radius, radius)
    if kind == ELLIPSE:
        x, y, across, down = numbers
        return ellipse_corners(x, y, across, down)
    if kind == EXTREME_CIRCLE:  # Three points on it.
        a, b, c = map(complex, numbers[::2], numbers[1::2])
        ratio = (c - a) / (b - a)
        centre = a + (b - a) * (ratio - abs(ratio) ** 2) / (2j * ratio.imag)
        return ellipse_corners(centre.real, centre.imag, abs(a - centre), abs(a - centre))
    return numbers if kind in (POLYGON, EXTREME_RECTANGLE) else None

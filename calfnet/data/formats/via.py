"""The CSV export of VGG Image Annotator 3, in which CBVD-5 is published.

A box there may have several labels, and a detector's box has one. It takes the label that comes
last in the file's list of options: CBVD-5 lists postures first, then the activities done in them.
"""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from calfnet.data.formats.export import Entry, Export, enclose
from calfnet.data.formats.folder import Folder, normal, split_in_name, with_suffix
from calfnet.errors import CalfnetError

MARKS = re.compile(rb"VGG Image Annotator|spatial_coordinates")
RECTANGLE, POLYGON = 2, 7
Options = dict[tuple[str, str], str]


def label_files(folder: Folder) -> list[Path]:
    files = with_suffix(folder.files, ".csv")
    return [file for file in files if MARKS.search(folder.read_plain(file))]


def read(folder: Folder, files: Sequence[Path]) -> Export:
    export = Export(folder)
    for file in files:
        lines = folder.read_lines(file)
        options, columns = _header(folder.name(file), lines)
        export.classes += options.values()
        entries: dict[str, Entry] = {}
        for number, line in lines:
            if line.lstrip('"').startswith("#") or not line.strip(',"'):
                continue
            try:
                row = dict(
                    zip(columns, next(csv.reader([line], skipinitialspace=True)), strict=False)
                )
                (image,) = json.loads(row["file_list"])
                if image not in entries:
                    entries[image] = export.named_entry(
                        str(image), file, number, split_in_name(file)
                    )
            except (KeyError, TypeError, ValueError, csv.Error) as error:
                # Its image is not known, so no image could be left out in its place.
                raise CalfnetError(
                    f"{folder.name(file)} line {number}: expected {','.join(columns)} with one "
                    "file in file_list. Use the file as VIA exported it, with commas."
                ) from error
            try:
                _read_row(export, entries[image], row, options, number)
            except (KeyError, TypeError, ValueError, AttributeError):
                message = "spatial_coordinates or metadata are not as VIA writes them"
                export.error(entries[image], "bad row", message, number)
    export.add_unmentioned()
    return export


def _header(name: str, lines: list[tuple[int, str]]) -> tuple[Options, list[str]]:
    """The class name of each attribute and option, and the columns."""
    comments = {m[1]: m[2] for _, line in lines if (m := re.match(r"# (\w+) = (.*)", line))}
    try:
        options = {
            (key, option): normal(label)
            for key, attribute in json.loads(comments["ATTRIBUTE"]).items()
            for option, label in attribute.get("options", {}).items()
        }
        return options, [column.strip() for column in comments["CSV_HEADER"].split(",")]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CalfnetError(
            f"{name}: its '# ATTRIBUTE =' or '# CSV_HEADER =' line is missing or was altered, as "
            "a spreadsheet does. Use the file as VIA exported it."
        ) from error


def _read_row(
    export: Export, entry: Entry, row: dict[str, Any], options: Options, line: int
) -> None:
    kind, *points = json.loads(row["spatial_coordinates"]) or [None]
    if kind not in (RECTANGLE, POLYGON):
        export.note(entry, "not a box", "neither a rectangle nor a polygon, and not used", line)
        return
    if kind == RECTANGLE:
        left, top, width, height = map(float, points)
        points = [left, top, left + width, top + height]
    else:
        export.note(entry, "polygon", "a polygon, taken as the box around it", line)
    with_options = {key for key, _ in options}
    ticked = {
        (key, option.strip())
        for key, value in json.loads(row["metadata"]).items()
        for option in str(value).split(",")
        if key in with_options and option.strip()
    }
    if unknown := ticked - options.keys():
        message = f"option {min(unknown)[1]} is not in the '# ATTRIBUTE' line"
        export.error(entry, "unknown class", message, line)
        return
    name, *others = [options[key] for key in reversed(options) if key in ticked] or [""]
    if others:
        message = f"labelled {', '.join(reversed(others))} and {name}; the last that is kept counts"
        export.note(entry, "several labels", message, line)
    shape = enclose(name, list(map(float, points)), line)
    entry.shapes.append(shape._replace(others=tuple(others)))

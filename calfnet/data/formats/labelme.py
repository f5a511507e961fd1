"""LabelMe: one JSON file for each image, as AnyLabeling and X-AnyLabeling also write it."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from calfnet.data.formats import lists
from calfnet.data.formats.export import MALFORMED, Annotations, Entry, stated_size
from calfnet.data.formats.folder import Folder, normal
from calfnet.data.formats.shapes import ellipse_corners, enclose
from calfnet.errors import CalfnetError
from calfnet.progress import progress

MARKS = re.compile(rb'"(shape_type|imagePath)"\s*:')
NO_AREA = ("point", "points", "line", "linestrip")
NO_OBJECT = ("__ignore__", "_background_")


def label_files(folder: Folder) -> list[Path]:
    return folder.marked(MARKS, ".json")


def read(folder: Folder, files: Sequence[Path]) -> Annotations:
    export = Annotations(folder)
    splits = lists.listed_splits(export)
    # imagePath goes stale when files are renamed, so the file's own name finds the image.
    for image, file in progress(
        export.pair(folder.images, files, splits).items(), "Reading labels"
    ):
        entry = export.entry(image, file, splits.get(image))
        try:
            content = folder.read_json(file)
            entry.stated_size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
            for shape in content["shapes"]:
                _read_shape(export, entry, shape)
        except CalfnetError as error:
            export.unreadable(entry, error)
        except MALFORMED:
            export.error(entry, "bad row", "needs shapes, each with a label and points [x, y]")
    lists.name_classes(export)
    return export


def _read_shape(export: Annotations, entry: Entry, shape: dict[str, Any]) -> None:
    name, kind = normal(shape["label"]), shape.get("shape_type") or "polygon"
    if kind in NO_AREA or name in NO_OBJECT:
        export.note(entry, "not a box", f"a {kind} of {name} is no object's box, and was not used")
        return
    points = [float(value) for x, y in shape["points"] for value in (x, y)]
    if kind == "circle":  # Its centre, and a point on it.
        radius = math.dist(points[:2], points[2:])
        points = ellipse_corners(points[0], points[1], radius, radius)
    elif kind == "mask":  # Its first pixel and its last.
        points += [points[2] + 1, points[3] + 1]
    if kind != "rectangle":
        export.note(entry, "polygon", f"a {kind} of {name}, taken as the box around it")
    box, group = enclose(name, points, None), shape.get("group_id")
    is_part = kind in ("polygon", "mask") and group is not None
    entry.shapes.append(box._replace(group=str(group)) if is_part else box)

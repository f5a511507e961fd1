"""CVAT XML 1.1, for images and for video, from a job, a task or a project."""

import re
from collections.abc import Sequence
from pathlib import Path

from lxml import etree

from calfnet.data.formats.export import Annotations, Entry, stated_size
from calfnet.data.formats.folder import (
    IMAGE_SUFFIXES,
    Folder,
    normal,
    split_in_name,
    split_named,
    with_suffix,
)
from calfnet.data.formats.shapes import ellipse_corners, enclose, turned_corners
from calfnet.errors import CalfnetError

VIDEO_FRAME = re.compile(r"frame_\d{6,}(\.\w+)?")


def label_files(folder: Folder) -> list[Path]:
    files = with_suffix(folder.files, ".xml")
    return [file for file in files if folder.xml_root(file) == "annotations"]


def read(folder: Folder, files: Sequence[Path]) -> Annotations:
    export = Annotations(folder)
    for file in files:
        try:
            root = folder.read_xml(file)
        except etree.XMLSyntaxError as error:
            where = f"{folder.name(file)} line {error.lineno}"
            raise CalfnetError(f"{where}: not valid XML: {error.msg}.") from error
        names = [normal(name.text or "") for name in root.iterfind("meta//labels/label/name")]
        first = len(export.entries)
        _read_images(export, file, root)
        _read_tracks(export, file, root)
        for entry in export.entries[first:]:
            for shape in entry.shapes:
                if names and shape.name and shape.name not in names:
                    message = f"class {shape.name!r} is not among the file's <labels>"
                    export.error(entry, "unknown class", message, shape.line)
        export.classes += names or sorted(
            {s.name for e in export.entries[first:] for s in e.shapes}
        )
    export.add_unmentioned()
    return export


def _read_images(export: Annotations, file: Path, root: etree._Element) -> None:
    tasks = _tasks(root)
    for image in root.iterfind("image"):
        entry = _entry(export, file, image.get("name", ""), image, tasks)
        entry.stated_size = stated_size(image.get("width"), image.get("height"))
        for shape in image.iterchildren("*"):
            _read_shape(export, entry, shape, shape.get("label", ""))


def _read_tracks(export: Annotations, file: Path, root: etree._Element) -> None:
    """CVAT writes a track's shape for every frame, so nothing is interpolated here."""
    tasks = _tasks(root)
    entries: dict[tuple[str | None, str], Entry] = {}
    for track in root.iterfind("track"):
        for shape in track.iterfind("*[@frame]"):
            if shape.get("outside") != "1":
                key = track.get("subset"), f"frame_{shape.get('frame'):0>6}"
                if key not in entries:
                    entries[key] = _entry(export, file, key[1], track, tasks)
                _read_shape(export, entries[key], shape, track.get("label", ""))
    labelled = {entry.image for entry in entries.values()}
    siblings = {entry.image.parent: entry for entry in entries.values() if entry.image.exists()}
    for parent, sibling in siblings.items():  # The video's other frames show no animal.
        for image in with_suffix(sorted(parent.glob("frame_*")), *IMAGE_SUFFIXES):
            if image not in labelled:
                entry = export.entry(image, file, sibling.split)
                entry.recording = sibling.recording
                export.note(entry, "empty frame", f"no track is on {entry.name}: background")


def _tasks(root: etree._Element) -> dict[str | None, etree._Element]:
    """Each task by its id. The only task is also under None."""
    tasks = root.findall("meta//task") or root.findall("meta/job")
    return {task.findtext("id"): task for task in tasks} | (
        {None: tasks[0]} if len(tasks) == 1 else {}
    )


def _entry(
    export: Annotations,
    file: Path,
    name: str,
    element: etree._Element,
    tasks: dict[str | None, etree._Element],
) -> Entry:
    """The entry of an <image>, or of one frame of a <track>."""
    task = tasks.get(element.get("task_id"), etree.Element("task"))
    subset = element.get("subset") or task.findtext("subset") or ""
    split = split_named(subset) or split_in_name(file)
    written = f"{subset}/{name}" if element.get("subset") else name
    entry = export.named_entry(written, file, element.sourceline, split)
    entry.stated_size = stated_size(
        *(task.findtext(f"original_size/{side}") for side in ("width", "height"))
    )
    if VIDEO_FRAME.fullmatch(name) and len(tasks.keys() - {None}) > 1:
        # Every video of a project has frames of this name.
        entry.recording = f"{task.findtext('name')} (task {task.findtext('id')})"
    return entry


def _read_shape(export: Annotations, entry: Entry, shape: etree._Element, label: str) -> None:
    try:
        points = _outline(shape)
        if points is not None:
            group = shape.get("group_id") if shape.tag in ("polygon", "mask") else None
            box = enclose(normal(label), points, shape.sourceline)
            entry.shapes.append(box._replace(group=None if group == "0" else group))
    except ValueError:
        message = f"a <{shape.tag}> lacks a coordinate, or has one that is not a number"
        export.error(entry, "bad row", message, shape.sourceline)
        return
    if points is None:
        export.note(
            entry, "not a box", f"<{shape.tag}> has no area, and was not used", shape.sourceline
        )
    elif shape.tag != "box":
        export.note(
            entry, "polygon", f"<{shape.tag}>, taken as the box around it", shape.sourceline
        )


def _outline(shape: etree._Element) -> list[float] | None:
    def numbers(*names: str) -> list[float]:
        return [float(shape.get(name, "")) for name in names]

    degrees = float(shape.get("rotation", 0))
    match shape.tag:
        case "box":
            left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
            return turned_corners(left, top, right, bottom, degrees)
        case "polygon":
            return list(map(float, re.split("[,;]", shape.get("points", ""))))
        case "mask":
            left, top, width, height = numbers("left", "top", "width", "height")
            return [left, top, left + width, top + height]
        case "ellipse":
            x, y, across, down = numbers("cx", "cy", "rx", "ry")
            return ellipse_corners(x, y, across, down, degrees)
        case "cuboid":
            corners = ("tl1", "tr1", "bl1", "br1", "tl2", "tr2", "bl2", "br2")
            return numbers(*(axis + corner for corner in corners for axis in "xy"))
    return None

"""YOLO text labels, as Ultralytics, Roboflow, LabelImg and Darknet lay them out."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from calfnet.data.dataset import SPLITS, Split
from calfnet.data.formats import lists
from calfnet.data.formats.export import Entry, Export, Shape, enclose
from calfnet.data.formats.folder import (
    IMAGE_SUFFIXES,
    Folder,
    list_files,
    normal,
    split_named,
    with_suffix,
)
from calfnet.data.problems import Problem
from calfnet.errors import CalfnetError
from calfnet.progress import progress

OVERHANG = 0.1  # Tools let a shape hang a little over the edge; far past it, these are pixels.


def settings_files(folder: Folder) -> list[Path]:
    """The YAML files that name classes."""
    files = with_suffix(folder.files, ".yaml", ".yml")
    return [file for file in files if re.search(rb"\bnames['\"]?\s*:", folder.read_plain(file))]


def label_files(folder: Folder) -> list[Path]:
    """The text files that have an image's name."""
    stems = {normal(image.stem).casefold() for image in folder.images}
    return [f for f in with_suffix(folder.files, ".txt") if normal(f.stem).casefold() in stems]


def read(folder: Folder, _: Sequence[Path]) -> Export:
    """A folder with a data.yaml, or with a list of class names."""
    settings = settings_files(folder)
    if len(settings) > 1:
        files = ", ".join(map(folder.name, settings))
        raise CalfnetError(
            f"{folder.root} holds several datasets ({files}). Name one of the files."
        )
    if settings:
        return read_settings(folder, settings[0])
    export = Export(folder)
    # LabelImg keeps a list in each folder, and ids follow the nearest one.
    class_lists = {
        file.parent: file for file in sorted(lists.class_lists(folder), key=_is_labelimg)
    }
    if not class_lists:
        raise CalfnetError(
            f"{folder.root} has YOLO labels but no class names. Add a classes.txt with one name a "
            "line, in the order of the ids, or a data.yaml."
        )
    names = {file: [line for _, line in folder.read_lines(file)] for file in class_lists.values()}
    export.classes = list(dict.fromkeys(name for some in names.values() for name in some))
    splits = lists.listed_splits(export)
    for image, file in _pairs(export, folder.images, folder.files, splits):
        class_list = next((class_lists[p] for p in file.parents if p in class_lists), None)
        if class_list is None and len(set(map(tuple, names.values()))) > 1:
            raise CalfnetError(
                f"{folder.name(file)}: {' and '.join(map(folder.name, names))} differ, and neither "
                "lies beside this file. Keep one list of classes."
            )
        class_list = class_list or next(iter(names))
        entry = export.entry(image, file, splits.get(image))
        _read_rows(export, entry, file, names[class_list], folder.name(class_list))
    return export


def read_settings(folder: Folder, file: Path) -> Export:
    """The images that a data.yaml lists."""
    settings = _load_yaml(folder, file)
    export = Export(folder, class_names(folder, file))
    members = {split: _members(export, file, settings, split) for split in SPLITS}
    splits = lists.one_split_each(export, members)
    # CVAT and others may give names alone, and leave the rest to the folders.
    images = list(splits) if any(map(split_named, settings)) else folder.images
    parents = {image.parent for image in images}
    parents |= {_label_folder(parent) for parent in parents}
    files = [file for parent in sorted(parents) if parent.is_dir() for file in parent.glob("[!.]*")]
    # A list may pick some images of a folder; the labels of the others are not orphans.
    unlisted = set(with_suffix(files, *IMAGE_SUFFIXES)).difference(images)
    spare = (
        set(folder.pair([*images, *unlisted], with_suffix(files, ".txt")).items())
        if unlisted
        else set()
    )
    spare_labels = {label for image, label in spare if image in unlisted}
    files = [file for file in files if file not in spare_labels]
    for image, label_file in _pairs(export, images, files, splits):
        entry = export.entry(image, label_file, splits.get(image))
        _read_rows(
            export, entry, label_file, export.classes, folder.name(file), "kpt_shape" in settings
        )
    return export


def class_names(folder: Folder, file: Path) -> list[str]:
    """The `names` of a data.yaml, in the order of their ids."""
    settings = _load_yaml(folder, file)
    names = settings.get("names")
    if isinstance(names, dict):
        ids = list(map(str, range(len(names))))
        if set(names) != set(ids):
            raise CalfnetError(
                f"{folder.name(file)}: the ids in names must run from 0 with no gap."
            )
        names = [names[number] for number in ids]
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise CalfnetError(
            f"{folder.name(file)}: names must list the classes, as in [lying, standing]."
        )
    if settings.get("nc", str(len(names))) != str(len(names)):
        raise CalfnetError(
            f"{folder.name(file)}: nc is {settings['nc']}, but names lists {len(names)} classes."
        )
    return list(map(normal, names))


def _load_yaml(folder: Folder, file: Path) -> dict[str, Any]:
    try:
        # Every value stays text: a class may be called `no` or `007`.
        settings = yaml.load(folder.read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise CalfnetError(f"{folder.name(file)} is not valid YAML: {reason}") from error
    return settings if isinstance(settings, dict) else {}


def _members(export: Export, file: Path, settings: dict[str, Any], split: Split) -> list[Path]:
    folder, images = export.folder, []
    bases = [file.parent / str(settings.get("path", "")).replace("\\", "/"), file.parent]
    values = [value for key, value in settings.items() if split_named(key) == split]
    for written in (str(w) for v in values for w in (v if isinstance(v, list) else [v])):
        if written in ("", "null", "~"):
            continue
        place = _locate(written, bases)
        if place is None:
            message = f"{split} is {written!r}, which does not exist"
            if split == "test":  # Roboflow writes a test line even when it exports no such split.
                export.problems.append(Problem("note", "missing split", message, folder.name(file)))
            else:
                export.file_error(file, "missing split", message)
        elif place.is_dir():
            images += with_suffix(list_files(place), *IMAGE_SUFFIXES)
        else:
            for number, line in folder.read_lines(place):
                if image := _locate(line, [place.parent, *bases]):
                    images.append(image)
                else:
                    lists.missing_from_list(export, place, number, line)
    return images


def _locate(written: str, bases: Sequence[Path]) -> Path | None:
    """Where a written path leads, allowing for Roboflow's `../` and for a dataset that moved."""
    literal = written.replace("\\", "/")
    parts = [part for part in PureWindowsPath(written).parts if part != ".." and "\\" not in part]
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    # Roboflow's `../train` means the folder beside the YAML, even if there is one above it.
    for path in [*tails[:1], literal, *tails[1:]]:
        for spelling in (path, re.sub(r"\bvalid\b", "val", path)):
            for base in bases:
                if (base / spelling).exists():
                    return base / spelling
    return None


def _label_folder(image_folder: Path) -> Path:
    """Ultralytics' rule: the last `images` in the path becomes `labels`."""
    for parent in (image_folder, *image_folder.parents):
        if parent.name.lower() == "images":
            siblings = (p for p in parent.parent.iterdir() if p.name.lower() == "labels")
            return next(siblings, parent) / image_folder.relative_to(parent)
    return image_folder


def _is_labelimg(class_list: Path) -> bool:
    return class_list.name.lower() == "classes.txt"


def _pairs(
    export: Export, images: Sequence[Path], files: Sequence[Path], splits: dict[Path, Split]
) -> Iterable[tuple[Path, Path]]:
    stems = {normal(image.stem).casefold() for image in images}
    labels = [
        file
        for file in with_suffix(files, ".txt")
        if normal(file.stem).casefold() in stems
        or re.match(rb"\W*\d+(\s+[\d.]+){4}", export.folder.read_bytes(file))
    ]
    return progress(export.pair(images, labels, splits).items(), "Reading labels")


def _read_rows(
    export: Export,
    entry: Entry,
    file: Path,
    names: Sequence[str],
    names_file: str,
    keypoints: bool = False,
) -> None:
    entry.relative = True
    try:
        lines = export.folder.read_lines(file)
    except CalfnetError as error:
        export.error(entry, "unreadable labels", str(error).removeprefix(f"{entry.label_file} "))
        return
    for number, line in lines:
        try:
            label, *values = map(float, line.split()[: 5 if keypoints else None])
        except ValueError:
            label, values = 0, []
        polygon = len(values) >= 6 and len(values) % 2 == 0
        if not (len(values) == 4 or polygon) or not all(map(math.isfinite, [label, *values])):
            message = f"{line[:60]!r} is not 'class x y width height', numbers parted by spaces"
            export.error(entry, "bad row", message, number)
        elif not (label.is_integer() and 0 <= label < len(names)):
            message = f"class {label:g}, but {names_file} names {len(names)} classes"
            export.error(entry, "unknown class", message, number)
        elif (
            min(values) < -OVERHANG
            or max(values) > 1 + OVERHANG
            or (not polygon and min(values[2:]) < 0)
        ):
            message = f"{line[:60]!r} has values outside 0 to 1; YOLO takes shares, not pixels"
            export.error(entry, "bad row", message, number)
        elif polygon:
            entry.shapes.append(enclose(names[int(label)], values, number))
            export.note(entry, "polygon", "a polygon, taken as the box around it", number)
        else:
            x, y, width, height = values
            corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            entry.shapes.append(Shape(names[int(label)], *corners, number))

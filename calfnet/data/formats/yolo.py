"""YOLO labels, as Ultralytics, Roboflow, CVAT, Label Studio, LabelImg and Darknet save them."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from calfnet.data.dataset import SPLITS, Split
from calfnet.data.formats import data_yaml, lists
from calfnet.data.formats.export import Annotations, Entry
from calfnet.data.formats.folder import (
    IMAGE_SUFFIXES,
    Folder,
    normal,
    split_named,
    with_suffix,
)
from calfnet.data.formats.shapes import Shape, enclose
from calfnet.errors import CalfnetError
from calfnet.progress import progress

OVERHANG = 0.1  # Tools let a shape hang a little over the edge; far past it, these are pixels.


def label_files(folder: Folder) -> list[Path]:
    """The text files that have an image's name."""
    stems = {normal(image.stem).casefold() for image in folder.images}
    return [f for f in with_suffix(folder.files, ".txt") if normal(f.stem).casefold() in stems]


def read(folder: Folder, _: Sequence[Path]) -> Annotations:
    """A folder with a data.yaml, or with a list of class names."""
    settings = data_yaml.settings_files(folder)
    if len(settings) > 1:
        files = ", ".join(map(folder.name, settings))
        raise CalfnetError(
            f"{folder.root} holds several datasets ({files}). Name one of the files."
        )
    if settings:
        return read_settings(folder, settings[0])
    export = Annotations(folder)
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


def read_settings(folder: Folder, file: Path) -> Annotations:
    """The images that a data.yaml lists."""
    settings = data_yaml.load(folder, file)
    export = Annotations(folder, data_yaml.class_names(folder, file, settings))
    members = {split: data_yaml.members(export, file, settings, split) for split in SPLITS}
    splits = lists.one_split_each(export, members)
    # CVAT and others may give names alone, and leave the rest to the folders.
    images = list(splits) if any(map(split_named, settings)) else folder.images
    for image, label_file in _pairs(export, images, _files_near(folder, images), splits):
        entry = export.entry(image, label_file, splits.get(image))
        _read_rows(
            export, entry, label_file, export.classes, folder.name(file), "kpt_shape" in settings
        )
    return export


def _files_near(folder: Folder, images: Sequence[Path]) -> list[Path]:
    """The files where the labels of `images` may be."""
    parents = {image.parent for image in images}
    parents |= {_label_folder(parent) for parent in parents}
    files = [file for parent in sorted(parents) for file in sorted(parent.glob("[!.]*"))]
    # A list may pick some images of a folder; the labels of the others are not orphans.
    if unlisted := set(with_suffix(files, *IMAGE_SUFFIXES)).difference(images):
        pairs = folder.pair([*images, *unlisted], with_suffix(files, ".txt"))
        return sorted(set(files) - {pairs.get(image) for image in unlisted})
    return files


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
    export: Annotations, images: Sequence[Path], files: Sequence[Path], splits: dict[Path, Split]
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
    export: Annotations,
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
        export.unreadable(entry, error)
        return
    for number, line in lines:
        try:
            label, *values = map(float, line.split()[: 5 if keypoints else None])
        except ValueError:
            label, values = 0, []
        values = _coordinates(values)
        polygon = len(values) >= 6 and len(values) % 2 == 0
        if _has_confidence(values):
            message = (
                f"{line[:60]!r} seems to hold a confidence, as a model's predictions do. Check "
                "them in a labelling tool, and export them from there"
            )
            export.error(entry, "bad row", message, number)
        elif not (len(values) == 4 or polygon) or not all(map(math.isfinite, [label, *values])):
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


def _coordinates(values: list[float]) -> list[float]:
    """A row's box or polygon, without the keypoints or the track's number that may follow."""
    visibilities = values[6::3]  # Of keypoints, where no data.yaml announces them.
    if len(values) % 3 == 1 and len(visibilities) > 1 and {2} <= set(visibilities) <= {0, 1, 2}:
        return values[:4]
    # Seven values could be a triangle and a track, or a box and a keypoint.
    if len(values) % 2 and len(values) != 7 and values[-1].is_integer():
        return values[:-1]
    return values


def _has_confidence(values: Sequence[float]) -> bool:
    """Ultralytics saves a predicted box with its confidence, and then any track's number."""
    if len(values) == 6 and values[5].is_integer() and values[5] >= 1:
        values = values[:5]
    return len(values) == 5 and 0 < values[4] < 1

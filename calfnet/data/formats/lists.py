"""The text lists that come with YOLO, VOC and LabelMe: class names, and images by split."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from calfnet.data.checks.problems import Problem
from calfnet.data.dataset import SPLITS, Split
from calfnet.data.formats.export import Annotations
from calfnet.data.formats.folder import Folder, split_named, with_suffix

CLASS_LISTS = {"classes.txt", "predefined_classes.txt", "_classes.txt", "labels.txt"}


def class_lists(folder: Folder) -> list[Path]:
    return [
        file
        for file in folder.files
        if file.name.lower() in CLASS_LISTS or file.suffix.lower() in (".names", ".labels")
    ]


def name_classes(export: Annotations) -> None:
    """In the order of a list of classes, if there is one, else of the alphabet."""
    folder = export.folder
    listed = [line for file in class_lists(folder) for _, line in folder.read_lines(file)]
    first_use = {
        shape.name: (e, shape.line) for e in reversed(export.entries) for shape in e.shapes
    }
    unlisted = sorted(first_use.keys() - set(listed))
    export.classes = [name for name in listed if name in first_use] + unlisted
    for name in unlisted if listed else []:
        entry, line = first_use[name]
        export.note(entry, "unlisted class", f"class {name!r} is not in the list of classes", line)


def split_lists(folder: Folder) -> list[Path]:
    """train.txt and its kin. trainval.txt counts only where nothing divides it."""
    lists = [
        file
        for file in with_suffix(folder.files, ".txt")
        if split_named(file.stem)
        and file.parent.name not in ("Segmentation", "Layout", "Action")
        and not folder.find_image(file.stem, file)
        and file.stem.isalpha()
    ]
    divided = {file.parent for file in lists if file.stem.lower() == "train"}
    return [f for f in lists if f.stem.lower() != "trainval" or f.parent not in divided]


def listed_splits(export: Annotations) -> dict[Path, Split]:
    """The split of each image that a list in the folder names."""
    folder = export.folder
    members: dict[Split, list[Path]] = {split: [] for split in SPLITS}
    for file in split_lists(folder):
        split = split_named(file.stem) or "train"
        for number, line in folder.read_lines(file):
            if image := folder.find_image(line, file, split):
                members[split].append(image)
            else:
                missing_from_list(export, file, number, line)
    return one_split_each(export, members)


def missing_from_list(export: Annotations, file: Path, number: int, line: str) -> None:
    message = f"lists {line!r}, but the folder has no one image of that name"
    export.file_error(file, "missing image", message, number)


def one_split_each(
    export: Annotations, members: Mapping[Split, Sequence[Path]]
) -> dict[Path, Split]:
    """An image that is listed for two splits is kept for the later one.

    When that would empty train, as `train: images` with `val: images` does, there is no split.
    """
    splits = {image: split for split in SPLITS for image in members[split]}
    for split in SPLITS:
        export.listed[split].update(members[split])
        for image in (image for image in members[split] if splits[image] != split):
            message = f"listed for both {split} and {splits[image]}, so not used for {split}"
            export.problems.append(
                Problem("note", "listed twice", message, export.folder.name(image))
            )
    if members["train"] and "train" not in splits.values():
        return dict.fromkeys(splits, "train")
    return splits

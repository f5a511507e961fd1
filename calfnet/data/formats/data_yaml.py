"""Ultralytics' data.yaml: the names of the classes, and the images of each split."""

import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from calfnet.data.checks.problems import Problem
from calfnet.data.dataset import Split
from calfnet.data.formats import lists
from calfnet.data.formats.export import Annotations
from calfnet.data.formats.folder import (
    IMAGE_SUFFIXES,
    Folder,
    list_files,
    normal,
    split_named,
    with_suffix,
)
from calfnet.errors import CalfnetError
from calfnet.yaml_files import read_yaml


def settings_files(folder: Folder) -> list[Path]:
    """The YAML files that name classes."""
    return folder.marked(re.compile(rb"\bnames['\"]?\s*:"), ".yaml", ".yml")


def class_names(folder: Folder, file: Path, settings: dict[str, Any]) -> list[str]:
    """The `names` of a data.yaml, in the order of their ids."""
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


def load(folder: Folder, file: Path) -> dict[str, Any]:
    settings = read_yaml(folder.read_text(file), folder.name(file))
    return settings if isinstance(settings, dict) else {}


def members(export: Annotations, file: Path, settings: dict[str, Any], split: Split) -> list[Path]:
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

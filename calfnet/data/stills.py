"""Finding the still images that a command is given."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from calfnet.data.formats.folder import IMAGE_SUFFIXES, list_files, with_suffix
from calfnet.data.inspection import Inspection, inspect
from calfnet.data.threads import in_threads
from calfnet.errors import CalfnetError


def files_in(paths: Iterable[Path], *suffixes: str) -> list[Path]:
    """Each file that `paths` name, and those of these kinds that their folders hold."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise CalfnetError(f"{path} does not exist.")
        files += with_suffix(list_files(path), *suffixes) if path.is_dir() else [path]
    return list(dict.fromkeys(Path(os.path.abspath(file)) for file in files))  # noqa: PTH100


def inspect_stills(files: Iterable[Path]) -> tuple[Mapping[Path, Inspection], list[str]]:
    """The images that can be used, and a sentence about each that cannot."""
    files = list(files)
    found = dict(zip(files, in_threads(inspect, files, "Reading images"), strict=True))
    usable = {file: image for file, image in found.items() if not isinstance(image, str)}
    return usable, [f"{file} is {found[file]}" for file in files if file not in usable]


def is_still(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES

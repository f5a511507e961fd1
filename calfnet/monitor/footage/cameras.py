"""Which files are one camera's, and when each began, judged from all their paths together."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from calfnet.data.formats.folder import normal
from calfnet.errors import CalfnetError
from calfnet.monitor.clock import readings
from calfnet.monitor.footage.layouts import LAYOUTS, Reading, read_any, read_layout, user_layout
from calfnet.monitor.footage.sources import File

NAMES_ERR_BY = 5.0
"""Seconds by which a recorder's files may overlap in the ordinary way."""
RESET_YEAR = 2000
"""A recorder that loses its clock starts again in this year, or in 1970."""
CLOCK_RESET = "its name has the date of a clock that was reset, so its start is unknown"
DAY_FOLDER = re.compile(r"20\d\d[-_.]?(0[1-9]|1[0-2])[-_.]?(0[1-9]|[12]\d|3[01])([AP]M)?")
NUMBERED = re.compile(r"(.*)[-_ ]\(?(\d{1,3})\)?")
NAMES_CHANNEL = re.compile(r"(?<![a-z])(ch|channel|cam|camera)[-_ ]?\d", re.IGNORECASE)


class Placed(NamedTuple):
    path: Path
    name: str
    key: str
    """What the results database knows its camera by."""
    starts: list[float]
    """Empty if it is undated, and two in the hour that autumn repeats."""
    part: int | None = None
    """Parts that share a start follow one another."""
    faults: tuple[str, ...] = ()
    is_given: bool = False
    """Whether the user said which camera it is, or when it began."""


def place_files(
    files: Sequence[File], patterns: Sequence[str] = (), start: datetime | None = None
) -> list[Placed]:
    """Files are one camera's if their paths differ in dates and times alone."""
    own = [user_layout(pattern) for pattern in patterns]
    read: dict[File, Reading] = {}
    placed, patterned = [], set()
    for file in dict.fromkeys(files):
        path = _text(file.path)
        if reading := read_layout(path, own):
            patterned.add(file)
        reading = reading or read_layout(path, [*LAYOUTS.values()]) or read_any(path)
        if start:
            *folders, stem = normal(file.path.with_suffix("").as_posix()).split("/")
            reading = reading or Reading(start, folders, stem, None, True, False, False)
            read[file] = reading._replace(start=start, part=None)
        elif reading and reading.start.year > RESET_YEAR:
            read[file] = reading
        else:
            name, faults = file.name or normal(file.path.stem), (CLOCK_RESET,) * bool(reading)
            placed.append(Placed(file.path, name, normal(str(file.path)), [], None, faults))
    read = _without_substreams(read)
    if not start:
        read |= _parts({file: reading for file, reading in read.items() if file not in patterned})
    for file, folders in _camera_folders(read).items():
        reading, stem = read[file], read[file].camera.strip("-_., ")
        name = file.name or stem or folders[-1].strip("-_. ") or "camera"
        key = f"named {name}" if file.name else "/".join([*folders, reading.camera])
        starts = readings(reading.start)[: 1 if reading.is_summer_time else 2]
        is_given = bool(file.name or start or file in patterned)
        placed.append(Placed(file.path, name, key, starts, reading.part, (), is_given))
    return placed


def check_patterns(files: Sequence[File], patterns: Sequence[str]) -> None:
    for pattern in patterns:
        layouts = [user_layout(pattern)]
        if files and not any(read_layout(_text(file.path), layouts) for file in files):
            raise CalfnetError(
                f"--pattern {pattern} fits the end of no video's path, such as {files[0].path}."
            )


def _text(path: Path) -> str:
    return normal(path.as_posix()).replace("\N{NARROW NO-BREAK SPACE}", " ")


def _without_substreams(read: dict[File, Reading]) -> dict[File, Reading]:
    """A camera may record each file twice, the second time smaller."""

    def slot(file: File, step: int) -> tuple[Path, int]:
        return file.path.parent, int(read[file].start.timestamp() // NAMES_ERR_BY) + step

    main = {slot(f, step) for f in read if not read[f].is_substream for step in (-1, 0, 1)}
    return {f: r for f, r in read.items() if not (r.is_substream and slot(f, 0) in main)}


def _parts(read: dict[File, Reading]) -> dict[File, Reading]:
    """A bare number that ends a name is a part if the name has its channel elsewhere."""
    parts = {}
    for file, reading in read.items():
        numbered = NUMBERED.fullmatch(reading.camera)
        if not numbered or reading.part is not None:
            continue
        tail = reading.camera[numbered.end(1) :]
        if not re.search(rf"\d\D?\d\d\D?{re.escape(tail)}$", _text(file.path.with_suffix(""))):
            continue
        if NAMES_CHANNEL.search(numbered[1]):
            parts[file] = reading._replace(camera=numbered[1], part=int(numbered[2]))
        elif not reading.has_seconds:
            raise CalfnetError(
                f"{file.path}: {numbered[2]} may be its seconds, its part or its camera. Say which "
                "with --pattern, such as '{camera}_%Y%m%d_%H%M_{part}'."
            )
    return parts


def _camera_folders(read: dict[File, Reading]) -> dict[File, list[str]]:
    """Each file's folders, less those that are a date.

    2024 is a year, and 12 an hour, only if all the numbers beside it fit their files as well.
    Otherwise they are ear tags or channels.
    """
    kept: dict[File, list[str]] = {file: [] for file in read}
    dates = dict.fromkeys(read, "")
    for depth in range(max((len(reading.folders) for reading in read.values()), default=0)):
        siblings: dict[tuple[str, ...], dict[File, str]] = defaultdict(dict)
        for file, reading in read.items():
            for folder in reading.folders[depth : depth + 1]:
                siblings[(*kept[file], re.sub(r"\d", "0", folder))][file] = folder
        for folders in siblings.values():
            so_far = {f: dates[f] + re.sub(r"[-_.]", "", name) for f, name in folders.items()}
            all_fit = all(
                len(date) in (4, 6, 8, 10) and f"{read[f].start:%Y%m%d%H}".startswith(date)
                for f, date in so_far.items()
            )
            for file, folder in folders.items():
                if all_fit:
                    dates[file] = so_far[file]
                elif DAY_FOLDER.fullmatch(folder):
                    dates[file] = re.sub(r"\D", "", folder)
                elif folder != f"{read[file].start:%Y-%m}":
                    kept[file].append(folder)
    return kept

"""The user's own table of images: a CSV that gives their recordings, splits or slices."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from calfnet.data.checks.problems import Problem
from calfnet.data.formats.export import Entry
from calfnet.data.formats.folder import SPLIT_WORDS, Folder
from calfnet.data.slices import LIGHTING, OCCLUSION
from calfnet.errors import CalfnetError, nearest

TABLE_NAME = "images.csv"
REMARKS = ("", "note", "notes", "comment", "comments", "remark", "remarks")
CHOICES = {
    "recording": None,
    "camera": None,
    "split": SPLIT_WORDS,
    "lighting": LIGHTING,
    "occlusion": OCCLUSION,
}


def apply_table(table: Path, folder: Folder, entries: Sequence[Entry]) -> list[Problem]:
    """Write what the table says into `entries`, whose images `folder` names."""
    by_image = {entry.image: entry for entry in entries}
    index = Folder(folder.root, files=list(by_image))
    said: dict[tuple[Path, str], str] = {}
    problems, matched = [], False
    for line, image, row in _rows(table):
        if (path := index.find_image(image, table)) is None:
            if namesakes := index.named(image):
                raise CalfnetError(
                    f"{table.name} line {line}: {len(namesakes)} images are called {image!r}. "
                    f"Give the folder too, as in {by_image[namesakes[0]].name}."
                )
            message = f"no labelled image is called {image!r}, so the row was not used"
            problems.append(Problem("note", "unused row", message, table.name, line))
            continue
        matched = True
        for column, value in row.items():
            if choices := CHOICES[column]:
                if (value := value.lower()) not in choices:
                    raise CalfnetError(
                        f"{table.name} line {line}: {column} is {value!r}, "
                        f"but must be one of {', '.join(choices)}."
                    )
                value = SPLIT_WORDS.get(value, value)
            if (earlier := said.setdefault((path, column), value)) != value:
                raise CalfnetError(
                    f"{table.name} line {line}: the {column} of {image} is {value!r}, "
                    f"but an earlier row says {earlier!r}."
                )
            setattr(entry := by_image[path], column, value)
            if column == "split" and entry.supplied_split != "train":
                entry.supplied_split = entry.split
    if not matched:
        raise CalfnetError(f"{table.name}: no row names an image of this dataset.")
    return problems


def _rows(table: Path) -> Iterator[tuple[int, str, dict[str, str]]]:
    """Each row's line, its image and its filled cells."""
    rows = Folder(table.parent).read_table(table, lambda cell: _column(cell) == "image")
    if not rows:
        raise CalfnetError(
            f"{table.name} needs a header row with the column image and any of "
            f"{', '.join(CHOICES)}."
        )
    (line, titles), *rows = rows
    header = _header(f"{table.name} line {line}", titles)
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise CalfnetError(
                f"{table.name} line {line} has more cells than the header. "
                "Put quotes around a value that holds the delimiter."
            )
        row = {column: cell for column, cell in zip(header, cells, strict=False) if cell}
        if cells != titles and (known := {k: row[k] for k in CHOICES if k in row}):
            yield line, row.get("image", ""), known


def _header(where: str, titles: Sequence[str]) -> list[str]:
    """An unknown column may be a known one under another name, so it is never passed over."""
    header, known = list(map(_column, titles)), ["image", *CHOICES]
    for title, column in zip(titles, header, strict=True):
        if column in known and header.count(column) > 1:
            raise CalfnetError(f"{where}: two columns give the {column}. Keep one.")
        if column not in (*known, *REMARKS) and not title.startswith("#"):
            raise CalfnetError(
                f"{where}: the column {title!r} is none of {', '.join(known)}"
                f"{nearest(column, known)} Rename it, or start its name with # to leave it unread."
            )
    return header


def _column(title: str) -> str:
    """What a title such as `Recording ID` or `file_name` stands for."""
    words = re.sub(r"[\s_-]*(id|name|path)$", "", title.lower()) or title.lower()
    return "image" if words == "file" else words

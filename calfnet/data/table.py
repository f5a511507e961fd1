"""The user's own table of images: a CSV that gives recordings, splits, lighting or occlusion."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from calfnet.data.formats.export import Entry
from calfnet.data.formats.folder import SPLIT_WORDS, Folder, normal
from calfnet.data.problems import Problem
from calfnet.data.slices import LIGHTING, OCCLUSION
from calfnet.errors import CalfnetError

TABLE_NAME = "images.csv"
IMAGE_COLUMNS = {"image", "file", "filename", "file name", "file_name"}
CHOICES = {"recording": None, "split": SPLIT_WORDS, "lighting": LIGHTING, "occlusion": OCCLUSION}


def apply_table(table: Path, folder: Folder, entries: Sequence[Entry]) -> list[Problem]:
    """Write what the table says into `entries`, whose images `folder` names."""
    by_image = {entry.image: entry for entry in entries}
    index = Folder(folder.root, files=list(by_image))
    said: dict[tuple[Path, str], str] = {}
    problems, matched = [], False
    for line, image, row in _rows(table):
        if (path := index.find_image(image, table)) is None:
            message = f"no one labelled image is called {image!r}, so the row was not used"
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
    """Each row's line, its image and its filled cells. Spreadsheets differ in their delimiter."""
    text = Folder(table.parent).read_text(table)
    for delimiter in ",;\t":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, list(map(normal, cells))) for cells in reader]
        except csv.Error as error:
            raise CalfnetError(f"{table.name} line {reader.line_num}: {error}.") from error
        for position, (_, cells) in enumerate(rows):
            header = ["image" if cell.lower() in IMAGE_COLUMNS else cell.lower() for cell in cells]
            if "image" in header and CHOICES.keys() & header:
                for line, values in rows[position + 1 :]:
                    row = {k: value for k, value in zip(header, values, strict=False) if value}
                    if values != cells and (known := {k: row[k] for k in CHOICES if k in row}):
                        yield line, row.get("image", ""), known
                return
    raise CalfnetError(
        f"{table.name} needs a header row with the column image and any of {', '.join(CHOICES)}."
    )

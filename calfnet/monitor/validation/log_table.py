"""The rows of an observer's log, from a CSV or a workbook, with each column's role."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from calfnet.data.formats.folder import Folder, normal
from calfnet.errors import CalfnetError, nearest
from calfnet.monitor.settings import is_named_for, words_of
from calfnet.monitor.validation.log_times import CLOCK, DATE, SECONDS
from calfnet.progress import say
from calfnet.spreadsheets import read_workbook

HEADINGS = {
    "start": "(start|begin|onset)( time)?|time( start)?|from|datetime|date time|timestamp",
    "end": "(end|stop|finish)( time)?|time (end|stop)|offset|to|until",
    "duration": "duration",
    "date": "date|day",
    "camera": "cam(era)?( id| name)?",
    "video": "video( file)?( name)?|file|file name|filename|media file( name| path)?",
    "behaviour": "behaviou?rs?|event",
    "status": "behaviou?r type|status",
    "subject": "subject",
    # The rest are BORIS's.
    "observation": "observation id",
    "kind": "observation type",
    "playlist": "source",
    "lengths": "media duration|total length",
    "offset": "time offset",
}
OF_BORIS = ("kind", "playlist", "lengths", "offset")
REMARKS = (
    r"(\w+ )*(notes?|comments?|remarks?|description|observer|id|tag|subject|actor|recipient)( \w+)?"
    r"|(animal|cow|calf|heifer)( no| number| name)?|no?|nr|number|row|index"
)
FLAGS = {"yes", "no", "y", "n", "true", "false", "x", "?", "0", "1", "ok", "unsure", "maybe"}
Cells = list[tuple[int, list[str]]]


class LogRow(NamedTuple):
    line: int
    cells: dict[str, str]
    """By role, without the empty ones."""


def read_rows(path: Path, columns: Mapping[str, str], sources: Collection[str]) -> list[LogRow]:
    """`columns` gives headings their roles, or `ignore`. `sources` names cameras and files."""
    for role in set(columns.values()) - (roles := {*HEADINGS, "ignore"}):
        raise CalfnetError(f"--column gives the role {role!r}, which is none{nearest(role, roles)}")
    given = {words_of(heading): role for heading, role in columns.items()}

    def role_of(cell: str) -> str:
        words = re.sub(r" (s|sec|seconds|hh? mm ss)$", "", words_of(cell))
        usual = (role for role, names in HEADINGS.items() if re.fullmatch(names, words))
        return given.get(words_of(cell)) or next(usual, "")

    tables = {}
    for sheet, cells in _sheets(path):
        headers = (n for n, (_, row) in enumerate(cells) if "start" in map(role_of, row))
        if sheet not in tables and (position := next(headers, None)) is not None:
            header = cells[position][1]
            for heading in given.keys() - set(map(words_of, header)):
                raise CalfnetError(
                    f"{path.name} has no column {heading!r}{nearest(heading, header)}"
                )
            tables[sheet] = _rows(path.name, cells, position, list(map(role_of, header)), sources)
    if not tables:
        raise CalfnetError(
            f"{path.name} is no table with a header row that has the column start. If that has "
            "another name, give it with --column NAME=start."
        )
    rows = [row for table in tables.values() for row in table]
    if sum(map(bool, tables.values())) > 1 and not all("observation" in r.cells for r in rows):
        raise CalfnetError(
            f"{path.name} has a log on each of the sheets {', '.join(tables)}. Hide all but one."
        )
    return rows


def _sheets(path: Path) -> Iterator[tuple[str, Cells]]:
    """A CSV is one sheet, which is given once for each delimiter that it may have."""

    def clean(rows: Cells) -> Cells:
        return [(line, [normal(cell).removeprefix("'") for cell in row]) for line, row in rows]

    if path.suffix.lower() in (".xls", ".ods", ".numbers", ".boris"):
        raise CalfnetError(f"{path.name} cannot be read. Save or export it as .xlsx or .csv.")
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        yield from ((name, clean(rows)) for name, rows in read_workbook(path).items())
        return
    text = Folder(path.parent).read_text(path)
    for delimiter in "\t;,":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            yield "", clean([(reader.line_num, row) for row in reader])
        except csv.Error:
            continue


def _rows(
    name: str, cells: Cells, position: int, roles: list[str], sources: Collection[str]
) -> list[LogRow]:
    header = cells[position][1]
    body = [(line, row) for line, row in cells[position + 1 :] if row != header]
    if line := next((line for line, row in body if any(row[len(header) :])), 0):
        raise CalfnetError(f"{name} line {line} has more cells than its header.")
    # BORIS's other columns are its own, or the observation's variables, whatever their names.
    if "behaviour" in roles and {"playlist", "lengths"} & set(roles):
        first = roles.index("subject" if "subject" in roles else "behaviour")
        roles = [
            "" if n < first and role in ("start", "end", "date", "duration") and n else role
            for n, role in enumerate(roles)
        ]
    else:
        roles = ["" if role in OF_BORIS else role for role in roles]
        for index in (n for n, role in enumerate(roles) if not role):
            values = {row[index] for _, row in body if row[index:]} - {""}
            roles[index] = _guessed_role(name, header[index], values, roles, sources)
    if twice := [role for role in HEADINGS if roles.count(role) > 1]:
        raise CalfnetError(
            f"{name} has two columns for {twice[0]}. Keep one, or give --column NAME=ignore."
        )
    rows = (
        LogRow(
            line, {r: cell for r, cell in zip(roles, row, strict=False) if r in HEADINGS and cell}
        )
        for line, row in body
    )
    above = _preamble(cells[:position])
    return [LogRow(line, above | found) for line, found in rows if found]


def _preamble(cells: Cells) -> dict[str, str]:
    """BORIS 7 lists an observation's files and its offset above the header."""
    pairs = [(words_of(row[0]), row[1]) for _, row in cells if len(row) > 1]
    files = ";".join(value for key, value in pairs if key == "player 1")
    offset = next((value for key, value in pairs if key == "time offset s"), "")
    return {role: value for role, value in [("playlist", files), ("offset", offset)] if value}


def _guessed_role(
    name: str, heading: str, values: set[str], roles: list[str], sources: Collection[str]
) -> str:
    """An unknown column is passed over only if what it holds cannot change the score."""
    words, folded = words_of(heading), {value.casefold() for value in values}
    if values and not {"camera", "video"} & set(roles) and folded <= set(sources):
        return "video" if all("." in value[-5:] for value in values) else "camera"
    if not values or re.fullmatch(REMARKS, words):
        return ""
    if "behaviour" not in roles and any(is_named_for("mounting", value) for value in values):
        return "behaviour"
    has_end = bool({"end", "duration"} & set(roles))
    if any(CLOCK.fullmatch(value) or DATE.fullmatch(value) for value in values):
        doubt = "times or dates"
    elif folded <= FLAGS and (len(values) > 1 or not all(map(str.isdigit, values))):
        doubt = "marks that may say which rows count"
    elif all(map(SECONDS.fullmatch, values)):
        doubt = "" if has_end or len(values) == 1 or not words else "numbers that may be ends"
    else:
        doubt = "what may be behaviours" * ("behaviour" not in roles and len(values) > 1)
    if doubt:
        raise CalfnetError(
            f"{name}: the column {heading!r} is unknown, and holds {doubt}. Give --column "
            f"'{heading}=ignore', or its role: end, duration, date, camera, video or behaviour."
        )
    say(f"Note: the column {heading!r} of {name} is not used.")
    return ""

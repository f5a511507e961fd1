"""Tables that Excel opens as they are meant, and the text of its workbooks."""

import csv
import zipfile
from collections.abc import Iterable
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Any

from calfnet.errors import CalfnetError
from calfnet.files import replacing

Rows = Iterable[Iterable[Any]]
MOST_WORKBOOK_BYTES = 100_000_000
"""Unpacked."""
MOST_COLUMNS = 200


def write_csv(path: Path, rows: Rows) -> None:
    """The byte order mark makes Excel read accents and Chinese as they are."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(map(_cell, row) for row in rows)


def read_workbook(path: Path) -> dict[str, list[tuple[int, list[str]]]]:
    """Each visible sheet's filled rows, after their numbers. Dates and times are ISO 8601's."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MOST_WORKBOOK_BYTES:
                raise ValueError(f"it unpacks to over {MOST_WORKBOOK_BYTES // 10**6} MB")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            sheets = {}
            for sheet in (each for each in workbook.worksheets if each.sheet_state == "visible"):
                sheet.reset_dimensions()  # Some programs state a wrong size.
                rows = enumerate(sheet.iter_rows(max_col=MOST_COLUMNS, values_only=True), 1)
                filled = ((n, row) for n, row in rows if row.count(None) < len(row))
                sheets[sheet.title] = [(n, list(map(_text, row))) for n, row in filled]
            return sheets
    except Exception as error:  # openpyxl passes on those of its parsers, which share no base.
        raise CalfnetError(f"{path.name} does not open as an Excel workbook: {error}.") from error


def _text(value: Any) -> str:
    if isinstance(value, timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    return "" if value is None else str(value)


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # A spreadsheet would run it as a formula.
    return value

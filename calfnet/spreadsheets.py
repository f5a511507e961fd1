"""Tables that Excel opens as they are meant."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from calfnet.files import replacing

Rows = Iterable[Iterable[Any]]


def write_csv(path: Path, rows: Rows) -> None:
    """The byte order mark makes Excel read accents and Chinese as they are."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # A spreadsheet would run it as a formula.
    return value

"""What commands print on standard output."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def emit(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    """Print a command's result for a program or for a person."""
    click.echo(json.dumps(result, ensure_ascii=False, default=str) if as_json else text)


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Aligned columns, with three decimals for floats and a dash for what is missing."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def show_stages(
    stages: Sequence[tuple[str, int, int]],
    notes: Sequence[str],
    more: Mapping[str, Any],
    as_json: bool,
) -> None:
    """A dry run's result: each stage with its trials and their epochs."""
    total = sum(trials * epochs for _, trials, epochs in stages)
    plan = [dict(zip(("stage", "trials", "epochs"), stage, strict=True)) for stage in stages]
    text = [table(["stage", "trials", "epochs each"], stages), f"{total} epochs at most.", *notes]
    emit({"stages": plan, "epochs": total, **more}, "\n".join(text), as_json)


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else str(value)

"""The results as CSV files."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from calfnet.monitor.budgets import budgets
from calfnet.monitor.clock import day_of, hour_of, time_text
from calfnet.monitor.ledger import Ledger
from calfnet.monitor.records import Bout, Box, Camera
from calfnet.spreadsheets import write_csv

Row = Iterable[Any]
TIMES = "start,end,seconds"
BUDGET = "observed_seconds,unobserved_seconds,behaviour,animal_seconds,share,mean_animals"


def write_table(path: Path, header: str, rows: Iterable[Row]) -> None:
    rounded = ([round(v, 3) if isinstance(v, float) else v for v in row] for row in rows)
    write_csv(path, itertools.chain([header.split(",")], rounded))


def times(camera: Camera, start: float, end: float) -> tuple[str, str, float]:
    return time_text(camera, start), time_text(camera, end), end - start


def centre(box: Box) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def _budget(period_of: Callable[..., str], ledger: Ledger, camera: Camera) -> Iterator[Row]:
    for budget in budgets(ledger, camera, period_of):
        seconds = [float(s) if budget.observed else None for s in budget.animal_seconds]
        for row in zip(ledger.classes, seconds, budget.shares, budget.animals, strict=True):
            yield (*budget[:3], *row)


def _bout(camera: Camera, bout: Bout) -> Row:
    whole = "no" if bout.cut_start or bout.cut_end else "yes"
    return (*times(camera, bout.start, bout.end), whole, *centre(bout.first))


def _bouts(ledger: Ledger, camera: Camera) -> Iterator[Row]:
    return ((bout.behaviour, *_bout(camera, bout)) for bout in ledger.bouts(camera))


def _visits(ledger: Ledger, camera: Camera) -> Iterator[Row]:
    for visit in ledger.visits(camera):
        place = "feeder" if visit.behaviour == ledger.settings.feeder else "drinker"
        yield (place, *_bout(camera, visit))


def _events(ledger: Ledger, camera: Camera) -> Iterator[Row]:
    for event in ledger.events(camera):
        when = times(camera, event.start, event.end)
        yield (*when, event.confidence, *centre(event.box), event.snapshot, event.clip)


def _unobserved(ledger: Ledger, camera: Camera) -> Iterator[Row]:
    return (times(camera, *span) for span in ledger.unobserved(camera))


def _recordings(ledger: Ledger, camera: Camera) -> Iterator[Row]:
    for each in ledger.recordings(camera):
        yield (each.path, *times(camera, each.start, each.end), "; ".join(each.faults))


TABLES: dict[str, tuple[str, Callable[[Ledger, Camera], Iterator[Row]]]] = {
    "budget_hourly.csv": (f"hour,{BUDGET}", partial(_budget, hour_of)),
    "budget_daily.csv": (f"day,{BUDGET}", partial(_budget, day_of)),
    "bouts.csv": (f"behaviour,{TIMES},whole,x,y", _bouts),
    "visits.csv": (f"place,{TIMES},whole,x,y", _visits),
    "events.csv": (f"{TIMES},confidence,x,y,snapshot,clip", _events),
    "unobserved.csv": (TIMES, _unobserved),
    "recordings.csv": (f"file,{TIMES},faults", _recordings),
}


def write_tables(ledger: Ledger) -> None:
    for name, (header, rows_of) in TABLES.items():
        rows = ((c.name, *row) for c in ledger.cameras() for row in rows_of(ledger, c))
        write_table(ledger.out / name, f"camera,{header}", rows)

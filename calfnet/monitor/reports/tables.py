"""The results as CSV files."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from calfnet.monitor import spans
from calfnet.monitor.behaviour.budgets import budgets
from calfnet.monitor.behaviour.zones import zone_names
from calfnet.monitor.clock import day_of, hour_of, time_text
from calfnet.monitor.records import Bout, Box, Camera
from calfnet.monitor.storage.database import ResultsDatabase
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


def _budget(
    period_of: Callable[..., str], database: ResultsDatabase, camera: Camera, zone: str = ""
) -> Iterator[Row]:
    for budget in budgets(database, camera, period_of, zone):
        seconds = [float(s) if budget.observed else None for s in budget.animal_seconds]
        for row in zip(database.classes, seconds, budget.shares, budget.animals, strict=True):
            yield (*budget[:3], *row)


def _zone_budget(
    period_of: Callable[..., str], database: ResultsDatabase, camera: Camera
) -> Iterator[Row]:
    for zone in zone_names(database.zones.get(camera.name, [])):
        yield from ((zone, *row) for row in _budget(period_of, database, camera, zone))


def _bouts(
    read: Callable[..., Iterator[Bout]], database: ResultsDatabase, camera: Camera
) -> Iterator[Row]:
    for bout in read(database, camera):
        whole = "no" if bout.cut_start or bout.cut_end else "yes"
        yield (bout.behaviour, *times(camera, bout.start, bout.end), whole, *centre(bout.first))


def _events(database: ResultsDatabase, camera: Camera) -> Iterator[Row]:
    for event in database.events(camera):
        when = times(camera, event.start, event.end)
        yield (*when, event.confidence, *centre(event.box), event.snapshot, event.clip)


def _unobserved(database: ResultsDatabase, camera: Camera) -> Iterator[Row]:
    return (times(camera, *span) for span in database.unobserved(camera))


def _recordings(database: ResultsDatabase, camera: Camera) -> Iterator[Row]:
    for each in database.recordings(camera):
        yield (each.path, *times(camera, each.start, each.end), "; ".join(each.faults))


def _history(database: ResultsDatabase, camera: Camera) -> Iterator[Row]:
    for model, seen in database.history(camera):
        when = times(camera, seen[0][0], seen[-1][1])[:2]
        yield (*when, spans.length(seen), model.name, model.sha256, model.file, model.every)


TABLES: dict[str, tuple[str, Callable[[ResultsDatabase, Camera], Iterator[Row]]]] = {
    "budget_hourly.csv": (f"hour,{BUDGET}", partial(_budget, hour_of)),
    "budget_daily.csv": (f"day,{BUDGET}", partial(_budget, day_of)),
    "bouts.csv": (f"behaviour,{TIMES},whole,x,y", partial(_bouts, ResultsDatabase.bouts)),
    "visits.csv": (f"place,{TIMES},whole,x,y", partial(_bouts, ResultsDatabase.visits)),
    "zone_budget_hourly.csv": (f"zone,hour,{BUDGET}", partial(_zone_budget, hour_of)),
    "zone_budget_daily.csv": (f"zone,day,{BUDGET}", partial(_zone_budget, day_of)),
    "zone_visits.csv": (f"zone,{TIMES},whole,x,y", partial(_bouts, ResultsDatabase.zone_visits)),
    "events.csv": (f"{TIMES},confidence,x,y,snapshot,clip", _events),
    "unobserved.csv": (TIMES, _unobserved),
    "recordings.csv": (f"file,{TIMES},faults", _recordings),
    "history.csv": ("start,end,observed_seconds,model,sha256,copy,every", _history),
}


def write_tables(database: ResultsDatabase) -> None:
    for name, (header, rows_of) in TABLES.items():
        rows = ((c.name, *row) for c in database.cameras() for row in rows_of(database, c))
        write_table(database.out / name, f"camera,{header}", rows)

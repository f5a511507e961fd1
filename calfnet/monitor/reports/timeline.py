"""The results as one page: for each camera and day, who did what when."""

import math
from collections import deque
from collections.abc import Callable
from datetime import datetime
from typing import Any

import numpy as np

from calfnet.evaluation.pages import render
from calfnet.files import replacing
from calfnet.monitor import spans
from calfnet.monitor.behaviour.budgets import QUARTER_HOUR, Budget, budgets
from calfnet.monitor.behaviour.zones import zone_names
from calfnet.monitor.clock import camera_title, day_of, time_text
from calfnet.monitor.records import TICK, Camera, Event, ModelUse
from calfnet.monitor.reports.pictures import colour_of, embedded_jpeg, view_path
from calfnet.monitor.spans import Span
from calfnet.monitor.storage.database import ResultsDatabase

TIMELINE = "timeline.html"
# The page stays small however long a camera runs. The CSV files hold everything.
LATEST_DAYS, LATEST_EVENTS = 31, 24
COLUMNS, WIDTH, HEIGHT = 288, 1000, 100
STEPS = (TICK, 20, 30, 60, 180, 300)
THUMBNAIL_WIDTH, VIEW_WIDTH = 320, 640
DAY = 86400
ZONE_COLOURS = ("0077bb", "ee7733", "009988", "ee3377", "33bbee", "cc3311")


def write_timeline(database: ResultsDatabase) -> None:
    cameras = [_camera(database, camera) for camera in database.cameras()]
    used = {model.sha256: model for camera in cameras for model, _ in camera["history"]}
    page = render(
        "timeline.html",
        title="Behaviour over time",
        synthetic=False,
        method=database.method,
        models=list(used.values()),
        legend=[(name, colour_of(label)) for label, name in enumerate(database.classes)],
        cameras=cameras,
    )
    with replacing(database.out / TIMELINE) as draft:
        draft.write_text(page, encoding="utf-8")


def _camera(database: ResultsDatabase, camera: Camera) -> dict[str, Any]:
    polygons = database.zones.get(camera.name, [])
    names = zone_names(polygons)
    zones = {name: ZONE_COLOURS[number % len(ZONE_COLOURS)] for number, name in enumerate(names)}
    days = [b for b in budgets(database, camera, day_of) if b.observed][-LATEST_DAYS:]
    by_zone = {z: {b.period: b for b in budgets(database, camera, day_of, z)} for z in zones}
    starts: list[float] = []
    latest: deque[Event] = deque(maxlen=LATEST_EVENTS)
    for event in database.events(camera):
        starts.append(event.start)
        latest.append(event)
    gaps = database.unobserved(camera)
    return {
        "title": camera_title(camera),
        "observed": spans.length(database.observed(camera)),
        "unobserved": spans.length(gaps),
        "faults": [(r.path, fault) for r in database.recordings(camera) for fault in r.faults][
            -20:
        ],
        "view": embedded_jpeg(view_path(database.out, camera), VIEW_WIDTH) if polygons else "",
        "polygons": polygons,
        "zones": zones,
        "days": [(day, [by_zone[zone][day.period] for zone in zones]) for day in days],
        "strips": _strips(database, camera, days, names, gaps, starts),
        "history": _history(database, camera),
        "count": len(starts),
        "events": [_event(database, camera, event) for event in reversed(latest)],
    }


def _history(database: ResultsDatabase, camera: Camera) -> list[tuple[ModelUse, str]]:
    """Each model, and when its footage began."""
    changes: list[tuple[ModelUse, str]] = []
    for model, seen in database.history(camera):
        if not changes or changes[-1][0].sha256 != model.sha256:
            changes.append((model, time_text(camera, seen[0][0])[:-2]))
    return changes


def _strips(
    database: ResultsDatabase,
    camera: Camera,
    days: list[Budget],
    zones: list[str],
    gaps: list[Span],
    events: list[float],
) -> list[dict[str, Any]]:
    """Each day's mean numbers of animals as SVG paths. Several days share both their scales."""
    periods: dict[str, Span] = {}
    for first, last in database.periods(camera):
        for now in range(int(first // QUARTER_HOUR) * QUARTER_HOUR, math.ceil(last), QUARTER_HOUR):
            start = periods.get(date := day_of(camera, now), (max(first, now),))[0]
            periods[date] = (start, min(last, now + QUARTER_HOUR))
    shown, lined_up = [periods[day.period] for day in days], len(days) > 1
    length = DAY if lined_up else spans.length(shown)
    step = next((step for step in STEPS if length / step <= COLUMNS), STEPS[-1])

    def means(span: Span, zone: str = "") -> dict[int, np.ndarray]:
        tallies = database.tallies(camera, step, span, zone)
        return {now: row[1:] / row[0] for now, row in tallies.items()}

    pen = [means(span) for span in shown]
    most = max(1, math.ceil(max((r.sum() for day in pen for r in day.values()), default=1) - 0.01))
    strips = []
    for (start, end), day, counts in zip(shown, days, pen, strict=True):

        def x(now: float, start: float = start, end: float = end) -> float:
            now = min(max(now, start), end - 1e-3)
            return round(
                WIDTH * (_time_of_day(camera, now) if lined_up else now - start) / length, 1
            )

        ticks = np.linspace(start, end, 5)
        labels = [time_text(camera, now)[:-2].split()[-1] for now in ticks]
        in_zones = [
            {now: row.sum(keepdims=True) for now, row in means((start, end), zone).items()}
            for zone in zones
        ]
        strips.append(
            {
                "day": day.period,
                "most": most,
                "paths": _stacked(counts, len(database.classes), step, most, x),
                "zones": [_stacked(each, 1, step, most, x)[0] for each in in_zones],
                "gaps": "".join(_bar(x(a), x(b), 0, 1) for a, b in spans.within(gaps, start, end)),
                "events": [x(now) for now in events if start <= now < end],
                "labels": [f"{hour:02}:00" for hour in range(0, 25, 6)] if lined_up else labels,
            }
        )
    return strips


def _time_of_day(camera: Camera, now: float) -> float:
    """By the clock, so that the days on which it changes line up too."""
    if not camera.dated:
        return now % DAY
    local = datetime.fromtimestamp(now)
    return (local - local.replace(hour=0, minute=0, second=0, microsecond=0)).total_seconds()


def _stacked(
    means: dict[int, np.ndarray], layers: int, step: int, most: int, x: Callable[[float], float]
) -> list[str]:
    paths = [""] * layers
    for now, row in means.items():
        left, right = x(now), x(now + step - 1e-3)
        for layer, top in enumerate(np.cumsum(row / most).tolist()):
            if row[layer]:
                paths[layer] += _bar(left, right, top - float(row[layer]) / most, top)
    return paths


def _bar(left: float, right: float, low: float, high: float) -> str:
    top, bottom = (round(HEIGHT * (1.0 - share), 1) for share in (high, low))
    return f"M{left} {top}H{right}V{bottom}H{left}Z"


def _event(database: ResultsDatabase, camera: Camera, event: Event) -> dict[str, Any]:
    address = embedded_jpeg(database.out / event.snapshot, THUMBNAIL_WIDTH)
    return {"event": event, "address": address, "time": time_text(camera, event.start)[:-2]}

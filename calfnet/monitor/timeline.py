"""The results as one page: for each camera and day, who did what when."""

import base64
import math
from collections import deque
from typing import Any

import cv2
import numpy as np

from calfnet.data.images import read_image
from calfnet.evaluation.pages import render
from calfnet.files import replacing
from calfnet.monitor import spans
from calfnet.monitor.budgets import QUARTER_HOUR, budgets
from calfnet.monitor.clock import day_of, time_text
from calfnet.monitor.ledger import Ledger
from calfnet.monitor.pictures import colour_of
from calfnet.monitor.records import TICK, Camera, Event
from calfnet.monitor.spans import Span

TIMELINE = "timeline.html"
# The page stays small however long a camera runs. The CSV files hold everything.
LATEST_DAYS, LATEST_EVENTS = 31, 24
COLUMNS, WIDTH, HEIGHT = 288, 1000, 100
STEPS = (TICK, 20, 30, 60, 180, 300)
THUMBNAIL_WIDTH = 320


def write_timeline(ledger: Ledger) -> None:
    page = render(
        "timeline.html",
        title="Behaviour over time",
        synthetic=False,
        method=ledger.method,
        legend=[(name, colour_of(label)) for label, name in enumerate(ledger.classes)],
        cameras=[_camera(ledger, camera) for camera in ledger.cameras()],
    )
    with replacing(ledger.out / TIMELINE) as draft:
        draft.write_text(page, encoding="utf-8")


def _camera(ledger: Ledger, camera: Camera) -> dict[str, Any]:
    days = [budget for budget in budgets(ledger, camera, day_of) if budget.observed][-LATEST_DAYS:]
    first, last = ledger.extent(camera)
    periods: dict[str, Span] = {}
    for now in range(int(first // QUARTER_HOUR) * QUARTER_HOUR, math.ceil(last), QUARTER_HOUR):
        start = periods.get(day := day_of(camera, now), (max(first, now),))[0]
        periods[day] = (start, min(last, now + QUARTER_HOUR))
    starts: list[float] = []
    latest: deque[Event] = deque(maxlen=LATEST_EVENTS)
    for event in ledger.events(camera):
        starts.append(event.start)
        latest.append(event)
    gaps = ledger.unobserved(camera)
    return {
        "name": camera.name,
        "observed": spans.length(ledger.observed(camera)),
        "unobserved": spans.length(gaps),
        "faults": [(r.path, fault) for r in ledger.recordings(camera) for fault in r.faults][-20:],
        "days": [(day, _strip(ledger, camera, periods[day.period], gaps, starts)) for day in days],
        "count": len(starts),
        "events": [_event(ledger, camera, event) for event in reversed(latest)],
    }


def _strip(
    ledger: Ledger, camera: Camera, span: Span, gaps: list[Span], events: list[float]
) -> dict[str, Any]:
    """The mean number of animals in each behaviour, stacked, as SVG paths."""
    start, end = span
    step = next((step for step in STEPS if (end - start) / step <= COLUMNS), STEPS[-1])
    means = {now: row[1:] / row[0] for now, row in ledger.tallies(camera, step, span).items()}
    most = max(1, math.ceil(max((row.sum() for row in means.values()), default=1) - 0.01))

    def x(now: float) -> float:
        return round(WIDTH * (min(max(now, start), end) - start) / (end - start), 1)

    def bar(left: float, right: float, low: float, high: float) -> str:
        top, bottom = (round(HEIGHT * (1 - level / most), 1) for level in (high, low))
        return f"M{x(left)} {top}H{x(right)}V{bottom}H{x(left)}Z"

    paths = [""] * len(ledger.classes)
    for now, row in means.items():
        for label, top in enumerate(np.cumsum(row).tolist()):
            if row[label]:
                paths[label] += bar(now, now + step, top - float(row[label]), top)
    return {
        "most": most,
        "paths": paths,
        "gaps": "".join(bar(*gap, 0, most) for gap in gaps if gap[0] < end and gap[1] > start),
        "events": [x(now) for now in events if start <= now < end],
        "labels": [time_text(camera, now)[:-2].split()[-1] for now in np.linspace(start, end, 5)],
    }


def _event(ledger: Ledger, camera: Camera, event: Event) -> dict[str, Any]:
    address = ""
    if (path := ledger.out / event.snapshot).is_file():  # Old ones may have been cleared away.
        pixels = read_image(path)[..., ::-1]
        scale = THUMBNAIL_WIDTH / pixels.shape[1]
        small = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        data = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
        address = f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"
    return {"event": event, "address": address, "time": time_text(camera, event.start)[:-2]}

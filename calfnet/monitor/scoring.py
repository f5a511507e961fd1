"""Mounting events beside an observer's log."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from calfnet.errors import CalfnetError
from calfnet.monitor import spans
from calfnet.monitor.ledger import Ledger
from calfnet.monitor.observer_log import Sighting, moment, read_log
from calfnet.monitor.records import Camera, Event
from calfnet.monitor.spans import Span


class Verdict(NamedTuple):
    outcome: str
    """found, missed or unobserved for a logged mount; else false alarm, or extra if near one."""
    camera: Camera
    event: Event | None
    sighting: Sighting | None

    @property
    def span(self) -> Span:
        either = self.event or self.sighting
        assert either
        return either.start, either.end


class Score(NamedTuple):
    verdicts: list[Verdict]
    observed_seconds: float

    def figures(self) -> dict[str, Any]:
        outcomes = [verdict.outcome for verdict in self.verdicts]
        found, missed = outcomes.count("found"), outcomes.count("missed")
        false = outcomes.count("false alarm") + outcomes.count("extra")
        hours = self.observed_seconds / 3600
        return {
            "found": found,
            "missed": missed,
            "false_alarms": false,
            "unobserved": outcomes.count("unobserved"),
            "recall": found / (found + missed) if found + missed else None,
            "precision": found / (found + false) if found + false else None,
            "false_alarms_per_hour": false / hours if hours else None,
            "observed_seconds": round(self.observed_seconds, 3),
        }


def score(
    ledger: Ledger,
    log: Path,
    tolerance: float,
    since: str | None = None,
    until: str | None = None,
    cameras: Sequence[str] = (),
) -> Score:
    """Within the time that the observer watched, on `cameras`, else on those that the log names."""
    if not ledger.settings.mounting:
        raise CalfnetError(
            f"the model of {ledger.out} has no class for mounting, and so no events."
        )
    sightings, known = read_log(log, ledger), ledger.cameras()
    if unknown := set(cameras) - {camera.name for camera in known}:
        raise CalfnetError(
            f"there is no camera {unknown.pop()!r}, only {', '.join(c.name for c in known)}."
        )
    names = set(cameras) or {s.camera.name for s in sightings} or {c.name for c in known}
    verdicts: list[Verdict] = []
    seconds = 0.0
    for camera in (camera for camera in known if camera.name in names):
        extent = ledger.extent(camera)
        try:
            start = moment(since, camera, extent, extent[0]) if since else -np.inf
            end = moment(until, camera, extent, extent[0]) if until else np.inf
        except ValueError as error:
            raise CalfnetError(f"--from or --to: {error}.") from None
        observed = [
            (max(a, start), min(b, end))
            for a, b in ledger.observed(camera)
            if a < end and b > start
        ]
        events = [
            event for event in ledger.events(camera) if event.start < end and event.end > start
        ]
        logged = [s for s in sightings if s.camera == camera and s.start <= end and s.end >= start]
        seconds += spans.length(observed)
        verdicts += sorted(
            _verdicts(camera, events, logged, observed, tolerance), key=lambda v: v.span
        )
    return Score(verdicts, seconds)


def pairs(costs: np.ndarray, allowed: np.ndarray) -> dict[int, int]:
    """As many allowed pairs of a row and a column as there can be, at the least cost."""
    rows, columns = linear_sum_assignment(np.where(allowed, costs, 1e9))
    return {
        int(row): int(column)
        for row, column in zip(rows, columns, strict=True)
        if allowed[row, column]
    }


def _verdicts(
    camera: Camera,
    events: list[Event],
    logged: list[Sighting],
    observed: list[Span],
    tolerance: float,
) -> Iterator[Verdict]:
    """Each event can stand for one logged mount at most, so a mount reported twice is an error."""
    starts, ends = np.array([(event.start, event.end) for event in events]).reshape(-1, 2).T
    firsts, lasts = np.array([(each.start, each.end) for each in logged]).reshape(-1, 2).T
    near = (starts[:, None] <= lasts + tolerance) & (ends[:, None] >= firsts - tolerance)
    matches = pairs(abs(starts[:, None] - firsts), near)
    for index, event in enumerate(events):
        if index in matches:
            yield Verdict("found", camera, event, logged[matches[index]])
        else:
            yield Verdict("extra" if near[index].any() else "false alarm", camera, event, None)
    for index in sorted(set(range(len(logged))) - set(matches.values())):
        each = logged[index]
        in_sight = any(each.start <= end and each.end >= start for start, end in observed)
        yield Verdict("missed" if in_sight else "unobserved", camera, None, each)

"""Mounting events beside an observer's log."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from calfnet.errors import CalfnetError
from calfnet.monitor import spans
from calfnet.monitor.behaviour.tracking import best_pairs
from calfnet.monitor.records import Camera, Event
from calfnet.monitor.spans import Span
from calfnet.monitor.storage.database import ResultsDatabase
from calfnet.monitor.validation.log_times import moment
from calfnet.monitor.validation.observer_log import Log, Sighting


class Outcome(NamedTuple):
    kind: str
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
    outcomes: list[Outcome]
    observed_seconds: float

    def figures(self) -> dict[str, Any]:
        kinds = [outcome.kind for outcome in self.outcomes]
        found, missed = kinds.count("found"), kinds.count("missed")
        false = kinds.count("false alarm") + kinds.count("extra")
        hours = self.observed_seconds / 3600
        return {
            "found": found,
            "missed": missed,
            "false_alarms": false,
            "unobserved": kinds.count("unobserved"),
            "recall": found / (found + missed) if found + missed else None,
            "precision": found / (found + false) if found + false else None,
            "false_alarms_per_hour": false / hours if hours else None,
            "observed_seconds": round(self.observed_seconds, 3),
        }


def score(
    database: ResultsDatabase,
    log: Log,
    tolerance: float,
    since: str | None = None,
    until: str | None = None,
    cameras: Sequence[str] = (),
) -> Score:
    """Within the time that the observer watched, on `cameras`, else on those that the log names."""
    sightings, known = log.sightings, database.cameras()
    if unknown := set(cameras) - {camera.name for camera in known}:
        raise CalfnetError(
            f"there is no camera {unknown.pop()!r}, only {', '.join(c.name for c in known)}."
        )
    in_log = {s.camera.name for s in sightings} | {r.camera.name for r in log.played}
    names = set(cameras) or in_log or {c.name for c in known}
    outcomes: list[Outcome] = []
    seconds = 0.0
    for camera in (camera for camera in known if camera.name in names):
        periods = database.periods(camera)
        try:
            start = moment(since, camera, periods, periods[0][0]) if since else -np.inf
            end = moment(until, camera, periods, periods[0][0]) if until else np.inf
        except ValueError as error:
            raise CalfnetError(f"--from or --to: {error}.") from None
        played: list[Span] = []
        for span in sorted((r.start, r.end) for r in log.played if r.camera == camera):
            spans.extend(played, span)
        watched = spans.within(played or [(-np.inf, np.inf)], start, end)
        in_sight = database.observed(camera)
        observed = [part for span in watched for part in spans.within(in_sight, *span)]
        events = [e for e in database.events(camera) if spans.within(watched, e.start, e.end)]
        logged = [s for s in sightings if s.camera == camera and s.start <= end and s.end >= start]
        seconds += spans.length(observed)
        outcomes += sorted(
            _outcomes(camera, events, logged, observed, tolerance), key=lambda v: v.span
        )
    return Score(outcomes, seconds)


def pairs(costs: np.ndarray, allowed: np.ndarray) -> dict[int, int]:
    """As many allowed pairs of a row and a column as there can be, at the least cost."""
    if not allowed.any():
        return {}
    shares = (costs - costs[allowed].min()) / (np.ptp(costs[allowed]) + 1) / (len(costs) + 1)
    rows, columns = best_pairs(np.where(allowed, 1 - shares, 0))
    return dict(zip(rows.tolist(), columns.tolist(), strict=True))


def _outcomes(
    camera: Camera,
    events: list[Event],
    logged: list[Sighting],
    observed: list[Span],
    tolerance: float,
) -> Iterator[Outcome]:
    """Each event can stand for one logged mount at most, so a mount reported twice is an error."""
    starts, ends = np.array([(event.start, event.end) for event in events]).reshape(-1, 2).T
    firsts, lasts = np.array([(each.start, each.end) for each in logged]).reshape(-1, 2).T
    near = (starts[:, None] <= lasts + tolerance) & (ends[:, None] >= firsts - tolerance)
    matches = pairs(abs(starts[:, None] - firsts), near)
    for index, event in enumerate(events):
        if index in matches:
            yield Outcome("found", camera, event, logged[matches[index]])
        else:
            yield Outcome("extra" if near[index].any() else "false alarm", camera, event, None)
    for index in sorted(set(range(len(logged))) - set(matches.values())):
        each = logged[index]
        in_sight = any(each.start <= end and each.end >= start for start, end in observed)
        yield Outcome("missed" if in_sight else "unobserved", camera, None, each)

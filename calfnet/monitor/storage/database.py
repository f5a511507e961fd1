"""All that has been observed, in one SQLite file from which every report is made.

Findings go in together with the time that they cover, in one transaction, and time that is in the
database is never watched again. So a restart counts nothing twice.
"""

import itertools
import json
import math
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from calfnet.errors import CalfnetError
from calfnet.monitor import spans
from calfnet.monitor.behaviour.zones import Polygon, Polygons
from calfnet.monitor.records import (
    TICK,
    Behaviour,
    Bout,
    Camera,
    Event,
    Findings,
    ModelUse,
    Packed,
    Recording,
    joined,
)
from calfnet.monitor.settings import Settings
from calfnet.monitor.spans import Span
from calfnet.monitor.storage.schema import FORMAT_VERSION, create, migrate, tally_columns

DATABASE = "monitor.db"
SNAPSHOT = "json_extract(json, '$.snapshot')"
LONGEST_OUTAGE = 31 * 86400
"""Seconds without footage, past which the camera was not in use, or its clock was wrong."""


class ResultsDatabase:
    """With a `method` (the classes, thresholds and time zone) it is made, if it is not there."""

    def __init__(self, out: Path, method: dict[str, Any] | None = None) -> None:
        self.out = out
        if method is None and not (out / DATABASE).is_file():
            raise CalfnetError(f"{out} holds no results of `calfnet monitor`.")
        try:
            self._db = sqlite3.connect(out / DATABASE, timeout=600)
            ((version,),) = self._db.execute("PRAGMA user_version")
            if version == 0 and method:
                create(self._db, method)
            elif version == 1:
                migrate(self._db)
            elif version != FORMAT_VERSION:
                raise CalfnetError(
                    f"{out / DATABASE} has format {version}, and this calfnet reads 1 to "
                    f"{FORMAT_VERSION}."
                )
            ((text,),) = self._db.execute("SELECT json FROM method")
        except sqlite3.DatabaseError as error:
            raise CalfnetError(f"{out / DATABASE} cannot be used: {error}.") from error
        self._take(text)
        self.classes: list[str] = self.method["classes"]
        self._columns = tally_columns(self.classes)

    def _take(self, text: str) -> None:
        self.method: dict[str, Any] = json.loads(text)
        self.settings = Settings(**self.method["settings"])
        self.zones: Polygons = {
            camera: [Polygon(*each) for each in polygons]
            for camera, polygons in self.method["zones"].items()
        }

    def close(self) -> None:
        self._db.close()

    def transaction(self) -> AbstractContextManager[Any]:
        """Around `change_method`, `replace_behaviour` and `add`."""
        return self._db

    def change_method(self, **changes: Any) -> None:
        self._take(text := json.dumps(self.method | changes, default=asdict))
        self._db.execute("UPDATE method SET json = ?", [text])

    def use_model(self, model: ModelUse) -> None:
        """Make it the one that findings come from."""
        with self._db:
            if model != self.latest_model():
                self._db.execute("INSERT INTO models VALUES (NULL, ?)", [json.dumps(asdict(model))])

    def models(self) -> dict[int, ModelUse]:
        rows = self._db.execute("SELECT number, json FROM models ORDER BY number")
        return {number: ModelUse(**json.loads(text)) for number, text in rows}

    def latest_model(self) -> ModelUse | None:
        return next(reversed(self.models().values()), None)

    def camera_with(self, key: str) -> Camera | None:
        find = "SELECT number, name, dated FROM cameras WHERE key = ?"
        return next((Camera(*row) for row in self._db.execute(find, [key])), None)

    def camera(self, key: str, name: str, dated: bool) -> Camera:
        """The camera known by `key`. A new one gets `name`, numbered if another has that."""
        names = itertools.chain([name], (f"{name} ({count})" for count in itertools.count(2)))
        with self._db:
            while not (camera := self.camera_with(key)):
                add = "INSERT OR IGNORE INTO cameras VALUES (NULL, ?, ?, ?)"
                self._db.execute(add, [next(names), dated, key])
        return camera

    def forget_unused_cameras(self) -> None:
        """Those of a run that was refused, whose names are free again."""
        with self._db:
            self._db.execute(
                "DELETE FROM cameras WHERE number NOT IN (SELECT camera FROM recordings)"
            )

    def add(self, findings: Findings, due: bool = False) -> None:
        """`due` marks new events for the webhook."""
        recording, run = findings.recording, self._db.execute
        camera, path = recording.camera.number, recording.path.encode(errors="replace").decode()
        if path:  # A file that has grown is the same recording.
            run("DELETE FROM recordings WHERE camera = ? AND path = ?", [camera, path])
        faults = json.dumps(recording.faults)
        run(
            "REPLACE INTO recordings VALUES "
            "(:identity, :camera, :path, :start, :end, :rate, :faults, :is_damaged, :opening)",
            vars(recording) | {"camera": camera, "path": path, "faults": faults},
        )
        ((model,),) = run("SELECT max(number) FROM models")
        for start, end in findings.observed:
            longer = (
                "UPDATE observed SET end = ? WHERE camera = ? AND model = ? AND end BETWEEN ? AND ?"
            )
            touching = (start - spans.TOUCHING, start + spans.TOUCHING)
            if not run(longer, [end, camera, model, *touching]).rowcount:
                run("INSERT INTO observed VALUES (?, ?, ?, ?)", [camera, start, end, model])
        self._db.executemany(
            "INSERT INTO detections VALUES (?, ?, ?, ?, ?)",
            ((camera, findings.origin, *packed) for packed in findings.detections),
        )
        self._add_behaviour(camera, findings.behaviour, due)

    def _add_behaviour(self, camera: int, found: Behaviour, due: bool) -> None:
        sums = ", ".join(f"{column} = {column} + excluded.{column}" for column in self._columns)
        self._db.executemany(
            f"INSERT INTO tallies VALUES (?, ?, ?{', ?' * len(self._columns)}) "
            f"ON CONFLICT (camera, zone, tick) DO UPDATE SET {sums}",
            (
                [camera, zone, tick, *seconds]
                for tick, rows in found.tallies.items()
                for zone, seconds in zip(["", *found.zones], rows.tolist(), strict=True)
            ),
        )
        for table, bouts in (("bouts", found.bouts), ("stays", found.stays)):
            rows = (_row(camera, bout) for bout in bouts)
            self._db.executemany(f"REPLACE INTO {table} VALUES (?, ?, ?, ?)", rows)
        self._db.executemany(
            "INSERT INTO events VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (camera, start, track) DO UPDATE SET json = excluded.json",
            ((*_row(camera, event), due) for event in found.events),
        )

    def replace_behaviour(self, camera: Camera, behaviours: Iterable[Behaviour]) -> None:
        """The former events are set aside, since their files may be wanted again."""
        run, number = self._db.execute, [camera.number]
        due = run(f"SELECT camera, {SNAPSHOT} FROM events WHERE camera = ? AND due", number)
        still_due = due.fetchall()
        run(
            f"REPLACE INTO pictured SELECT camera, {SNAPSHOT}, start, json FROM events "
            f"WHERE camera = ? AND {SNAPSHOT} != ''",
            number,
        )
        for table in ("tallies", "bouts", "stays", "events"):
            run(f"DELETE FROM {table} WHERE camera = ?", number)
        for behaviour in behaviours:
            self._add_behaviour(camera.number, behaviour, due=False)
        again = f"UPDATE events SET due = 1 WHERE camera = ? AND {SNAPSHOT} = ?"
        self._db.executemany(again, still_due)

    def pictured_events(self, camera: Camera) -> list[Event]:
        """Those that `replace_behaviour` has ever set aside."""
        query = "SELECT json FROM pictured WHERE camera = ? ORDER BY start"
        return [Event(**json.loads(text)) for (text,) in self._db.execute(query, [camera.number])]

    def detections(self, camera: Camera) -> Iterator[tuple[float, Packed]]:
        """In order, each after the start of the file or the connection that it came from."""
        rows = self._db.execute(
            "SELECT origin, start, frames, content FROM detections WHERE camera = ? "
            "ORDER BY origin, start",
            [camera.number],
        )
        return ((origin, Packed(*packed)) for origin, *packed in rows)

    def cameras(self) -> list[Camera]:
        rows = self._db.execute(
            "SELECT number, name, dated FROM cameras "
            "WHERE number IN (SELECT camera FROM recordings) ORDER BY name"
        )
        return [Camera(*row) for row in rows]

    def recordings(self, camera: Camera) -> list[Recording]:
        rows = self._db.execute(
            "SELECT identity, path, start, end, rate, faults, damaged, opening FROM recordings "
            "WHERE camera = ? ORDER BY start",
            [camera.number],
        )
        return [
            Recording(
                identity=identity,
                camera=camera,
                path=path,
                start=start,
                end=end,
                rate=rate,
                faults=tuple(json.loads(faults)),
                is_damaged=bool(damaged),
                opening=opening,
            )
            for identity, path, start, end, rate, faults, damaged, opening in rows
        ]

    def periods(self, camera: Camera) -> list[Span]:
        """From the start of its first recording to the end of its last, less very long breaks."""
        query = "SELECT start, end FROM recordings WHERE camera = ? ORDER BY start"
        periods: list[Span] = []
        for span in self._db.execute(query, [camera.number]):
            spans.extend(periods, span, LONGEST_OUTAGE)
        return periods

    def observed(self, camera: Camera, since: float = -math.inf) -> list[Span]:
        query = "SELECT start, end FROM observed WHERE camera = ? AND end > ? ORDER BY start"
        observed: list[Span] = []
        for span in self._db.execute(query, [camera.number, since]):
            spans.extend(observed, span)
        return observed

    def unobserved(self, camera: Camera) -> list[Span]:
        observed = self.observed(camera)
        return [gap for period in self.periods(camera) for gap in spans.without(period, observed)]

    def history(self, camera: Camera) -> list[tuple[ModelUse, list[Span]]]:
        """Which model saw what, in the order of the footage."""
        models = self.models()
        query = "SELECT model, start, end FROM observed WHERE camera = ? ORDER BY start"
        rows = self._db.execute(query, [camera.number])
        runs = itertools.groupby(rows, lambda row: models[row[0]])
        return [(model, [row[1:] for row in run]) for model, run in runs]

    def tallies(
        self, camera: Camera, step: int, span: Span, zone: str = ""
    ) -> dict[int, np.ndarray]:
        """Observed seconds and each class's animal-seconds, by the start of each `step`."""
        sums = ", ".join(f"sum({column})" for column in self._columns)
        rows = self._db.execute(
            f"SELECT tick / ? AS part, {sums} FROM tallies "
            "WHERE camera = ? AND zone = ? AND tick >= ? AND tick < ? GROUP BY part",
            [step // TICK, camera.number, zone, span[0] // TICK, span[1] / TICK],
        )
        return {part * step: np.array(seconds) for part, *seconds in rows}

    def _bouts(self, table: str, camera: Camera) -> Iterator[Bout]:
        query = f"SELECT json FROM {table} WHERE camera = ? ORDER BY start, track"
        rows = self._db.execute(query, [camera.number])
        return joined((Bout(**json.loads(text)) for (text,) in rows), self.settings.lost)

    def bouts(self, camera: Camera) -> Iterator[Bout]:
        return self._bouts("bouts", camera)

    def visits(self, camera: Camera) -> Iterator[Bout]:
        """Bouts at the `feeder` or the `drinker`, named so, with short pauses counted in."""
        places = self.settings.places(self.classes)
        bouts = (b for b in self.bouts(camera) if b.behaviour in places)
        visits = (replace(bout, behaviour=places[bout.behaviour]) for bout in bouts)
        return joined(visits, self.settings.lost, self.settings.visit_gap)

    def zone_visits(self, camera: Camera) -> Iterator[Bout]:
        """Stays that are long enough to be bouts, named after their zones."""
        least = self.settings.least_bout - spans.TOUCHING
        return (stay for stay in self._bouts("stays", camera) if stay.end - stay.start >= least)

    def events(self, camera: Camera, since: float = -math.inf) -> Iterator[Event]:
        query = "SELECT json FROM events WHERE camera = ? AND start >= ? ORDER BY start, track"
        rows = self._db.execute(query, [camera.number, since])
        return joined((Event(**json.loads(text)) for (text,) in rows), self.settings.mount_gap)

    def due_events(self, camera: Camera) -> list[Event]:
        """Those that the webhook has not taken. The rest of one that it has is no new event."""
        query = f"SELECT start, {SNAPSHOT} FROM events WHERE camera = ? AND due"
        due = {snapshot: start for start, snapshot in self._db.execute(query, [camera.number])}
        since = min(due.values(), default=math.inf) - 3600
        return [event for event in self.events(camera, since) if event.snapshot in due]

    def delivered(self, camera: Camera, event: Event) -> None:
        """The event, and any earlier piece that was joined to another, is due no longer."""
        with self._db:
            self._db.execute(
                "UPDATE events SET due = 0 WHERE camera = ? AND due "
                f"AND (start < ? OR {SNAPSHOT} = ?)",
                [camera.number, event.start, event.snapshot],
            )


def _row(camera: int, bout: Bout) -> tuple[int, float, str, str]:
    return camera, bout.start, bout.track, json.dumps(vars(bout))

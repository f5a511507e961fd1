"""All that has been observed, in one SQLite file from which every report is made.

Findings go in together with the time that they cover, in one transaction, and time that is in the
ledger is never watched again. So a restart counts nothing twice.
"""

import itertools
import json
import math
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from calfnet.errors import CalfnetError
from calfnet.monitor import spans
from calfnet.monitor.records import TICK, Bout, Camera, Event, Findings, Recording, joined
from calfnet.monitor.settings import Settings
from calfnet.monitor.spans import Span

LEDGER = "monitor.db"
FORMAT_VERSION = 1
SCHEMA = """
CREATE TABLE method (json);
CREATE TABLE cameras (number INTEGER PRIMARY KEY, name UNIQUE, dated, key UNIQUE);
CREATE TABLE recordings (identity PRIMARY KEY, camera, path, start, end, rate, faults);
CREATE TABLE observed (camera, start, end, PRIMARY KEY (camera, start));
CREATE TABLE tallies (camera, tick, {seconds}, PRIMARY KEY (camera, tick)) WITHOUT ROWID;
CREATE TABLE bouts (camera, start, track, json, PRIMARY KEY (camera, start, track));
CREATE TABLE events (camera, start, track, json, due, PRIMARY KEY (camera, start, track));
PRAGMA user_version = {version};
"""


class Ledger:
    """With a `method` (the model and the thresholds) it is made, or must have been made so."""

    def __init__(self, out: Path, method: dict[str, Any] | None = None) -> None:
        self.out = out
        if method is None and not (out / LEDGER).is_file():
            raise CalfnetError(f"{out} holds no results of `calfnet monitor`.")
        try:
            self._db = sqlite3.connect(out / LEDGER, timeout=600)
            ((version,),) = self._db.execute("PRAGMA user_version")
            if version == 0 and method:
                self._create(method)
            elif version != FORMAT_VERSION:
                raise CalfnetError(
                    f"{out / LEDGER} has format {version}, and this calfnet reads {FORMAT_VERSION}."
                )
            ((text,),) = self._db.execute("SELECT json FROM method")
        except sqlite3.DatabaseError as error:
            raise CalfnetError(f"{out / LEDGER} cannot be used: {error}.") from error
        self.method: dict[str, Any] = json.loads(text)
        self.classes: list[str] = self.method["classes"]
        self.settings = Settings(**self.method["settings"])
        self._columns = _columns(self.classes)

    def close(self) -> None:
        self._db.close()

    def _create(self, method: dict[str, Any]) -> None:
        schema = SCHEMA.format(
            seconds=", ".join(_columns(method["classes"])), version=FORMAT_VERSION
        )
        with self._db:
            self._db.executescript(f"BEGIN; {schema}")
            self._db.execute("INSERT INTO method VALUES (?)", [json.dumps(method)])

    def camera(self, key: str, name: str, dated: bool) -> Camera:
        """The camera known by `key`. A new one gets `name`, numbered if another has that."""
        find = "SELECT number, name, dated FROM cameras WHERE key = ?"
        names = itertools.chain([name], (f"{name} ({count})" for count in itertools.count(2)))
        with self._db:
            while not (row := self._db.execute(find, [key]).fetchone()):
                add = "INSERT OR IGNORE INTO cameras VALUES (NULL, ?, ?, ?)"
                self._db.execute(add, [next(names), dated, key])
        return Camera(*row)

    def add(self, findings: Findings, due: bool = False) -> None:
        """`due` marks new events for the webhook."""
        recording, run = findings.recording, self._db.execute
        camera, path = recording.camera.number, recording.path.encode(errors="replace").decode()
        sums = ", ".join(f"{column} = {column} + excluded.{column}" for column in self._columns)
        with self._db:
            facts = [
                path,
                recording.start,
                recording.end,
                recording.rate,
                json.dumps(recording.faults),
            ]
            if path:  # A file that has grown is the same recording.
                run("DELETE FROM recordings WHERE camera = ? AND path = ?", [camera, path])
            run(
                "REPLACE INTO recordings VALUES (?, ?, ?, ?, ?, ?, ?)",
                [recording.identity, camera, *facts],
            )
            for start, end in findings.observed:
                longer = "UPDATE observed SET end = ? WHERE camera = ? AND abs(end - ?) <= ?"
                if not run(longer, [end, camera, start, spans.TOUCHING]).rowcount:
                    run("INSERT INTO observed VALUES (?, ?, ?)", [camera, start, end])
            self._db.executemany(
                f"INSERT INTO tallies VALUES (?, ?{', ?' * len(self._columns)}) "
                f"ON CONFLICT (camera, tick) DO UPDATE SET {sums}",
                ([camera, tick, *seconds.tolist()] for tick, seconds in findings.tallies.items()),
            )
            self._db.executemany(
                "REPLACE INTO bouts VALUES (?, ?, ?, ?)",
                (_row(camera, bout) for bout in findings.bouts),
            )
            self._db.executemany(
                "INSERT INTO events VALUES (?, ?, ?, ?, ?) "
                "ON CONFLICT (camera, start, track) DO UPDATE SET json = excluded.json",
                ((*_row(camera, event), due) for event in findings.events),
            )

    def cameras(self) -> list[Camera]:
        rows = self._db.execute(
            "SELECT number, name, dated FROM cameras "
            "WHERE number IN (SELECT camera FROM recordings) ORDER BY name"
        )
        return [Camera(*row) for row in rows]

    def recordings(self, camera: Camera) -> list[Recording]:
        rows = self._db.execute(
            "SELECT identity, path, start, end, rate, faults FROM recordings WHERE camera = ? "
            "ORDER BY start",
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
            )
            for identity, path, start, end, rate, faults in rows
        ]

    def extent(self, camera: Camera) -> Span:
        """From the start of its first recording to the end of its last."""
        query = "SELECT min(start), max(end) FROM recordings WHERE camera = ?"
        return self._db.execute(query, [camera.number]).fetchone()

    def observed(self, camera: Camera, since: float = -math.inf) -> list[Span]:
        query = "SELECT start, end FROM observed WHERE camera = ? AND end > ? ORDER BY start"
        observed: list[Span] = []
        for span in self._db.execute(query, [camera.number, since]):
            spans.extend(observed, span)
        return observed

    def unobserved(self, camera: Camera) -> list[Span]:
        return spans.without(self.extent(camera), self.observed(camera))

    def tallies(self, camera: Camera, step: int, span: Span) -> dict[int, np.ndarray]:
        """Observed seconds and each class's animal-seconds, by the start of each `step`."""
        sums = ", ".join(f"sum({column})" for column in self._columns)
        rows = self._db.execute(
            f"SELECT tick / ? AS part, {sums} FROM tallies "
            "WHERE camera = ? AND tick >= ? AND tick < ? GROUP BY part",
            [step // TICK, camera.number, span[0] // TICK, span[1] / TICK],
        )
        return {part * step: np.array(seconds) for part, *seconds in rows}

    def bouts(self, camera: Camera) -> Iterator[Bout]:
        query = "SELECT json FROM bouts WHERE camera = ? ORDER BY start, track"
        rows = self._db.execute(query, [camera.number])
        return joined((Bout(**json.loads(text)) for (text,) in rows), self.settings.lost)

    def visits(self, camera: Camera) -> Iterator[Bout]:
        """Bouts at the feeder or the drinker, with short pauses counted in."""
        settings = self.settings
        bouts = (
            b for b in self.bouts(camera) if b.behaviour in (settings.feeder, settings.drinker)
        )
        return joined(bouts, settings.lost, settings.visit_gap)

    def events(self, camera: Camera, since: float = -math.inf) -> Iterator[Event]:
        query = "SELECT json FROM events WHERE camera = ? AND start >= ? ORDER BY start, track"
        rows = self._db.execute(query, [camera.number, since])
        return joined((Event(**json.loads(text)) for (text,) in rows), self.settings.mount_gap)

    def due_events(self, camera: Camera) -> list[Event]:
        """Those that the webhook has not taken. The rest of one that it has is no new event."""
        query = (
            "SELECT start, json_extract(json, '$.snapshot') FROM events WHERE camera = ? AND due"
        )
        due = {snapshot: start for start, snapshot in self._db.execute(query, [camera.number])}
        since = min(due.values(), default=math.inf) - 3600
        return [event for event in self.events(camera, since) if event.snapshot in due]

    def delivered(self, camera: Camera, event: Event) -> None:
        """The event, and any earlier piece that was joined to another, is due no longer."""
        with self._db:
            self._db.execute(
                "UPDATE events SET due = 0 WHERE camera = ? AND due "
                "AND (start < ? OR json_extract(json, '$.snapshot') = ?)",
                [camera.number, event.start, event.snapshot],
            )


def _columns(classes: Sequence[str]) -> list[str]:
    return ["observed", *(f"class{label}" for label in range(len(classes)))]


def _row(camera: int, bout: Bout) -> tuple[int, float, str, str]:
    return camera, bout.start, bout.track, json.dumps(asdict(bout))

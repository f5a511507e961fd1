"""The tables of the results database, and the way to them from format 1."""

import json
import sqlite3
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from calfnet.monitor.records import ModelUse

FORMAT_VERSION = 2
FORMAT_1 = """
CREATE TABLE method (json);
CREATE TABLE cameras (number INTEGER PRIMARY KEY, name UNIQUE, dated, key UNIQUE);
CREATE TABLE recordings (identity PRIMARY KEY, camera, path, start, end, rate, faults);
CREATE TABLE observed (camera, start, end, PRIMARY KEY (camera, start));
CREATE TABLE tallies (camera, tick, {seconds}, PRIMARY KEY (camera, tick)) WITHOUT ROWID;
CREATE TABLE bouts (camera, start, track, json, PRIMARY KEY (camera, start, track));
CREATE TABLE events (camera, start, track, json, due, PRIMARY KEY (camera, start, track));
"""
TO_FORMAT_2 = """
CREATE TABLE models (number INTEGER PRIMARY KEY, json);
CREATE TABLE detections (camera, origin, start, frames, content);
CREATE TABLE stays (camera, start, track, json, PRIMARY KEY (camera, start, track));
CREATE TABLE pictured (camera, snapshot, start, json, PRIMARY KEY (camera, snapshot));
CREATE TABLE zoned (camera, zone, tick, {seconds}, PRIMARY KEY (camera, zone, tick)) WITHOUT ROWID;
INSERT INTO zoned SELECT camera, '', tick, {seconds} FROM tallies;
DROP TABLE tallies;
ALTER TABLE zoned RENAME TO tallies;
ALTER TABLE observed ADD model DEFAULT 1;
ALTER TABLE recordings ADD damaged;
ALTER TABLE recordings ADD opening DEFAULT '';
UPDATE recordings SET damaged = faults != '[]';
CREATE INDEX detections_in_order ON detections (camera, origin, start);
CREATE INDEX observed_by_end ON observed (camera, end);
CREATE INDEX recordings_by_path ON recordings (camera, path);
PRAGMA user_version = 2;
"""


def tally_columns(classes: Sequence[str]) -> list[str]:
    return ["observed", *(f"class{label}" for label in range(len(classes)))]


def create(db: sqlite3.Connection, method: dict[str, Any]) -> None:
    with db:
        _begin(db, FORMAT_1 + TO_FORMAT_2, method)
        db.execute("INSERT INTO method VALUES (?)", [json.dumps(_in_format_2(method))])


def migrate(db: sqlite3.Connection) -> None:
    """Format 1 had one model, which its method named."""
    method = json.loads(db.execute("SELECT json FROM method").fetchone()[0])
    name, settings = method.pop("model"), method["settings"]
    model = ModelUse(
        name=name,
        file=f"model/{name}",
        sha256=method.pop("model_sha256"),
        synthetic=method.pop("synthetic"),
        every=settings["every"],
        mounting=settings["mounting"],
        least_score=None,
    )
    with db:
        _begin(db, TO_FORMAT_2, method)
        db.execute("INSERT INTO models VALUES (1, ?)", [json.dumps(asdict(model))])
        db.execute("UPDATE method SET json = ?", [json.dumps(_in_format_2(method))])


def _begin(db: sqlite3.Connection, script: str, method: dict[str, Any]) -> None:
    seconds = ", ".join(tally_columns(method["classes"]))
    db.executescript(f"BEGIN IMMEDIATE; {script.format(seconds=seconds)}")


def _in_format_2(method: dict[str, Any]) -> dict[str, Any]:
    return method | {"format": 2, "zones": {}, "patterns": []}

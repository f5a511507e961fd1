"""An observer's log of mounts: a table from a spreadsheet, or events exported from BORIS."""

import difflib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from calfnet.errors import CalfnetError, nearest
from calfnet.monitor import spans
from calfnet.monitor.clock import time_text
from calfnet.monitor.records import Camera, Recording
from calfnet.monitor.settings import is_named_for, words_of
from calfnet.monitor.storage.database import ResultsDatabase
from calfnet.monitor.validation.log_table import LogRow, read_rows
from calfnet.monitor.validation.log_times import SECONDS, is_within, moment, seconds_of
from calfnet.monitor.validation.log_videos import (
    SLACK,
    UNIX_TIME,
    Videos,
    in_playlist,
    is_live,
    number,
    playlist,
)

ORDERS = ("dmy", "mdy")
MOUNTED = "(being |is |was )?mounted"
"""It may be the other animal's row for a mount that is logged already."""
CLOCKS_DIFFER_BY = 5.0
NO_PLAYLIST = (
    "its time runs through several videos, which it does not list. Export it again from BORIS 8 or "
    "later, or as tabular events"
)


class Sighting(NamedTuple):
    camera: Camera
    start: float
    end: float
    line: int


class Log(NamedTuple):
    sightings: list[Sighting]
    played: list[Recording]
    """The videos that the observer watched, if the log says so for all its rows."""


def read_log(
    path: Path,
    database: ResultsDatabase,
    columns: Mapping[str, str] | None = None,
    behaviours: Sequence[str] = (),
    since: str | None = None,
) -> Log:
    """A time that could mean two things is refused. `since` starts a live observation's clock."""
    footage = _Footage(database, since)
    names = footage.videos.names() | {camera.name.casefold() for camera in footage.periods}
    rows = read_rows(path, columns or {}, names)
    _check_playlists(path, rows)
    mounts = _mounts(path, rows, database.settings.mounting, behaviours)
    readings, failures = [], []
    for order in ORDERS:
        try:
            readings.append([footage.sighting(row, order) for row in mounts])
        except ValueError as error:
            failures.append(error.args)
    if not readings:
        line, cause = max(failures)  # The order that held out longest is the likelier.
        raise CalfnetError(f"{path.name} line {line}: {cause}.")
    fitting = [r for r in readings if any(is_within(s.start, footage.periods[s.camera]) for s in r)]
    if len(fitting) == 2 and fitting[0] != fitting[1]:
        line = next(a.line for a, b in zip(*fitting, strict=True) if a != b)
        raise CalfnetError(
            f"{path.name} line {line}: day and month could be either way round. Write 2024-06-12."
        )
    if mounts and not fitting:
        raise CalfnetError(
            f"{path.name}: none of its times, from line {mounts[0].line}, is in the footage."
        )
    return Log(_once_each(mounts, (fitting or readings)[0]), footage.played(rows))


def _check_playlists(path: Path, rows: list[LogRow]) -> None:
    """An older export of BORIS counts through a playlist, but does not list it."""
    videos: dict[str | None, set[str]] = defaultdict(set)
    for line, cells in rows:
        if "lengths" in cells and "playlist" not in cells and "video" in cells:
            (named := videos[cells.get("observation")]).add(cells["video"])
            if len(named) > 1:
                raise CalfnetError(f"{path.name} line {line}: {NO_PLAYLIST}.")


def _mounts(
    path: Path, rows: list[LogRow], mounting: str, behaviours: Sequence[str]
) -> list[LogRow]:
    """The rows that are about mounting. BORIS may give a bout's end a row of its own."""
    names = list(dict.fromkeys(cells["behaviour"] for _, cells in rows if "behaviour" in cells))
    wanted = _mounting_names(path, names, mounting, behaviours)
    mounts: list[LogRow] = []
    under_way: dict[tuple[str, ...], list[LogRow]] = defaultdict(list)
    for row in rows:
        line, cells = row
        if names and "behaviour" not in cells:
            raise CalfnetError(f"{path.name} line {line}: it names no behaviour.")
        if names and cells["behaviour"] not in wanted:
            continue
        status = cells.get("status", "").upper()
        if status not in ("", "START", "STOP", "POINT", "STATE"):
            raise CalfnetError(
                f"{path.name} line {line}: its status is {cells['status']!r}, not START or STOP. "
                "If all such rows count, give --column status=ignore."
            )
        whose = ("observation", "camera", "subject", "behaviour")
        begun = under_way[tuple(cells.get(key, "") for key in whose)]
        if status == "STOP" and begun:
            begun.pop(0).cells["end"] = cells.get("start", "")
        else:
            mounts.append(row)
            begun += [row] * (status == "START")
    return mounts


def _mounting_names(
    path: Path, names: list[str], mounting: str, behaviours: Sequence[str]
) -> list[str]:
    """A name that may or may not mean a mount is the user's to settle."""
    if behaviours:
        for name in (b for b in behaviours if words_of(b) not in map(words_of, names)):
            raise CalfnetError(f"{path.name} has no behaviour {name!r}{nearest(name, names)}")
        return [name for name in names if words_of(name) in map(words_of, behaviours)]
    wanted = [
        name
        for name in names
        if words_of(name) == words_of(mounting)
        or is_named_for("mounting", name)
        or re.fullmatch(MOUNTED, words_of(name))
    ]
    way_out = "Name each that is a mount with --behaviour"
    if names and not wanted:
        raise CalfnetError(
            f"{path.name} has no behaviour {mounting!r}, only {', '.join(names)}. {way_out}."
        )
    for name in (name for name in names if name not in wanted):
        words = words_of(name)
        usual = ["mount", "mounted", "mounting", words_of(mounting)]
        is_near = any(difflib.get_close_matches(word, usual, 1, 0.8) for word in words.split())
        if is_near or re.search(r"mount|\b(rid(e|es|ing)|jump\w*|bulling)\b", words):
            raise CalfnetError(
                f"{path.name} has {name!r} beside {wanted[0]!r}, and it may be a mount too. "
                f"{way_out}, such as --behaviour {wanted[0]!r}."
            )
    return wanted


def _once_each(rows: list[LogRow], sightings: list[Sighting]) -> list[Sighting]:
    passive = [bool(re.fullmatch(MOUNTED, words_of(r.cells.get("behaviour", "")))) for r in rows]
    active = [each for each, is_passive in zip(sightings, passive, strict=True) if not is_passive]

    def is_logged(one: Sighting) -> bool:
        others = [(other.start, other.end) for other in active if other.camera == one.camera]
        return is_within(one.start, others, SLACK) or is_within(one.end, others, SLACK)

    return [
        s
        for s, is_passive in zip(sightings, passive, strict=True)
        if not (is_passive and is_logged(s))
    ]


class _Footage:
    """Puts a log's rows on the cameras' clocks."""

    def __init__(self, database: ResultsDatabase, since: str | None) -> None:
        self.recordings = {camera: database.recordings(camera) for camera in database.cameras()}
        self.periods = {camera: database.periods(camera) for camera in self.recordings}
        self.videos = Videos(each for some in self.recordings.values() for each in some)
        self.since = since

    def played(self, rows: list[LogRow]) -> list[Recording]:
        played = []
        for cells in {row.cells.get("playlist"): row.cells for row in rows}.values():
            if "playlist" not in cells or is_live(cells):
                return []
            with suppress(ValueError):  # Videos that calfnet has not seen, and without a mount.
                played += [
                    r for e in playlist(cells, self.videos) for r in self.videos.named(e.name)
                ]
        return played

    def sighting(self, row: LogRow, order: str) -> Sighting:
        try:
            camera, start, end = self._placed(row.cells, order)
            if end < start - 23 * 3600:  # It went on past midnight.
                end += 24 * 3600
            if end < start:
                raise ValueError("it ends before it starts")
        except ValueError as error:
            raise ValueError(row.line, str(error).rstrip(".")) from None
        return Sighting(camera, start, end, row.line)

    def _placed(self, cells: Mapping[str, str], order: str) -> tuple[Camera, float, float]:
        texts = cells.get("start", ""), cells.get("end", cells.get("start", ""))
        if "playlist" in cells or is_live(cells):
            return self._in_observation(cells, texts)
        camera, files = self._source(cells)
        is_named, is_one = "video" in cells and len(files) == 1, len(files) == 1
        footage = [(files[0].start, files[0].end)] if is_named else self.periods[camera]
        if (
            "lengths" in cells
            and is_named
            and number(cells["lengths"]) > spans.length(footage) + SLACK
        ):
            raise ValueError(NO_PLAYLIST)
        origin = files[0].start - number(cells.get("offset", "0")) if is_one else None
        start, end = (
            moment(text, camera, footage, origin, cells.get("date", ""), order) for text in texts
        )
        is_counted = SECONDS.fullmatch(texts[0]) or not camera.dated
        if (is_named or is_counted) and not is_within(start, footage, CLOCKS_DIFFER_BY):
            first, last = (time_text(camera, now)[:-2] for now in footage[0])
            video = Path(files[0].path).name or camera.name
            raise ValueError(f"{texts[0]} is not in {video}, which runs from {first} to {last}")
        if "duration" in cells and "end" not in cells:
            if (duration := seconds_of(cells["duration"])) is None:
                raise ValueError(f"{cells['duration']!r} is no duration. Write seconds")
            end = start + duration
        return camera, start, end

    def _in_observation(
        self, cells: Mapping[str, str], texts: tuple[str, str]
    ) -> tuple[Camera, float, float]:
        start, end = (number(t) if (s := seconds_of(t)) is None else s for t in texts)
        if entries := playlist(cells, self.videos):
            recording, start, end = in_playlist(cells, entries, (start, end), self.videos)
            return recording.camera, start, end
        camera, _ = self._source({key: cells[key] for key in cells.keys() & {"camera"}})
        if start > UNIX_TIME:
            return camera, start, end
        if not self.since:
            raise ValueError(
                "a live observation counts from a moment that its export does not state. Give "
                "it with --from"
            )
        periods = self.periods[camera]
        origin = moment(self.since, camera, periods, periods[0][0]) - number(
            cells.get("offset", "0")
        )
        return camera, origin + start, origin + end

    def _source(self, cells: Mapping[str, str]) -> tuple[Camera, list[Recording]]:
        """The row's camera, and the recordings that it may be in."""
        name = cells.get("camera", "")
        found = {
            camera: some
            for camera, some in self.recordings.items()
            if name.casefold() in ("", camera.name.casefold())
        }
        if not found:
            names = [camera.name for camera in self.recordings]
            raise ValueError(f"there is no camera {name!r}{nearest(name, names)}")
        if video := cells.get("video"):
            named = self.videos.named(video)
            found = {c: files for c in found if (files := [r for r in named if r.camera == c])}
            if not found:
                raise ValueError(f"no video called {video!r} was watched")
        if len(found) > 1:
            raise ValueError(
                f"a column camera must say which of {', '.join(c.name for c in found)} it is"
            )
        return next(iter(found.items()))

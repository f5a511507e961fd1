"""An observer's log of mounts: a CSV from a spreadsheet, or events exported from BORIS."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from datetime import date, datetime, time, timedelta
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from calfnet.data.formats.folder import Folder, normal
from calfnet.errors import CalfnetError, nearest
from calfnet.monitor.ledger import Ledger
from calfnet.monitor.records import Camera, Recording
from calfnet.monitor.settings import Settings
from calfnet.monitor.spans import Span

HEADINGS = {
    "start": "start|start time|time|onset|begin|datetime|date time|timestamp",
    "end": "end|end time|stop|stop time|offset",
    "date": "date|day",
    "camera": "camera|cam",
    "video": "video|file|file name|filename|media file|media file name|media file path",
    "behaviour": "behaviou?r|event",
    "status": "behaviou?r type|status",
}
SECONDS = re.compile(r"(\d{1,9}(?:[.,]\d+)?) ?s?")
CLOCK = re.compile(
    r"(?:(?P<date>\d{1,4}[-/.]\d\d?[-/.]\d{1,4}),?[ T]+)?(?P<first>\d{1,3}):(?P<second>[0-5]\d)"
    r"(?::(?P<third>[0-5]\d))?(?P<part>[.,]\d+)? ?(?P<half>[ap]m)?(?P<zone>Z|[-+]\d\d:?\d\d)?",
    re.IGNORECASE,
)
ORDERS = ("dmy", "mdy")


class Sighting(NamedTuple):
    camera: Camera
    start: float
    end: float
    line: int


def read_log(path: Path, ledger: Ledger) -> list[Sighting]:
    """The mounts that the log holds. A time that could mean two things is refused."""
    recordings = {camera: ledger.recordings(camera) for camera in ledger.cameras()}
    extents = {camera: ledger.extent(camera) for camera in recordings}
    rows = _mounts(path, list(_rows(path)), ledger.settings)
    readings, failures = [], []
    for order in ORDERS:
        try:
            readings.append(_sightings(rows, recordings, extents, order))
        except ValueError as error:
            failures.append(error.args)
    if not readings:
        line, cause = max(failures)  # The order that held out longest is the likelier.
        raise CalfnetError(f"{path.name} line {line}: {cause}.")
    fitting = [r for r in readings if any(_within(s.start, extents[s.camera]) for s in r)]
    if len(fitting) == 2 and fitting[0] != fitting[1]:
        line = next(a.line for a, b in zip(*fitting, strict=True) if a != b)
        raise CalfnetError(
            f"{path.name} line {line}: day and month could be either way round. Write 2024-06-12."
        )
    if rows and not fitting:
        raise CalfnetError(
            f"{path.name}: none of its times, from line {rows[0][0]}, is in the footage."
        )
    return (fitting or readings)[0]


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line and its cells by heading, below any title. Delimiters differ."""
    text = Folder(path.parent).read_text(path)
    for delimiter in "\t;,":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            rows = [
                (reader.line_num, [normal(cell).removeprefix("'") for cell in r]) for r in reader
            ]
        except csv.Error:
            continue
        for position, (_, cells) in enumerate(rows):
            if "start" in (header := list(map(_heading, cells))):
                if twice := [name for name in HEADINGS if header.count(name) > 1]:
                    raise CalfnetError(f"{path.name} has two columns for {twice[0]}. Keep one.")
                for line, values in rows[position + 1 :]:
                    if any(values[len(header) :]):
                        raise CalfnetError(
                            f"{path.name} line {line} has more cells than its header."
                        )
                    row = {
                        k: value for k, value in zip(header, values, strict=False) if k and value
                    }
                    if row and values != cells:
                        yield line, row
                return
    raise CalfnetError(f"{path.name} is no CSV with a header row that has the column start.")


def _heading(cell: str) -> str:
    words = " ".join(re.sub(r"[\W_]", " ", cell.lower()).split())
    words = re.sub(r" (s|sec|seconds|hh? mm ss)$", "", words)
    return next((name for name, usual in HEADINGS.items() if re.fullmatch(usual, words)), "")


def _mounts(
    path: Path, rows: list[tuple[int, dict[str, str]]], settings: Settings
) -> list[tuple[int, dict[str, str]]]:
    """The rows that are about mounting. BORIS may give a bout's end a row of its own."""
    names = list(dict.fromkeys(row["behaviour"] for _, row in rows if "behaviour" in row))
    wanted = [
        name
        for name in names
        if name.casefold() == settings.mounting.casefold()
        or Settings().for_classes([name]).mounting
    ]
    if names and not wanted:
        raise CalfnetError(
            f"{path.name} has no behaviour {settings.mounting!r}, only {', '.join(names)}."
        )
    mounts: list[tuple[int, dict[str, str]]] = []
    under_way: list[dict[str, str]] = []
    for line, row in rows:
        if names and "behaviour" not in row:
            raise CalfnetError(f"{path.name} line {line}: it names no behaviour.")
        if names and row["behaviour"] not in wanted:
            continue
        status = row.get("status", "").upper()
        if status == "STOP" and under_way:
            under_way.pop(0)["end"] = row.get("start", "")
        else:
            mounts.append((line, row))
            under_way += [row] * (status == "START")
    return mounts


def _sightings(
    rows: list[tuple[int, dict[str, str]]],
    recordings: Mapping[Camera, list[Recording]],
    extents: Mapping[Camera, Span],
    order: str,
) -> list[Sighting]:
    sightings = []
    for line, row in rows:
        try:
            camera, files = _source(row, recordings)
            origin = files[0].start if len(files) == 1 else None
            start, end = (
                moment(
                    row.get(key, row.get("start", "")),
                    camera,
                    extents[camera],
                    origin,
                    row.get("date", ""),
                    order,
                )
                for key in ("start", "end")
            )
            if end < start - 23 * 3600:  # It went on past midnight.
                end += 24 * 3600
            if end < start:
                raise ValueError("it ends before it starts")
        except ValueError as error:
            raise ValueError(line, str(error).rstrip(".")) from None
        sightings.append(Sighting(camera, start, end, line))
    return sightings


def _source(
    row: Mapping[str, str], recordings: Mapping[Camera, list[Recording]]
) -> tuple[Camera, list[Recording]]:
    """The row's camera, and the recordings that it may be in."""
    name, video = row.get("camera", ""), PureWindowsPath(row.get("video", "")).name.casefold()
    found = {
        c: some for c, some in recordings.items() if name.casefold() in ("", c.name.casefold())
    }
    if not found:
        raise ValueError(
            f"there is no camera {name!r}{nearest(name, [c.name for c in recordings])}"
        )
    if video:
        found = {
            camera: files
            for camera, some in found.items()
            if (files := [r for r in some if video in _names(r)])
        }
        if not found:
            raise ValueError(f"no video called {row['video']!r} was watched")
    if len(found) > 1:
        raise ValueError(
            f"a column camera must say which of {', '.join(c.name for c in found)} it is"
        )
    return next(iter(found.items()))


def _names(recording: Recording) -> tuple[str, str]:
    path = Path(normal(recording.path).casefold())
    return path.name, path.stem


def moment(
    text: str,
    camera: Camera,
    extent: Span,
    origin: float | None = None,
    day: str = "",
    order: str = "",
) -> float:
    """A time on the camera's clock. `origin` starts the one file that it can be counted from."""
    if seconds := SECONDS.fullmatch(text):
        if origin is None:
            raise ValueError(f"a column video must say which file {text} s is counted from")
        return origin + float(seconds[1].replace(",", "."))
    if not (clock := CLOCK.fullmatch(text)):
        raise ValueError(f"{text!r} is no time. Write 2024-06-12 15:30:05, 15:30:05 or seconds")
    first, second, part = (
        int(clock["first"]),
        int(clock["second"]),
        float((clock["part"] or "0").replace(",", ".")),
    )
    if clock["half"]:
        first = first % 12 + 12 * (clock["half"].lower() == "pm")
    if not camera.dated:
        if clock["date"] or clock["zone"] or (clock["half"] and first):
            raise ValueError(
                f"{camera.name} has no date, so times count from its start, unlike {text!r}"
            )
        whole = (
            (first * 60 + second) * 60 + int(clock["third"])
            if clock["third"]
            else first * 60 + second
        )
        return whole + part
    if not clock["third"]:
        raise ValueError(f"{text!r} lacks its hours or seconds. Format the column as hh:mm:ss")
    zone = datetime.strptime(clock["zone"].upper(), "%z").tzinfo if clock["zone"] else None
    hour = time(first, second, int(clock["third"]), tzinfo=zone)
    if written := clock["date"] or day:
        return datetime.combine(_date(written, order), hour).timestamp() + part
    begin, end = (datetime.fromtimestamp(now).date() for now in extent)
    days = (begin + timedelta(count) for count in range((end - begin).days + 1))
    readings = [datetime.combine(each, hour).timestamp() + part for each in days]
    fitting = [now for now in readings if _within(now, extent)]
    if len(fitting) > 1:
        raise ValueError(f"{text} is on several days of the footage. Give its date too")
    return (fitting or readings)[0]


def _date(text: str, order: str) -> date:
    if not (
        parts := re.fullmatch(r"(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4})(?:[ T]0?0:00(?::00)?)?", text)
    ):
        raise ValueError(f"{text!r} is no date. Write 2024-06-12")
    if not (order := "ymd" if len(parts[1]) == 4 else order):
        raise ValueError(f"write {text!r} as 2024-06-12")
    year, month, day = (int(parts[1 + order.index(letter)]) for letter in "ymd")
    return date(year + 2000 * (year < 100), month, day)


def _within(now: float, extent: Span) -> bool:
    return extent[0] - 60 <= now <= extent[1] + 60

"""How recorders name their files, and so which camera a path is from, and when it began."""

import functools
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone
from typing import NamedTuple

from calfnet.errors import CalfnetError

CODES = {
    "%Y": r"(?:19|20)\d\d",
    "%y": r"\d\d",
    "%m": r"1[0-2]|0[1-9]",
    "%d": r"3[01]|[12]\d|0[1-9]",
    "%H": r"2[0-3]|[01]\d",
    "%I": r"1[0-2]|0?[1-9]",
    "%M": r"[0-5]\d",
    "%S": r"[0-5]\d",
    "%-m": r"1[0-2]|0?[1-9]",
    "%-d": r"3[01]|[12]\d|0?[1-9]",
    "%-H": r"2[0-3]|[01]?\d",
    "%f": r"\d{1,6}",
    "%p": r"[AaPp]\.?[Mm]\.?",
    "%s": r"\d{10}",
    "%z": r"Z|(?:UTC|GMT)(?:[-+]\d\d?(?:[:.]?[0-5]\d)?)?|[-+](?:0\d|1[0-4])[:.]?(?:00|30|45)",
    "{camera}": r"[^/]+?",
    "{part}": r"\d{1,4}",
}
CODE = re.compile("|".join(map(re.escape, CODES)))


class Layout(NamedTuple):
    path: str
    """A regular expression with `CODES`, for the end of a path without its extension."""
    in_utc: bool = False


# The first that matches holds. What a layout does not capture says nothing about the camera.
LAYOUTS = {
    "Frigate": Layout(r"%Y-%m-%d/%H/{camera}/%M\.%S", in_utc=True),
    # Start, end, flags and size. M is the main stream, and S the substream.
    "Reolink": Layout(
        r"(?:Mp4Record/)?(?:%Y-%m-%d/)?Rec(?P<stream>[MS])\w\w_(?P<summer>DST)?%Y%m%d_%H%M%S"
        r"_\d{6}(?:_[\dA-F]+){2,5}"
    ),
    "Dahua": Layout(r"%Y-%m-%d/{camera}/dav/%H/(?:\d+/)*%H\.%M\.%S(?:-[\d.]{8})?\[[^/]*"),
    "Dahua, by day": Layout(r"%Y-%m-%d/(?:%Hhour/)?%H\.%M\.%S-[\d.]{8}\[[^/]*"),
    "UniFi Protect": Layout(
        r"{camera}(?: -)? %-m-%-d-%Y, %-H\.%M\.%S ?(?:%p)? ?(?:%z)?(?: - \d[^/]*)?"
    ),
    "Synology": Layout(r"{camera}/%Y%m%d[AP]M/[^/]*%Y%m%d-%H%M%S-%s(?:\d{3})?(?:-\d+)?"),
    "Axis": Layout(r"%Y%m%d/%H/%Y%m%d_%H%M%S_\w+/%Y%m%d_\d+/%Y%m%d_%H%M%S_\w+"),
    "Xiaomi": Layout(r"%Y%m%d%H/%MM%SS_%s"),
    "Wyze": Layout(r"record/%Y%m%d/%H/%M"),
    "MediaMTX": Layout(r"%Y-%m-%d_%H-%M-%S-(?=\d{6})%f(?:%z)?"),
}

DATE = r"%Y[-_./]?%m[-_./]?%d"
_CLOCK = r"\d\d[-_.:h]?\d\d[-_.:m]?\d\d"
# Any other name with a date and a time, which may be followed by a zone, an end or a part.
ANY_MOMENT = (
    rf"(?<!\d){DATE}(?:[-_ T/,]{{0,3}}| at )"
    r"(?:%-H(?=[.:-]\d\d[^/]{0,4}[AaPp]\.?[Mm])|(?P<hour>2[0-3]|[01]\d))"
    r"(?P<between>[-_.:h/]?)%M(?:(?:(?P=between)|m|(?<=/\d\d)[-_.])%Ss?"
    r"(?:[.,]?(?=\d{3}(?!\d))%f)?)?(?!\d)"
    r"(?:[-_ ]?%p(?![A-Za-z\d]))?"
    # After a dash, a time is an end and no zone if it is written like the start.
    r"(?:(?:[_ ](?=[UG+]))?(?(S)(?!-0[0-2])|(?!-))%z(?![A-Za-z\d]|[.:]\d))?"
    rf"(?:[-_ ~]{{1,3}}(?:\d{{4}}[-_.]?\d\d[-_.]?\d\d[-_ T]?)?{_CLOCK}(?: ?[AP]M|Z)?(?!\d)"
    r"|-(?:[01]\d|2[0-3])(?P=between)[0-5]\d(?!\d))?"
    r"(?:[-_ .]*\(?(?i:part|pt|seg(?:ment)?)[-_ ]?{part}\)?$)?"
)


class Reading(NamedTuple):
    """What a path says."""

    start: datetime
    """Without a zone if it is in the recorder's own."""
    folders: list[str]
    """Those above what the layout describes."""
    camera: str
    """The rest of the path that may tell cameras apart."""
    part: int | None
    """Parts of one recording share its start, and follow one another."""
    has_seconds: bool
    is_summer_time: bool
    is_substream: bool


def user_layout(pattern: str) -> Layout:
    """From `strftime`'s codes, `{camera}`, `{part}` and `*`, perhaps after `utc:`."""
    text = pattern.removeprefix("utc:").replace("\\", "/").strip("/")
    pieces = re.findall(r"%-?.?|\{\w*\}|\*+|.", text, re.DOTALL)
    if unknown := [p for p in pieces if p[0] in "%{" and len(p) > 1 and p not in CODES]:
        raise CalfnetError(f"--pattern has {unknown[0]}, but may have {' '.join(CODES)} and *.")
    letters = {piece[-1] for piece in pieces if piece[0] == "%"}
    has_hour = "H" in letters or {"I", "p"} <= letters
    if "s" not in letters and not (letters & set("Yy") and set("mdM") <= letters and has_hour):
        raise CalfnetError(
            f"--pattern {pattern} must give a date and a time: %Y, %m, %d, %H and %M, or %s."
        )
    if sum(piece[0] == "*" or piece == "{camera}" for piece in pieces) > 4:
        raise CalfnetError(f"--pattern {pattern} has more than four of * and {{camera}}.")
    if any({f"%{letter}", f"%-{letter}"} <= set(pieces) for letter in "mdH"):
        raise CalfnetError(f"--pattern {pattern} has one code both with and without its dash.")
    parts = (p if p in CODES else "[^/]*?" if p[0] == "*" else re.escape(p) for p in pieces)
    return Layout("".join(parts), in_utc=pattern.startswith("utc:"))


def read_layout(path: str, layouts: Sequence[Layout]) -> Reading | None:
    """`path` has forward slashes, and an extension, which a layout may leave out."""
    for layout in layouts:
        found = _compiled(rf"(?:^|/)(?:{layout.path})(?:\.[A-Za-z]\w*|\.26[45])*$").search(path)
        if found and (start := _start(found, layout.in_utc)):
            camera = found.groupdict().get("camera") or ""
            return _reading(found, start, path[: found.start()], camera)
    return None


def read_any(path: str) -> Reading | None:
    """A time in a folder's name is no start of each file in it."""
    text, moment = path.rpartition(".")[0] or path, _compiled(ANY_MOMENT)
    found = moment.search(text, max(0, text.rfind("/"))) or moment.search(text)
    if not found or "/" in text[found.end() :] or not (start := _start(found, False)):
        return None
    if not found["S"] and "/" in found[0]:
        return None  # Such as a day's folder with numbered files.
    above, _, rest = (text[: found.start()] + text[found.end() :]).rpartition("/")
    return _reading(found, start, above, rest)


@functools.cache
def _compiled(path: str) -> re.Pattern[str]:
    """A code that comes several times is read where it comes last."""

    def group(code: re.Match[str]) -> str:
        kind = ":" if code[0] in path[code.end() :] else f"P<{code[0].strip('%-{}')}>"
        return f"(?{kind}{CODES[code[0]]})"

    return re.compile(CODE.sub(group, path))


def _reading(found: re.Match[str], start: datetime, above: str, camera: str) -> Reading:
    fields = found.groupdict()
    return Reading(
        start,
        above.split("/"),
        camera,
        int(fields["part"]) if fields.get("part") else None,
        bool(fields.get("S") or fields.get("s")),
        bool(fields.get("summer")),
        fields.get("stream") == "S",
    )


def _start(found: re.Match[str], in_utc: bool) -> datetime | None:
    fields = {key: value for key, value in found.groupdict().items() if value}
    if "s" in fields:
        return datetime.fromtimestamp(int(fields["s"]), UTC)
    hour = int(fields.get("H") or fields.get("I") or fields["hour"])
    if "p" in fields and hour <= 12:
        hour = hour % 12 + 12 * (fields["p"][0] in "Pp")
    zone = _zone(fields["z"]) if "z" in fields else UTC if in_utc else None
    year = int(fields["Y"]) if "Y" in fields else 2000 + int(fields["y"])
    month, day, minute, second = (int(fields.get(letter, 0)) for letter in "mdMS")
    try:
        fraction = int(fields.get("f", "").ljust(6, "0"))
        return datetime(year, month, day, hour, minute, second, fraction, zone)
    except ValueError:
        return None


def _zone(text: str) -> timezone:
    if not (offset := re.search(r"([-+])(\d\d?)[:.]?(\d\d)?$", text)):
        return UTC
    minutes = 60 * int(offset[2]) + int(offset[3] or 0)
    return timezone(timedelta(minutes=(-1 if offset[1] == "-" else 1) * min(minutes, 14 * 60)))

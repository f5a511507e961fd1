"""Times as observers write them, on a camera's clock."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta

from calfnet.monitor.clock import readings
from calfnet.monitor.records import Camera
from calfnet.monitor.spans import Span

SECONDS = re.compile(r"(\d{1,10}(?:[.,]\d+)?(?:[eE][-+]?0?\d)?) ?s?")
CLOCK = re.compile(
    r"(?:(?P<date>\d{1,4}[-/.]\d\d?[-/.]\d{1,4}),?[ T]+)?(?P<first>\d{1,3}):(?P<second>[0-5]\d)"
    r"(?::(?P<third>[0-5]\d))?(?P<part>[.,]\d+)? ?(?P<half>[ap]m)?(?P<zone>Z|[-+]\d\d:?\d\d)?",
    re.IGNORECASE,
)
DATE = re.compile(r"(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4})(?:[ T]0?0:00(?::00)?)?")
MARGIN = 60.0
"""Seconds before or after the footage within which a time is taken to be about it."""


def seconds_of(text: str) -> float | None:
    """`90`, `90,5 s`, `1:30` or `0:01:30`, as a length of time."""
    if seconds := SECONDS.fullmatch(text):
        return float(seconds[1].replace(",", "."))
    clock = CLOCK.fullmatch(text)
    if not clock or clock["date"] or clock["zone"]:
        return None
    first, second = int(clock["first"]), int(clock["second"])
    if clock["half"]:  # A spreadsheet shows 0:01:30 as 12:01:30 AM.
        if (first, clock["half"].lower()) != (12, "am"):
            return None
        first = 0
    whole = 60 * first + second
    return (60 * whole + int(clock["third"]) if clock["third"] else whole) + _fraction(clock)


def _fraction(clock: re.Match[str]) -> float:
    return float((clock["part"] or "0").replace(",", "."))


def moment(
    text: str,
    camera: Camera,
    footage: Sequence[Span],
    origin: float | None = None,
    day: str = "",
    order: str = "",
) -> float:
    """A time in or near `footage`. `origin` starts the one file that it can be counted from."""
    elapsed, clock = seconds_of(text), CLOCK.fullmatch(text)
    if elapsed is not None and not (clock and camera.dated):
        if origin is None:
            raise ValueError(f"a column video must say which file {text} s is counted from")
        return origin + elapsed
    if not clock:
        raise ValueError(f"{text!r} is no time. Write 2024-06-12 15:30:05, 15:30:05 or seconds")
    if not camera.dated:
        raise ValueError(
            f"{camera.name} has no date, so times count from its start, unlike {text!r}"
        )
    if not clock["third"]:
        raise ValueError(f"{text!r} lacks its hours or seconds. Format the column as hh:mm:ss")
    first = int(clock["first"])
    if clock["half"]:
        first = first % 12 + 12 * (clock["half"].lower() == "pm")
    zone = datetime.strptime(clock["zone"].upper(), "%z").tzinfo if clock["zone"] else None
    hour = time(first, int(clock["second"]), int(clock["third"]), tzinfo=zone)
    written = clock["date"] or day
    days = [_date(written, order)] if written else _days(footage)
    moments = [now + _fraction(clock) for d in days for now in readings(datetime.combine(d, hour))]
    fitting = [now for now in moments if is_within(now, footage)]
    if len(fitting) > 1:
        if fitting[1] - fitting[0] < 7201:
            raise ValueError(f"the clock showed {text} twice that night. Add its zone, like +02:00")
        raise ValueError(f"{text} is on several days of the footage. Give its date too")
    if not (fitting or written) and origin is not None and elapsed is not None:
        fitting = [origin + elapsed] * is_within(origin + elapsed, footage, 1)  # A player's time.
    return (fitting or moments)[0]


def _days(footage: Sequence[Span]) -> list[date]:
    ends = [[datetime.fromtimestamp(now).date() for now in span] for span in footage]
    return sorted({a + timedelta(count) for a, b in ends for count in range((b - a).days + 1)})


def _date(text: str, order: str) -> date:
    if re.fullmatch(r"[3-6]\d{4}", text):  # A spreadsheet's count of days.
        return date(1899, 12, 30) + timedelta(int(text))
    for form in ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"):
        with suppress(ValueError):
            return datetime.strptime(" ".join(re.split(r"[-,. ]+", text)), form).date()
    if not (parts := DATE.fullmatch(text)):
        raise ValueError(f"{text!r} is no date. Write 2024-06-12")
    if not (order := "ymd" if len(parts[1]) == 4 else order):
        raise ValueError(f"write {text!r} as 2024-06-12")
    year, month, day = (int(parts[1 + order.index(letter)]) for letter in "ymd")
    return date(year + 2000 * (year < 100), month, day)


def is_within(now: float, footage: Sequence[Span], margin: float = MARGIN) -> bool:
    return any(start - margin <= now <= end + margin for start, end in footage)

"""A camera's times as people read them, in this machine's time zone."""

import re
from datetime import datetime

from calfnet.monitor.records import Camera


def time_text(camera: Camera, seconds: float) -> str:
    """2024-06-12 15:30:00.5, or 0:01:30.5 from the start of an undated file."""
    whole, tenths = divmod(round(seconds * 10), 10)
    if camera.dated:
        return f"{datetime.fromtimestamp(whole):%Y-%m-%d %H:%M:%S}.{tenths}"
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}.{tenths}"


def hour_of(camera: Camera, seconds: float) -> str:
    return time_text(camera, seconds).rsplit(":", 2)[0] + ":00"


def day_of(camera: Camera, seconds: float) -> str:
    return time_text(camera, seconds)[:10] if camera.dated else f"day {seconds // 86400 + 1:.0f}"


def camera_stem(camera: Camera) -> str:
    """In characters that are safe in a file's name and in a link."""
    name = re.sub(r"\W+", "-", camera.name).strip("-")[:40]
    return f"{camera.number}_{name}"


def file_stem(camera: Camera, seconds: float) -> str:
    moment = time_text(camera, seconds).replace(":", "-").replace(" ", "_")
    return f"{camera_stem(camera)}_{moment}"


def camera_title(camera: Camera) -> str:
    """`Camera 2041`, `Camera ch01` or `north pen`: a bare code does not say what it is."""
    is_code = re.fullmatch(r"(ch(annel)?)?[\d\W_]+", camera.name, re.IGNORECASE)
    return f"Camera {camera.name}" if is_code else camera.name


def readings(local: datetime) -> list[float]:
    """The moment that a clock's reading means, or the two, in the hour that autumn repeats."""
    first, second = (local.replace(fold=fold).timestamp() for fold in (0, 1))
    return [first, second] if second > first else [first]

"""Pen-level time budgets."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from calfnet.monitor.records import Camera
from calfnet.monitor.storage.database import ResultsDatabase

QUARTER_HOUR = 900
"""Every time zone's hours and days are made of these."""


class Budget(NamedTuple):
    period: str
    observed: float
    unobserved: float
    """Seconds of the period, between the camera's first and last recording."""
    animal_seconds: np.ndarray
    in_sight: float
    """The animal-seconds of the whole pen."""

    @property
    def shares(self) -> list[float | None]:
        """Of the time of the animals in sight. None where there were none, rather than zero."""
        return [float(s / self.in_sight) if self.in_sight else None for s in self.animal_seconds]

    @property
    def animals(self) -> list[float | None]:
        """The mean number doing each thing. None where nothing was observed."""
        return [float(s / self.observed) if self.observed else None for s in self.animal_seconds]


def budgets(
    database: ResultsDatabase,
    camera: Camera,
    period_of: Callable[[Camera, float], str],
    zone: str = "",
) -> Iterator[Budget]:
    """One for each period of the camera's recordings, observed or not, in a zone or the pen."""
    nothing = np.zeros(1 + len(database.classes))
    periods: dict[str, np.ndarray] = {}
    for first, last in database.periods(camera):
        start = int(first // QUARTER_HOUR) * QUARTER_HOUR
        span = (start, last + QUARTER_HOUR)
        pen = database.tallies(camera, QUARTER_HOUR, span)
        part = database.tallies(camera, QUARTER_HOUR, span, zone) if zone else pen
        for now in range(start, int(np.ceil(last - 1e-3)), QUARTER_HOUR):
            seconds = min(last, now + QUARTER_HOUR) - max(first, now)
            row = np.append([seconds, pen.get(now, nothing)[1:].sum()], part.get(now, nothing))
            period = period_of(camera, now)
            periods[period] = periods.get(period, 0) + row
    for period, sums in periods.items():
        seconds, in_sight, observed = sums[:3].tolist()
        yield Budget(period, observed, max(0.0, seconds - observed), sums[3:], in_sight)

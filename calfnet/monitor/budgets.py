"""Pen-level time budgets."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from calfnet.monitor.ledger import Ledger
from calfnet.monitor.records import Camera

QUARTER_HOUR = 900
"""Every time zone's hours and days are made of these."""


class Budget(NamedTuple):
    period: str
    observed: float
    unobserved: float
    """Seconds of the period, between the camera's first and last recording."""
    animal_seconds: np.ndarray

    @property
    def shares(self) -> list[float | None]:
        """Of the time of the animals in sight. None where there were none, rather than zero."""
        total = self.animal_seconds.sum()
        return [float(seconds / total) if total else None for seconds in self.animal_seconds]

    @property
    def animals(self) -> list[float | None]:
        """The mean number doing each thing. None where nothing was observed."""
        return [float(s / self.observed) if self.observed else None for s in self.animal_seconds]


def budgets(
    ledger: Ledger, camera: Camera, period_of: Callable[[Camera, float], str]
) -> Iterator[Budget]:
    """One for each period of the camera's recordings, observed or not."""
    first, last = ledger.extent(camera)
    start = int(first // QUARTER_HOUR) * QUARTER_HOUR
    tallies = ledger.tallies(camera, QUARTER_HOUR, (start, last + QUARTER_HOUR))
    nothing = np.zeros(1 + len(ledger.classes))
    periods: dict[str, np.ndarray] = {}
    for now in range(start, int(np.ceil(last - 1e-3)), QUARTER_HOUR):
        seconds = min(last, now + QUARTER_HOUR) - max(first, now)
        period = period_of(camera, now)
        periods[period] = periods.get(period, 0) + np.append(seconds, tallies.get(now, nothing))
    for period, sums in periods.items():
        yield Budget(period, float(sums[1]), max(0.0, float(sums[0] - sums[1])), sums[2:])

"""From scans to budgets, bouts, stays and mounts. It needs no video, so it can be run again."""

import math
from collections.abc import Sequence

import numpy as np

from calfnet.monitor import spans
from calfnet.monitor.behaviour.bouts import BoutFinder
from calfnet.monitor.behaviour.mounts import Mount, MountFinder
from calfnet.monitor.behaviour.zones import Polygon, Zones
from calfnet.monitor.records import TICK, Behaviour, Bout, Scan
from calfnet.monitor.settings import Settings


class Analysis:
    """Of one recording's scans, in order."""

    def __init__(
        self, classes: Sequence[str], settings: Settings, polygons: Sequence[Polygon]
    ) -> None:
        self.classes, self.settings, self.zones = classes, settings, Zones(polygons)
        self._found = Behaviour(self.zones.names)
        self._counters = np.eye(1 + len(classes))[1:]
        self._now = -math.inf
        self._start_finders(self._now)

    def see(self, scan: Scan) -> list[Mount]:
        """The mounts to report: those now over, and those that have gone on for long."""
        over = []
        longest_gap = min(self.settings.lost, self.settings.mount_gap) + spans.TOUCHING
        if abs(scan.start - self._now) > longest_gap:
            over = self.end()
            self._start_finders(scan.start)
        self._now = scan.end
        count = len(scan.boxes)
        counted, inside = self.zones.locate(np.concatenate([scan.boxes, scan.mounts[:, :4]]))
        inside = inside[:count]
        if not counted.all():
            animals, mounts = counted[:count], scan.mounts[counted[count:]]
            scan = Scan(*scan[:2], scan.boxes[animals], scan.scores[animals], mounts, scan.frame)
            inside = inside[animals]
        self._tally(scan, inside)
        self._add(self._found, *self._bouts.see(scan, inside))
        return over + self._mounts.see(scan)

    def mounts_under_way(self) -> list[Mount]:
        return self._mounts.under_way()

    def end(self) -> list[Mount]:
        """Close all that is under way, and give its mounts."""
        self._add(self._found, *self._bouts.under_way())
        mounts = self._mounts.under_way()
        self._start_finders(self._now)
        return mounts

    def behaviour(self) -> Behaviour:
        """What has been found since the last call."""
        found, self._found = self._found, Behaviour(self.zones.names)
        self._add(found, *self._bouts.under_way())
        return found

    def _add(self, found: Behaviour, bouts: list[Bout], stays: list[Bout]) -> None:
        found.bouts += [bout for bout in bouts if bout.behaviour != self.settings.mounting]
        found.stays += stays

    def _start_finders(self, now: float) -> None:
        self._bouts = BoutFinder(f"{now:.3f}", self.classes, self.zones.names, self.settings)
        self._mounts = MountFinder(f"{now:.3f}", self.settings)

    def _tally(self, scan: Scan, inside: np.ndarray) -> None:
        """Scan sampling: every animal in sight counts, whether or not it is tracked."""
        sure = scan.scores.max(1) >= self.settings.confidence
        animals = self._counters[scan.scores[sure].argmax(1)]
        counts = np.concatenate([animals.sum(0, keepdims=True), inside[sure].T @ animals])
        counts[:, 0] = 1
        tallies = self._found.tallies
        for tick in range(int(scan.start // TICK), int(scan.end // TICK) + 1):
            if (seconds := min(scan.end, (tick + 1) * TICK) - max(scan.start, tick * TICK)) > 0:
                tallies[tick] = tallies.get(tick, 0) + counts * seconds

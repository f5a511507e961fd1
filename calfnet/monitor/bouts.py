"""Bouts of behaviour along tracks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calfnet.monitor.records import Bout, Box, Scan
from calfnet.monitor.settings import Settings
from calfnet.monitor.tracking import Tracker

# Frames are far apart, so boxes are matched at twice their size, as in buffered-IoU tracking.
WIDEN = 2.0
LEAST_IOU = 0.2


class _Track:
    """Each class sums its lead over the present behaviour, and takes over when that is enough.

    So a few wrong frames split no bout, and a new bout is dated from where its lead began.
    """

    def __init__(self, name: str, classes: Sequence[str]) -> None:
        self.name, self.classes = name, classes
        self.bout: Bout | None = None
        self.leads = np.zeros(len(classes))
        self.since: dict[int, tuple[float, Box]] = {}

    def see(self, scan: Scan, index: int, least_bout: float) -> Bout | None:
        """Gives the bout that has ended, if one has."""
        box, scores, former = tuple(scan.boxes[index].tolist()), scan.scores[index], self.bout
        present = scores[self.classes.index(former.behaviour)] if former else 0
        for label in np.flatnonzero(self.leads == 0).tolist():
            self.since[label] = (scan.start, box)
        self.leads = np.maximum(0, self.leads + (scores - present) * (scan.end - scan.start))
        if self.leads[label := int(self.leads.argmax())] < least_bout:
            if former:
                former.end, former.last = scan.end, box
            return None
        start, first = self.since[label]
        self.leads[:] = 0
        self.bout = Bout(
            track=self.name,
            behaviour=self.classes[label],
            start=start,
            end=scan.end,
            first=first,
            last=box,
            cut_start=former is None,
        )
        return former and replace(former, end=start, last=first, cut_end=False)


class BoutFinder:
    """For one unbroken stretch of scans. `name` sets its tracks apart from all others."""

    def __init__(self, name: str, classes: Sequence[str], settings: Settings) -> None:
        self.name, self.classes, self.settings = name, classes, settings
        self._tracker = Tracker(
            settings.every, settings.lost, settings.confidence, LEAST_IOU, WIDEN
        )
        self._tracks: dict[int, _Track] = {}

    def see(self, scan: Scan) -> list[Bout]:
        """The bouts that are now over."""
        ended = []
        for number, index in self._tracker.update(scan.boxes, scan.scores.max(1)).items():
            if number not in self._tracks:
                self._tracks[number] = _Track(f"{self.name}-{number}", self.classes)
            ended.append(self._tracks[number].see(scan, index, self.settings.least_bout))
        ended += [self._tracks.pop(n).bout for n in self._tracks.keys() - self._tracker.alive()]
        return list(filter(None, ended))

    def under_way(self) -> list[Bout]:
        return [replace(track.bout) for track in self._tracks.values() if track.bout]

"""Bouts of behaviour, and stays in zones, along tracks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calfnet.monitor.behaviour.tracking import BoxTracker
from calfnet.monitor.records import Bout, Box, Scan
from calfnet.monitor.settings import Settings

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
        self.stays: dict[str, Bout] = {}
        self._label = 0
        self._leads: dict[int, tuple[float, float, Box]] = {}
        """For each class that is ahead: by how much, since when, and from which box."""
        self._is_first_sight = True

    def behave(self, scan: Scan, box: Box, scores: list[float], least_bout: float) -> list[Bout]:
        """Gives the bout that has ended, if one has."""
        former, leads, seconds = self.bout, self._leads, scan.end - scan.start
        present = scores[self._label] if former else 0
        for label, score in enumerate(scores):
            if score > present or label in leads:
                lead, start, first = leads.pop(label, (0, scan.start, box))
                if (lead := lead + (score - present) * seconds) > 0:
                    leads[label] = (lead, start, first)
        if not leads or leads[label := max(leads, key=leads.__getitem__)][0] < least_bout:
            if former:
                former.end, former.last = scan.end, box
            return []
        self._label, self._leads, (_, start, first) = label, {}, leads[label]
        self.bout = Bout(
            track=self.name,
            behaviour=self.classes[label],
            start=start,
            end=scan.end,
            first=first,
            last=box,
            cut_start=former is None,
        )
        return [replace(former, end=start, last=first, cut_end=False)] if former else []

    def stand(self, scan: Scan, box: Box, zones: list[str], pause: float) -> list[Bout]:
        """Gives the stays that have ended: those in zones that it has been out of for `pause`."""
        for zone, stay in self.stays.items():
            stay.cut_end = zone in zones
        left = [z for z, s in self.stays.items() if not s.cut_end and scan.end - s.end > pause]
        for zone in zones:
            if zone not in self.stays:
                self.stays[zone] = Bout(
                    track=f"{self.name} {zone}",
                    behaviour=zone,
                    start=scan.start,
                    end=scan.end,
                    first=box,
                    last=box,
                    cut_start=self._is_first_sight,
                )
            self.stays[zone].end, self.stays[zone].last = scan.end, box
        self._is_first_sight = False
        return [self.stays.pop(zone) for zone in left]


class BoutFinder:
    """For one unbroken stretch of scans. `name` sets its tracks apart from all others."""

    def __init__(
        self, name: str, classes: Sequence[str], zones: Sequence[str], settings: Settings
    ) -> None:
        self.name, self.classes, self.zones, self.settings = name, classes, zones, settings
        self._tracker = BoxTracker(settings.lost, settings.confidence, LEAST_IOU, WIDEN)
        self._tracks: dict[int, _Track] = {}

    def see(self, scan: Scan, inside: np.ndarray) -> tuple[list[Bout], list[Bout]]:
        """The bouts and the stays that are now over. `inside` has each box's zones."""
        bouts, stays = [], []
        boxes, scores, flags = scan.boxes.tolist(), scan.scores.tolist(), inside.tolist()
        for number, index in self._tracker.update(scan.end, scan.boxes, scan.scores.max(1)).items():
            if number not in self._tracks:
                self._tracks[number] = _Track(f"{self.name}-{number}", self.classes)
            track, box = self._tracks[number], tuple(boxes[index])
            bouts += track.behave(scan, box, scores[index], self.settings.least_bout)
            if self.zones:
                zones = [zone for zone, flag in zip(self.zones, flags[index], strict=True) if flag]
                stays += track.stand(scan, box, zones, self.settings.visit_gap)
        over = _under_way(
            [self._tracks.pop(n) for n in self._tracks.keys() - self._tracker.alive()]
        )
        return bouts + over[0], stays + over[1]

    def under_way(self) -> tuple[list[Bout], list[Bout]]:
        return _under_way(list(self._tracks.values()))


def _under_way(tracks: list[_Track]) -> tuple[list[Bout], list[Bout]]:
    """A track that never showed a behaviour for long enough is no animal, and stays nowhere."""
    bouts = [replace(track.bout) for track in tracks if track.bout]
    return bouts, [replace(stay) for track in tracks if track.bout for stay in track.stays.values()]

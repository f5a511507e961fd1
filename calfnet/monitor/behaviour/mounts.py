"""Mounting events: boxes of that class that stay in one place and score high for long enough."""

from dataclasses import dataclass

from calfnet.monitor.behaviour.tracking import BoxTracker
from calfnet.monitor.records import Event, Scan
from calfnet.monitor.settings import Settings

LEAST_IOU = 0.55
"""High enough to keep apart two mounts side by side."""
LONGEST_WAIT = 30.0
"""Seconds after which a mount is reported though it is still under way."""


@dataclass
class Mount:
    event: Event
    best: Scan
    """Where it scored highest, until it was first reported."""
    evidence: float = 0.0
    confirmed: bool = False
    alerted: bool = False
    reported: bool = False


class MountFinder:
    """For one unbroken stretch of scans. `name` sets its tracks apart from all others."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self._tracker = BoxTracker(settings.mount_gap, 0.1, LEAST_IOU)
        self._mounts: dict[int, Mount] = {}

    def see(self, scan: Scan) -> list[Mount]:
        """The mounts to report: those now over, and those that have gone on for long."""
        seen = self._tracker.update(scan.end, scan.mounts[:, :4], scan.mounts[:, 4])
        for number, index in seen.items():
            self._follow(number, scan, index)
        due = [self._mounts.pop(number) for number in self._mounts.keys() - self._tracker.alive()]
        due += [m for m in self._mounts.values() if scan.end - m.event.start > LONGEST_WAIT]
        for mount in due:
            mount.reported = mount.confirmed
        return [mount for mount in due if mount.confirmed]

    def under_way(self) -> list[Mount]:
        return [mount for mount in self._mounts.values() if mount.confirmed]

    def _follow(self, number: int, scan: Scan, index: int) -> None:
        left, top, right, bottom, score = scan.mounts[index].tolist()
        box, mount = (left, top, right, bottom), self._mounts.get(number)
        if mount is None or not (mount.confirmed or mount.evidence):
            event = Event(
                track=f"{self.name}-{number}",
                behaviour=self.settings.mounting,
                start=scan.start,
                end=scan.end,
                first=box,
                last=box,
                confidence=score,
                box=box,
            )
            mount = self._mounts[number] = Mount(event, scan)
        margin = score - self.settings.mount_confidence
        mount.evidence = max(0, mount.evidence + margin * (scan.end - scan.start))
        mount.confirmed |= mount.evidence >= self.settings.mount_evidence
        if margin >= 0:
            mount.event.end, mount.event.last = scan.end, box
        if score > mount.event.confidence and not mount.reported:
            mount.event.confidence, mount.event.box, mount.best = score, box, scan

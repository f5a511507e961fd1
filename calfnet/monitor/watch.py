"""One recording followed from its packets to findings."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from calfnet.data.video.reel import Group, Reel, seconds_of
from calfnet.monitor import spans
from calfnet.monitor.bouts import BoutFinder
from calfnet.monitor.clock import file_stem
from calfnet.monitor.mounts import LONGEST_WAIT, Mount, MountFinder
from calfnet.monitor.pictures import ALERT, AnnotatedVideo, marked, write_clip, write_jpeg
from calfnet.monitor.records import TICK, Findings, Recording, Scan
from calfnet.monitor.scanner import Scanner
from calfnet.monitor.spans import Span

EVENTS, ANNOTATED = "events", "annotated"
CLIP_MARGIN = 2.0
"""Seconds before and after a mount, at the least: a clip is cut at keyframes."""


def annotated_path(out: Path, recording: Recording) -> Path:
    stem = file_stem(recording.camera, recording.start)
    return out / ANNOTATED / f"{stem}_{recording.identity[:6]}.mp4"


class Watch:
    """Give it groups in order, and collect its findings. Time within `seen` is passed over."""

    def __init__(
        self, recording: Recording, reel: Reel, scanner: Scanner, seen: Sequence[Span]
    ) -> None:
        self.recording, self.reel, self.scanner, self.seen = recording, reel, scanner, seen
        self.study, self.settings = scanner.study, scanner.study.settings
        self.unreadable = self.repeated = 0.0
        """Seconds that were damaged or blank, and that were within `seen`."""
        self._findings = Findings(recording)
        self._pending: deque[tuple[Group, Future[list[Scan]]]] = deque()
        self._recent: deque[Group] = deque()
        self._now = -np.inf
        self._start_finders(recording.start)
        self._video = None
        if self.study.annotate:
            path = annotated_path(self.study.out, recording)
            self._video = AnnotatedVideo(
                path, recording.start, self.study.classes, self.settings.confidence
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if not failure:
                self.catch_up(0)
                self._end_finders()
        finally:
            # No thread may go on decoding once the caller has closed the container.
            wait([scans for _, scans in self._pending if not scans.cancel()])
            if self._video:
                self._video.close()

    def add(self, group: Group) -> None:
        self.recording = replace(
            self.recording, end=max(self.recording.end, self.recording.start + group.end)
        )
        looks = [look for look in group.looks if self._unseen(look.start, look.end)]
        self.repeated += spans.length(look[:2] for look in set(group.looks) - set(looks))
        if looks:
            group = group._replace(looks=looks)
            self._pending.append((group, self.scanner.submit(group, self.reel)))

    def catch_up(self, most: float) -> int:
        """Take in the groups that are done, and wait until `most` are left. Gives how many are."""
        while self._pending and (len(self._pending) > most or self._pending[0][1].done()):
            group, scans = self._pending[0][0], self._pending[0][1].result()
            self._pending.popleft()
            self.unreadable += spans.length(look[:2] for look in group.looks)
            self.unreadable -= spans.length(scan[:2] for scan in scans)
            self._recent.append(group)
            for scan in scans:
                start, end = max(self._unseen(scan.start, scan.end), key=lambda s: s[1] - s[0])
                self._see(scan._replace(start=start, end=end))
            while self._recent[0].end < group.end - LONGEST_WAIT - 2 * CLIP_MARGIN:
                self._recent.popleft()
        return len(self._pending)

    def findings(self) -> Findings:
        """What has been found since the last call."""
        found, self._findings = self._findings, Findings(self.recording)
        found.recording = self.recording
        bouts = found.bouts + self._bouts.under_way()
        found.bouts = [bout for bout in bouts if bout.behaviour != self.settings.mounting]
        return found

    def _unseen(self, start: float, end: float) -> list[Span]:
        return spans.without((self.recording.start + start, self.recording.start + end), self.seen)

    def _see(self, scan: Scan) -> None:
        if (
            scan.start - self._now
            > min(self.settings.lost, self.settings.mount_gap) + spans.TOUCHING
        ):
            self._end_finders()
            self._start_finders(scan.start)
        self._now = scan.end
        self._tally(scan)
        self._findings.bouts += self._bouts.see(scan)
        for mount in self._mounts.see(scan):
            self._report(mount)
        if self._video:
            self._video.add(scan, self.reel.turns)

    def _start_finders(self, now: float) -> None:
        self._bouts = BoutFinder(f"{now:.3f}", self.study.classes, self.settings)
        self._mounts = MountFinder(f"{now:.3f}", self.settings)

    def _end_finders(self) -> None:
        self._findings.bouts += self._bouts.under_way()
        for mount in self._mounts.under_way():
            self._report(mount)
        self._start_finders(self._now)

    def _tally(self, scan: Scan) -> None:
        """Scan sampling: every animal in sight counts, whether or not it is tracked."""
        spans.extend(self._findings.observed, (scan.start, scan.end))
        labels = scan.scores.argmax(1)[scan.scores.max(1) >= self.settings.confidence]
        counts = np.array([1, *np.bincount(labels, minlength=len(self.study.classes))])
        tallies = self._findings.tallies
        for tick in range(int(scan.start // TICK), int(scan.end // TICK) + 1):
            if (seconds := min(scan.end, (tick + 1) * TICK) - max(scan.start, tick * TICK)) > 0:
                tallies[tick] = tallies.get(tick, 0) + counts * seconds

    def _report(self, mount: Mount) -> None:
        event, origin, out = mount.event, self.recording.start, self.study.out
        if not event.snapshot:
            assert mount.best.frame
            serial = event.track.rpartition("-")[2]
            stem = f"{EVENTS}/{file_stem(self.recording.camera, event.start)}_{serial}"
            event.snapshot = f"{stem}.jpg"
            mark = (event.box, ALERT, f"{event.confidence:.2f}")
            write_jpeg(out / event.snapshot, marked(mount.best.frame, self.reel.turns, [mark]))
            start, end = event.start - origin - CLIP_MARGIN, event.end - origin + CLIP_MARGIN
            groups = [group for group in self._recent if group.end > start and group.start < end]
            event.clip = stem + write_clip(out / stem, groups, self.reel).suffix
            event.clip_seconds = seconds_of(mount.best.frame) - seconds_of(groups[0].packets[0])
        events = self._findings.events
        events[:] = [*(other for other in events if other.track != event.track), replace(event)]

"""One recording followed from its packets to findings."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Self

from calfnet.data.video.decoding import Decoder
from calfnet.data.video.demuxer import Demuxer, Group
from calfnet.monitor import spans
from calfnet.monitor.behaviour.analysis import Analysis
from calfnet.monitor.behaviour.mounts import LONGEST_WAIT, Mount
from calfnet.monitor.behaviour.zones import Polygon
from calfnet.monitor.clock import file_stem
from calfnet.monitor.footage.scanner import Scanned, Scanner
from calfnet.monitor.records import Alert, Event, Findings, Packed, Recording, Scan
from calfnet.monitor.reports.pictures import (
    CLIP_MARGIN,
    AnnotatedVideo,
    event_picture,
    marked,
    view_path,
    write_event_files,
    write_jpeg,
)
from calfnet.monitor.spans import Span
from calfnet.monitor.storage.detections import pack

ANNOTATED = "annotated"
PACKED_FRAMES = 600


def annotated_path(out: Path, recording: Recording) -> Path:
    stem = file_stem(recording.camera, recording.start)
    return out / ANNOTATED / f"{stem}_{recording.identity[:6]}.mp4"


class Watch:
    """Give it groups in order, and collect its findings. Time within `seen` is passed over.

    `alert` is called as soon as a mount is sure.
    """

    def __init__(
        self,
        recording: Recording,
        demuxer: Demuxer,
        scanner: Scanner,
        seen: Sequence[Span],
        polygons: Sequence[Polygon],
        alert: Callable[[Alert], None] | None = None,
    ) -> None:
        self.recording, self.demuxer, self.scanner, self.seen = recording, demuxer, scanner, seen
        self.study, self.alert = scanner.study, alert
        self.unreadable = self.dark = self.repeated = 0.0
        """Seconds that were damaged or blank, too dark, and within `seen`."""
        self._analysis = Analysis(self.study.classes, self.study.settings, polygons)
        self._observed: list[Span] = []
        self._scans: list[Scan] = []
        self._detections: list[Packed] = []
        self._events: dict[str, Event] = {}
        self._pending: deque[tuple[Group, Future[Scanned]]] = deque()
        self._recent: deque[Group] = deque()
        self._decoder: Decoder | None = None
        self._has_view = view_path(self.study.out, recording.camera).exists()
        self._video = None
        if self.study.annotate:
            path = annotated_path(self.study.out, recording)
            self._video = AnnotatedVideo(
                path, recording.start, self.study.classes, self.study.settings.confidence
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if not failure:
                self.catch_up(0)
                self._report(self._analysis.end())
        finally:
            # No thread may go on decoding once the caller has closed the container.
            wait([scans for _, scans in self._pending if not scans.cancel()])
            if self._video:
                self._video.close()

    def add(self, group: Group) -> None:
        self.recording = replace(
            self.recording, end=max(self.recording.end, self.recording.start + group.end)
        )
        samples = [sample for sample in group.samples if self._unseen(sample.start, sample.end)]
        self.repeated += spans.length(sample[:2] for sample in set(group.samples) - set(samples))
        if samples:
            group = group._replace(samples=samples)
            after = [self._pending[-1][1]] if self._decoder and self._pending else []
            decoder = self._decoder or Decoder(self.demuxer.stream)
            self._pending.append((group, self.scanner.submit(group, self.demuxer, decoder, after)))
            self._decoder = None if group.is_whole else decoder

    def catch_up(self, most: float, patience: float = 0) -> int:
        """Take in the groups that are done, and wait until `most` are left. Gives how many are.

        It waits `patience` seconds for the rest.
        """
        if patience:
            wait([scans for _, scans in self._pending], patience)
        while self._pending and (len(self._pending) > most or self._pending[0][1].done()):
            group, (scans, dark) = self._pending[0][0], self._pending[0][1].result()
            self._pending.popleft()
            self.dark += dark
            self.unreadable += spans.length(sample[:2] for sample in group.samples)
            self.unreadable -= spans.length(scan[:2] for scan in scans) + dark
            if self._recent and self._recent[-1].packets[0] is group.packets[0]:
                self._recent.pop()
            self._recent.append(group)
            for scan in scans:
                start, end = max(self._unseen(scan.start, scan.end), key=lambda s: s[1] - s[0])
                self._see(scan._replace(start=start, end=end))
            while self._recent[0].end < group.end - LONGEST_WAIT - 2 * CLIP_MARGIN:
                self._recent.popleft()
        return len(self._pending)

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def findings(self) -> Findings:
        """What has been found since the last call."""
        self._pack()
        behaviour = self._analysis.behaviour()
        behaviour.events = list(self._events.values())
        found = Findings(
            self.recording, self._observed, behaviour, self._detections, self.recording.start
        )
        self._observed, self._detections, self._events = [], [], {}
        return found

    def _unseen(self, start: float, end: float) -> list[Span]:
        return spans.without((self.recording.start + start, self.recording.start + end), self.seen)

    def _see(self, scan: Scan) -> None:
        camera, turns = self.recording.camera, self.demuxer.turns
        spans.extend(self._observed, (scan.start, scan.end))
        self._scans.append(scan._replace(frame=None))
        if len(self._scans) >= PACKED_FRAMES:
            self._pack()
        self._report(self._analysis.see(scan))
        for mount in self._analysis.mounts_under_way():
            if self.alert and mount.best.frame and not mount.alerted:
                mount.alerted = True
                picture = event_picture(mount.event, mount.best.frame, turns)
                self.alert(Alert(camera, mount.event.start, mount.event.confidence, picture))
        if scan.frame and not self._has_view:
            write_jpeg(view_path(self.study.out, camera), marked(scan.frame, turns, []))
            self._has_view = True
        if self._video:
            self._video.add(scan, turns)

    def _pack(self) -> None:
        if self._scans:
            self._detections.append(pack(self._scans))
            self._scans = []

    def _report(self, mounts: list[Mount]) -> None:
        for mount in mounts:
            if not (event := mount.event).snapshot:
                assert mount.best.frame
                event.snapshot, event.clip, event.clip_seconds = write_event_files(
                    self.study.out,
                    self.recording,
                    event,
                    mount.best.frame,
                    self._recent,
                    self.demuxer,
                )
            self._events[event.track] = replace(event)

"""Watching RTSP streams, each on a thread that reconnects for as long as it must."""

import math
import queue
import signal
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import av

from calfnet.data.video import with_video
from calfnet.errors import CalfnetError
from calfnet.monitor import spans
from calfnet.monitor.ledger import Ledger
from calfnet.monitor.records import Camera, Findings, Recording
from calfnet.monitor.reel import Reel
from calfnet.monitor.scanner import Scanner
from calfnet.monitor.settings import Study
from calfnet.monitor.sources import Stream
from calfnet.monitor.spans import Span
from calfnet.monitor.watch import Watch
from calfnet.progress import say

TIMEOUT = 10.0
LONGEST_PAUSE = 30.0
MOST_DRIFT = 10.0
"""Seconds between a stream's clock and this machine's, past which it is connected anew."""
MOST_WAITING = 20
"""Groups. Past it they are dropped, since a slow reader would lose packets without knowing."""


def watch_streams(
    streams: Sequence[Stream], ledger: Ledger, study: Study, seconds: float | None
) -> Iterator[Findings | None]:
    """Findings as they come, and None in each quiet second, until the time is up or a signal."""
    if len({stream.key for stream in streams}) < len(streams):
        raise CalfnetError("two of the streams have the same name or address.")
    scanner, stop = Scanner(study), threading.Event()
    found: queue.SimpleQueue[Findings] = queue.SimpleQueue()
    deadline = time.monotonic() + (seconds or math.inf)
    with _stopped_by_signals(stop), ThreadPoolExecutor(len(streams)) as pool:
        try:
            followers = []
            for stream in streams:
                camera = ledger.camera(stream.key, stream.name, dated=True)
                seen = ledger.observed(camera, since=time.time() - MOST_DRIFT)
                follower = _Follower(stream, camera, scanner, seen, stop, found)
                followers.append(pool.submit(follower.run))
            while not (all(follower.done() for follower in followers) and found.empty()):
                if time.monotonic() >= deadline or any(follower.done() for follower in followers):
                    stop.set()
                try:
                    yield found.get(timeout=1)
                except queue.Empty:
                    yield None
        finally:
            stop.set()
    for ended in followers:
        ended.result()


@contextmanager
def _stopped_by_signals(stop: threading.Event) -> Iterator[None]:
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(
                    signal.signal, number, signal.signal(number, lambda *_: stop.set())
                )
        yield


class _Follower:
    def __init__(
        self,
        stream: Stream,
        camera: Camera,
        scanner: Scanner,
        seen: list[Span],
        stop: threading.Event,
        found: queue.SimpleQueue[Findings],
    ) -> None:
        self.stream, self.camera, self.scanner = stream, camera, scanner
        self.seen, self.stop, self.found = seen, stop, found
        self._said = ""

    def run(self) -> None:
        # This entry covers the whole run, so that an outage at either end is unobserved time.
        self._run, pause = self._recording(time.time()), 1.0
        while not self.stop.is_set():
            began = time.monotonic()
            cause = self._connection()
            self.found.put(
                Findings(replace(self._run, end=time.time(), faults=(cause,) if cause else ()))
            )
            if cause:
                self._say(f"unobserved, and trying again: {cause}")
            pause = 1.0 if time.monotonic() - began > LONGEST_PAUSE else pause
            if self.stop.wait(pause) and cause:
                self.found.put(Findings(replace(self._run, end=time.time(), faults=(cause,))))
            pause = min(1.5 * pause, LONGEST_PAUSE)

    def _recording(self, start: float) -> Recording:
        return Recording(
            identity=uuid.uuid4().hex, camera=self.camera, path="", start=start, end=start
        )

    def _connection(self) -> str:
        """Watch until the stream ends, and give the cause. No message may quote the address."""
        try:
            opened = av.open(
                self.stream.url,
                options={"rtsp_transport": "tcp"},
                timeout=TIMEOUT,
                metadata_errors="ignore",
            )
            container = with_video(opened, "the stream")
        except av.FFmpegError as error:
            return f"no connection: {error.strerror}"
        except CalfnetError as error:
            return str(error).rstrip(".")
        reel, watch = Reel(container, self.scanner.study.settings.every), None
        cause = "the stream ended"
        with container, ExitStack() as watching:
            for group in reel.groups():
                start = time.time() - group.end
                if watch is None:
                    watch = Watch(self._recording(start), reel, self.scanner, list(self.seen))
                    watching.enter_context(watch)
                    self._say("connected")
                if watch.catch_up(math.inf) < MOST_WAITING:
                    watch.add(group)
                else:
                    self._say("this machine is too slow, so some time is unobserved: raise --every")
                self._hand_over(watch)
                if self.stop.is_set():
                    cause = ""
                    break
                if abs(start - watch.recording.start) > MOST_DRIFT:
                    cause = "its clock has left this machine's"
                    break
        if watch:
            self._hand_over(watch)
        return cause

    def _hand_over(self, watch: Watch) -> None:
        findings = watch.findings()
        merged: list[Span] = []
        for span in sorted(self.seen + findings.observed):
            spans.extend(merged, span)
        self.seen = merged[-100:]
        # One entry stands for the run, however often it reconnects.
        findings.recording = replace(self._run, end=max(time.time(), watch.recording.end))
        self.found.put(findings)

    def _say(self, message: str) -> None:
        if message != self._said:
            say(f"{self.camera.name}: {message}.")
        self._said = message

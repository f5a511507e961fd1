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
from dataclasses import dataclass, replace

import av

from calfnet.data.video.files import with_video
from calfnet.data.video.reel import Reel
from calfnet.errors import CalfnetError
from calfnet.monitor import spans
from calfnet.monitor.ledger import Ledger
from calfnet.monitor.records import Findings, Recording
from calfnet.monitor.scanner import Scanner
from calfnet.monitor.settings import Study
from calfnet.monitor.sources import Stream
from calfnet.monitor.spans import Span
from calfnet.monitor.watch import Watch
from calfnet.progress import say

TIMEOUT = 10.0
LONGEST_PAUSE = 30.0
LONGEST_GROUP = 180.0
"""Seconds without a keyframe, past which a stream is connected anew."""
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
                now, identity = time.time(), uuid.uuid4().hex
                run = Recording(identity=identity, camera=camera, path="", start=now, end=now)
                seen = ledger.observed(camera, since=now - LONGEST_GROUP)
                followers.append(
                    pool.submit(_Follower(stream, run, seen, scanner, stop, found).follow)
                )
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


@dataclass
class _Follower:
    stream: Stream
    run: Recording
    """Covers every connection, so that an outage at either end is unobserved time too."""
    seen: list[Span]
    scanner: Scanner
    stop: threading.Event
    found: queue.SimpleQueue[Findings]
    said: str = ""

    def follow(self) -> None:
        pause, cause = 1.0, ""
        while not self.stop.is_set():
            began = time.monotonic()
            if cause := self._connection():
                self._say(f"unobserved, and trying again: {cause}")
            self._hand_over(Findings(self.run), cause)
            pause = 1.0 if time.monotonic() - began > LONGEST_PAUSE else pause
            self.stop.wait(pause)
            pause = min(1.5 * pause, LONGEST_PAUSE)
        if cause:
            self._hand_over(Findings(self.run), cause)

    def _connection(self) -> str:
        """Watch until the stream ends, and give the cause. No message may quote the address."""
        options = {"rtsp_transport": "tcp"}
        try:
            opened = av.open(
                self.stream.url, options=options, timeout=TIMEOUT, metadata_errors="ignore"
            )
            container = with_video(opened, "the stream")
        except av.FFmpegError as error:
            return f"no connection: {error.strerror}"
        except CalfnetError as error:
            return str(error).rstrip(".")
        heard, watch, cause = time.monotonic(), None, "the stream ended"

        def going_on() -> bool:
            return not self.stop.is_set() and time.monotonic() - heard < LONGEST_GROUP

        reel = Reel(container, self.scanner.study.settings.every, going_on)
        with container, ExitStack() as watching:
            for group in reel.groups():
                heard, start = time.monotonic(), time.time() - group.end
                if watch is None:
                    recording = replace(self.run, start=start, end=start)
                    watch = watching.enter_context(Watch(recording, reel, self.scanner, self.seen))
                    self._say("connected")
                if watch.catch_up(math.inf) < MOST_WAITING:
                    watch.add(group)
                else:
                    self._say("this machine is too slow, so some time is unobserved: raise --every")
                self._hand_over(watch.findings())
                if abs(start - watch.recording.start) > MOST_DRIFT:
                    cause = "its clock has left this machine's"
                    break
        if watch:
            self._hand_over(watch.findings())
        return "" if self.stop.is_set() else cause

    def _hand_over(self, findings: Findings, fault: str = "") -> None:
        seen: list[Span] = []
        for span in sorted(self.seen + findings.observed):
            spans.extend(seen, span)
        self.seen = seen[-100:]
        start = min(self.run.start, findings.recording.start)
        end = max(self.run.end, findings.recording.end, time.time())
        self.run = replace(self.run, start=start, end=end, faults=(fault,) if fault else ())
        self.found.put(replace(findings, recording=self.run))

    def _say(self, message: str) -> None:
        if message != self.said:
            say(f"{self.run.camera.name}: {message}.")
        self.said = message

"""Watching RTSP streams, each on a thread that reconnects for as long as it must."""

import itertools
import math
import queue
import signal
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import av

from calfnet.data.video.demuxer import Demuxer, Group
from calfnet.data.video.files import with_video
from calfnet.errors import CalfnetError
from calfnet.monitor import spans
from calfnet.monitor.behaviour.zones import Polygon
from calfnet.monitor.footage.logins import Login, LoginRefusedError
from calfnet.monitor.footage.scanner import Scanner
from calfnet.monitor.footage.sources import Stream
from calfnet.monitor.footage.watch import Watch
from calfnet.monitor.records import Alert, Findings, Recording
from calfnet.monitor.settings import Study
from calfnet.monitor.spans import Span
from calfnet.monitor.storage.database import ResultsDatabase
from calfnet.progress import say

LONGEST_PAUSE = 30.0
LONGEST_GROUP = 180.0
"""Seconds without a keyframe, past which a stream is connected anew."""
MOST_DRIFT = 10.0
"""Seconds between a stream's clock and this machine's, past which it is connected anew."""
MOST_WAITING = 40
"""Groups. Past it they are dropped, since a slow reader would lose packets without knowing."""
STORE_SECONDS = 5.0
"""Findings are handed over this often, and at once if they hold an event."""


def watch_streams(
    streams: Sequence[Stream],
    database: ResultsDatabase,
    study: Study,
    seconds: float | None,
    alert: Callable[[Alert], None] | None = None,
) -> Iterator[list[Findings]]:
    """What was found in each second, until the time is up, a signal comes or all are refused."""
    scanner, stop = Scanner(study), threading.Event()
    found: queue.SimpleQueue[Findings] = queue.SimpleQueue()
    logins: dict[str, Login] = defaultdict(Login)
    deadline = time.monotonic() + (seconds or math.inf)
    with _stopped_by_signals(stop), ThreadPoolExecutor(len(streams)) as pool:
        try:
            followers = []
            for stream in streams:
                camera = database.camera(stream.key, stream.name, dated=True)
                now, identity = time.time(), uuid.uuid4().hex
                follower = _Follower(
                    stream=stream,
                    login=logins[stream.login],
                    run=Recording(identity=identity, camera=camera, path="", start=now, end=now),
                    seen=database.observed(camera, since=now - LONGEST_GROUP),
                    polygons=database.zones.get(camera.name, []),
                    scanner=scanner,
                    stop=stop,
                    found=found,
                    alert=alert,
                )
                followers.append(pool.submit(follower.follow))
            while not (all(follower.done() for follower in followers) and found.empty()):
                if time.monotonic() >= deadline or any(
                    f.done() and f.exception() for f in followers
                ):
                    stop.set()
                time.sleep(0.1 if stop.is_set() else min(1, max(0, deadline - time.monotonic())))
                yield [found.get() for _ in range(found.qsize())]
        finally:
            stop.set()
    if all(refusals := [ended.result() for ended in followers]):
        raise LoginRefusedError(f"{streams[0].name}: {refusals[0]}.")


@contextmanager
def _stopped_by_signals(stop: threading.Event) -> Iterator[None]:
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(
                    signal.signal, number, signal.signal(number, lambda *_: stop.set())
                )
        yield


@dataclass(kw_only=True)
class _Follower:
    stream: Stream
    login: Login
    run: Recording
    """Covers every connection, so that an outage at either end is unobserved time too."""
    seen: list[Span]
    polygons: list[Polygon]
    scanner: Scanner
    stop: threading.Event
    found: queue.SimpleQueue[Findings]
    alert: Callable[[Alert], None] | None
    said: str = ""

    def follow(self) -> str:
        """Gives the camera's refusal, if that is what ended it."""
        pause, cause = 1.0, ""
        while not self.stop.is_set():
            began = time.monotonic()
            try:
                cause = self._connection()
            except LoginRefusedError as refusal:
                self._say(f"unobserved: {refusal}")
                self._hand_over(Findings(self.run), str(refusal))
                return str(refusal)
            if cause:
                self._say(f"unobserved, and trying again: {cause}")
            self._hand_over(Findings(self.run), cause)
            pause = 1.0 if time.monotonic() - began > LONGEST_PAUSE else pause
            self.stop.wait(pause)
            pause = min(1.5 * pause, LONGEST_PAUSE)
        if cause:
            self._hand_over(Findings(self.run), cause)
        return ""

    def _connection(self) -> str:
        """Watch until the stream ends, and give the cause. No message may quote the address."""
        try:
            if not (opened := self.login.connect(self.stream.url, self.stop)):
                return ""
            container = with_video(opened, "the stream")
        except av.FFmpegError as error:
            return f"no connection: {error.strerror}"
        except LoginRefusedError:
            raise
        except CalfnetError as error:
            return str(error).rstrip(".")
        keyframe_at, cause = time.monotonic(), "the stream ended"

        def going_on() -> bool:
            return not self.stop.is_set() and time.monotonic() - keyframe_at < LONGEST_GROUP

        every = self.scanner.study.settings.every
        demuxer = Demuxer(container, every, going_on)
        with container:
            # Sparse sampling is for speed, and keyframes alone are cheaper than prompt frames.
            origin, groups = _clocked(demuxer.groups(promptly=every < 1))
            recording = replace(self.run, start=origin, end=origin)
            stored_at, dark = -math.inf, 0.0
            with Watch(
                recording, demuxer, self.scanner, self.seen, self.polygons, self.alert
            ) as watch:
                for group in groups:
                    now, drift = time.monotonic(), time.time() - group.end - origin
                    keyframe_at = now if group.is_whole else keyframe_at
                    if stored_at < 0:
                        self._say("connected")
                    if watch.catch_up(math.inf) < MOST_WAITING:
                        watch.add(group)
                        watch.catch_up(math.inf, patience=min(every, 1) / 2)
                    else:
                        self._say("this machine is too slow, so some time is unobserved")
                    if watch.has_events or now > stored_at + STORE_SECONDS:
                        fault = "it is too dark to see" if watch.dark > dark else ""
                        self._hand_over(watch.findings(), fault)
                        stored_at, dark = now, watch.dark
                    if abs(drift) > MOST_DRIFT:
                        cause = "its clock has left this machine's"
                        break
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


def _clocked(groups: Iterator[Group]) -> tuple[float, Iterator[Group]]:
    """When the stream began, on this machine's clock, and all its groups.

    What was buffered while connecting comes at once, and says nothing about the time.
    """
    first: list[Group] = []
    origin = time.time()
    for group in groups:
        before, origin = origin, min(origin, time.time() - group.end)
        first.append(group)
        if len(first) > 1 and before - origin < (group.end - first[-2].end) / 2:
            break
    return origin, itertools.chain(first, groups)

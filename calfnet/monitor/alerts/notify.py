"""Messages with a picture, through Apprise. Their addresses are secrets, so nothing quotes them."""

import logging
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from calfnet.errors import CalfnetError
from calfnet.monitor.clock import camera_title, time_text
from calfnet.monitor.records import Alert, Camera, Event, Findings
from calfnet.monitor.reports.pictures import jpeg
from calfnet.progress import say

FIRST_RETRY, LONGEST_RETRY, STALE = 2.0, 300.0, 3600.0
"""Seconds: between tries of a message that is not taken, and until it is given up."""
LAST_WAIT = 20.0
"""Seconds that the end of a run waits for its messages."""
LISTED = 10


class Alerts(NamedTuple):
    urls: Sequence[str]
    cooldown: float = 60.0
    """Seconds after a message about a mount, in which that camera sends no other."""
    down_after: float = 600.0


class Message(NamedTuple):
    title: str
    text: str
    picture: bytes
    made_at: float


class Notifier:
    """Each address has a thread, so that a slow one holds up neither a camera nor another."""

    def __init__(self, alerts: Alerts) -> None:
        self._alerts, self._lock = alerts, threading.Lock()
        self._senders = [_Sender(url, number) for number, url in enumerate(alerts.urls, 1)]
        self._sent_for: dict[Camera, float] = {}
        self._held_back: Counter[Camera] = Counter()
        self._seen_at: dict[Camera, float] = {}
        self._faults: dict[Camera, str] = {}
        self._down: set[Camera] = set()

    def mount(self, alert: Alert) -> None:
        """From a live camera's thread."""
        camera = alert.camera
        with self._lock:
            if abs(alert.start - self._sent_for.get(camera, -math.inf)) < self._alerts.cooldown:
                self._held_back[camera] += 1
                return
            self._sent_for[camera], others = alert.start, self._held_back.pop(camera, 0)
        text = f"At {time_text(camera, alert.start)[:-2]}, with a score of {alert.confidence:.2f}."
        text += f" {others} more since the last message." * bool(others)
        self._send(f"Possible mounting: {camera_title(camera)}", text, jpeg(alert.picture, 85))

    def archive(self, events: Sequence[tuple[Camera, Event]], out: Path) -> None:
        """One message for all that a run over files has found, with the surest mount's picture."""
        if not events:
            return
        latest = sorted(events, key=lambda pair: -pair[1].start)[:LISTED]
        lines = [f"{camera_title(c)} at {time_text(c, event.start)[:-2]}" for c, event in latest]
        lines += [f"and {len(events) - LISTED} more"] * (len(events) > LISTED)
        snapshot = out / max((event for _, event in events), key=lambda e: e.confidence).snapshot
        title = f"Possible mounts in the new recordings: {len(events)}"
        self._send(title, "\n".join(lines), snapshot.read_bytes() if snapshot.is_file() else b"")

    def expect(self, cameras: Sequence[Camera]) -> None:
        self._seen_at = dict.fromkeys(cameras, time.time())

    def follow(self, found: Sequence[Findings], is_last: bool = False) -> None:
        """Tell once of the cameras that have been unobserved for long, and once of their return."""
        for findings in found:
            camera = findings.recording.camera
            self._faults[camera] = "; ".join(findings.recording.faults)
            if findings.observed and camera in self._seen_at:
                self._seen_at[camera] = time.time()
        since = math.inf if is_last else time.time() - self._alerts.down_after
        down = {camera for camera, seen_at in self._seen_at.items() if seen_at < since}
        if gone := sorted(down - self._down):
            lines = (
                f"{camera_title(c)}, since {time_text(c, self._seen_at[c])[:-2]}: "
                f"{self._faults.get(c) or 'it gives no usable picture'}."
                for c in gone
            )
            self._send(f"Camera down: {', '.join(c.name for c in gone)}", "\n".join(lines))
        if back := sorted(self._down - down):
            self._send(f"Camera back: {', '.join(c.name for c in back)}", "It is watched again.")
        self._down = down

    def _send(self, title: str, text: str, picture: bytes = b"") -> None:
        for sender in self._senders:
            sender.messages.put(Message(title, text, picture, time.monotonic()))

    def close(self) -> None:
        for sender in self._senders:
            sender.closing.set()
            sender.messages.put(None)
        deadline = time.monotonic() + LAST_WAIT
        for sender in self._senders:
            sender.thread.join(max(0, deadline - time.monotonic()))


class _Sender:
    def __init__(self, url: str, number: int) -> None:
        import apprise

        logging.getLogger("apprise").propagate = False  # Its records may hold the address.
        self._apprise, self._name = apprise.Apprise(), f"address {number} of --notify"
        if not self._apprise.add(url):
            raise CalfnetError(
                f"{self._name} is none that Apprise knows, such as ntfys://ntfy.sh/TOPIC or "
                "tgram://TOKEN/CHAT."
            )
        self.messages: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self.closing = threading.Event()
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def _work(self) -> None:
        while message := self.messages.get():
            pause = FIRST_RETRY
            while time.monotonic() < message.made_at + STALE and not self._taken(message):
                if self.closing.is_set():
                    say(f"Note: {self._name} did not take the message {message.title!r}.")
                    break
                if pause == FIRST_RETRY:
                    say(
                        f"Note: {self._name} did not take a message. It is tried again for an hour."
                    )
                self.closing.wait(pause)
                pause = min(2 * pause, LONGEST_RETRY)

    def _taken(self, message: Message) -> bool:
        from apprise.attachment.memory import AttachMemory

        options: dict[str, Any] = {"body_format": "text"}
        if message.picture:
            options["attach"] = AttachMemory(message.picture, "mount.jpg", "image/jpeg")
        return bool(self._apprise.notify(message.text, message.title, **options))

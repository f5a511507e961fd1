"""Messages that wait on disk, in order, for as long as their receiver is away."""

import atexit
import json
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from calfnet.progress import say

RETRY_SECONDS = 2
PARTING_SECONDS = 20
# A message that was set aside is offered again at this interval, and for this long.
ASIDE_SECONDS, ASIDE_DAYS = 30, 30


class Outbox:
    """Delivers each message at once while that works, and from a thread while it does not.

    `deliver` takes a message and its attached file or folder, and raises to be called again later.
    `probe` raises if the receiver would take no message at all. One that fails while the receiver
    takes others is set aside, and holds nothing up. What one process leaves undelivered, the next
    that opens the folder delivers.
    """

    def __init__(
        self,
        folder: Path,
        receiver: str,
        deliver: Callable[[dict[str, Any], Path | None], None],
        probe: Callable[[], None],
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._receiver, self._deliver, self._probe = folder, receiver, deliver, probe
        self._delivering = FileLock(folder / "lock")
        self._state = threading.Lock()
        self._in_touch = threading.Event()
        self._in_touch.set()
        self._offered_at = -float("inf")
        atexit.register(self._part)

    def post(self, message: dict[str, Any], attachment: Path | None = None) -> None:
        draft = self._folder / uuid.uuid4().hex
        (draft / "attached").mkdir(parents=True)
        (draft / "message.json").write_text(json.dumps(message))
        if attachment:
            copy = shutil.copytree if attachment.is_dir() else shutil.copyfile
            copy(attachment, draft / "attached" / attachment.name)
        draft.rename(self._folder / f"{time.time_ns()}-{draft.name}.ready")
        self.send()

    def send(self) -> None:
        """Deliver what waits, unless the thread is already trying to."""
        with self._state:
            if self._in_touch.is_set() and (error := self._drain()):
                say(f"{self._receiver} is not taking records, which wait on disk. {error}")
                self._in_touch.clear()
                threading.Thread(target=self._retry, daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Whether everything was delivered, or set aside, within `seconds`."""
        return self._in_touch.wait(seconds)

    def _waiting(self, state: str = "ready") -> list[Path]:
        return sorted(self._folder.glob(f"*.{state}"))

    def _drain(self) -> Exception | None:
        """Deliver in order, and return the error of a message that has to wait."""
        with self._delivering:
            if time.monotonic() > self._offered_at + ASIDE_SECONDS:
                for entry in self._waiting("aside"):
                    is_old = entry.stat().st_mtime < time.time() - ASIDE_DAYS * 86400
                    if self._attempt(entry) and is_old:
                        shutil.rmtree(entry)
                self._offered_at = time.monotonic()
            for entry in self._waiting():
                if not (error := self._attempt(entry)):
                    continue
                try:
                    self._probe()
                except Exception:
                    return error
                if error := self._attempt(entry):  # The receiver may have only just come back.
                    say(f"{self._receiver} refused a record, which is kept aside. {error}")
                    entry.rename(entry.with_suffix(".aside"))
        return None

    def _attempt(self, entry: Path) -> Exception | None:
        try:
            message = json.loads((entry / "message.json").read_text())
            self._deliver(message, next((entry / "attached").iterdir(), None))
        except Exception as error:
            return error
        shutil.rmtree(entry.rename(entry.with_suffix(".sent")))
        return None

    def _retry(self) -> None:
        while not self._in_touch.is_set():
            time.sleep(RETRY_SECONDS)
            self._drain()
            with self._state:
                if not self._waiting():
                    say(f"{self._receiver} has caught up.")
                    self._in_touch.set()
                    return

    def _part(self) -> None:
        if self._folder.exists() and not self.wait(PARTING_SECONDS):
            say(
                f"{len(self._waiting())} records for {self._receiver} remain in {self._folder}. "
                "The next calfnet command here that uses it sends them."
            )

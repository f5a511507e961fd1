"""Messages that wait on disk, in order, for as long as their receiver is away."""

import atexit
import json
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from calfnet.progress import say

RETRY_SECONDS = 2
PARTING_SECONDS = 20


class Outbox:
    """Delivers each message at once while that works, and from a thread while it does not.

    `deliver` takes a message and its attached file, and raises to be called again later. What
    one process leaves undelivered, the next that opens the folder delivers.
    """

    def __init__(
        self, folder: Path, receiver: str, deliver: Callable[[dict[str, Any], Path | None], None]
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._receiver = receiver
        self._deliver = deliver
        self._delivering = FileLock(folder / "lock")
        self._state = threading.Lock()
        self._in_touch = threading.Event()
        self._in_touch.set()
        self._sender: ThreadPoolExecutor | None = None
        atexit.register(self._part)

    def post(self, message: dict[str, Any], attachment: Path | None = None) -> None:
        draft = self._folder / uuid.uuid4().hex
        (draft / "attached").mkdir(parents=True)
        (draft / "message.json").write_text(json.dumps(message))
        if attachment:
            shutil.copyfile(attachment, draft / "attached" / attachment.name)
        draft.rename(self._folder / f"{time.time_ns()}-{draft.name}.ready")
        if self._sender:
            self._sender.submit(self.send)
        else:
            self.send()

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Posting waits for no delivery inside the block. Its end does."""
        with ThreadPoolExecutor(1) as self._sender:
            try:
                yield
            finally:
                self._sender = None

    def send(self) -> None:
        """Deliver what waits, unless the thread is already trying to."""
        with self._state:
            if self._in_touch.is_set() and (error := self._drain()):
                say(f"{self._receiver} is not taking records, which wait on disk. {error}")
                self._in_touch.clear()
                threading.Thread(target=self._retry, daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Whether everything was delivered within `seconds`."""
        return self._in_touch.wait(seconds)

    def _waiting(self) -> list[Path]:
        return sorted(self._folder.glob("*.ready"))

    def _drain(self) -> Exception | None:
        """Deliver in order, and return the error of a message that has to wait."""
        failure = None
        with self._delivering:
            for entry in self._waiting():
                attachment = next((entry / "attached").iterdir(), None)
                try:
                    self._deliver(json.loads((entry / "message.json").read_text()), attachment)
                except Exception as error:
                    failure = error
                    if attachment is None:  # A full artifact store must not hold up the rest.
                        break
                else:
                    shutil.rmtree(entry.rename(entry.with_suffix(".sent")))
        return failure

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

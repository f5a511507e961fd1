"""Connecting to a recorder without being locked out, as most do after five wrong passwords."""

import math
import threading
import time

import av

from calfnet.errors import CalfnetError

TIMEOUT = 10.0
MOST_REFUSALS = 2
"""In a row. One may come from a channel that the user has no right to."""
PROVEN_SECONDS = 30.0
REFUSED = (
    "the user name or password was refused (401 or 403). It is not tried again, since that would "
    "lock this machine out: correct it, and start again"
)


class LoginRefusedError(CalfnetError):
    pass


class Login:
    """One user's at one host. Its streams connect in turn, until one has shown that it works."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._proven_at, self._refusals = -math.inf, 0

    def connect(self, url: str, stop: threading.Event) -> av.container.InputContainer | None:
        """None if it was stopped before its turn."""
        with self._turn:
            if self._refusals >= MOST_REFUSALS:
                raise LoginRefusedError(REFUSED)
            if stop.is_set():
                return None
            if time.monotonic() > self._proven_at + PROVEN_SECONDS:
                return self._open(url)
        return self._open(url)

    def _open(self, url: str) -> av.container.InputContainer:
        options = {"rtsp_transport": "tcp"}
        try:
            container = av.open(url, options=options, timeout=TIMEOUT)
        except (av.error.HTTPUnauthorizedError, av.error.HTTPForbiddenError):
            self._refusals += 1
            raise LoginRefusedError(REFUSED) from None
        self._proven_at, self._refusals = time.monotonic(), 0
        return container

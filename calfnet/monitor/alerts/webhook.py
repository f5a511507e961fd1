"""A POST for each mounting event. One that is not taken stays due, across restarts too."""

import time
from pathlib import Path

from calfnet.errors import CalfnetError
from calfnet.monitor.clock import time_text
from calfnet.monitor.records import Camera, Event
from calfnet.monitor.storage.database import ResultsDatabase
from calfnet.progress import say

TIMEOUT = 10
RETRY_SECONDS = 60


class Webhook:
    """Its address often holds a token, so no message quotes it."""

    def __init__(self, url: str) -> None:
        import requests  # It is slow to load, and most runs have no webhook.

        try:
            requests.Session().get_adapter(requests.Request("POST", url).prepare().url or "")
        except requests.RequestException:
            raise CalfnetError("--webhook must be an http:// or https:// address.") from None
        self._url, self._retry_at = url, 0.0

    def deliver(self, database: ResultsDatabase, last_chance: bool = False) -> None:
        if time.monotonic() < self._retry_at and not last_chance:
            return
        for camera in database.cameras():
            for event in database.due_events(camera):
                if failure := self._post(database.out, camera, event):
                    say(f"Note: the webhook {failure}. Its events are kept, and sent later.")
                    self._retry_at = time.monotonic() + RETRY_SECONDS
                    return
                database.delivered(camera, event)

    def _post(self, out: Path, camera: Camera, event: Event) -> str:
        import requests

        start = time_text(camera, event.start)
        body: dict[str, str | float] = {
            "id": Path(event.snapshot).stem,
            "text": f"Possible mounting on {camera.name} at {start[:-2]}",
            "camera": camera.name,
            "start": start,
            "end": time_text(camera, event.end),
            "confidence": round(event.confidence, 3),
            "snapshot": str(out / event.snapshot),
            "clip": str(out / event.clip),
        }
        try:
            answer = requests.post(self._url, json=body, timeout=TIMEOUT, allow_redirects=False)
        except requests.RequestException as error:
            return f"was not reached ({type(error).__name__})"
        return f"answered {answer.status_code}" if answer.status_code >= 300 else ""

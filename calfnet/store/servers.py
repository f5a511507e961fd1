"""The record of each server that `calfnet up` started, through which other commands find it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import psutil

from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.files import replacing

FORMAT = 1
ServerName = Literal["mlflow", "ray", "s3"]


def services_folder() -> Path:
    """Records, keys, logs and SeaweedFS's data. Only the owner may enter it."""
    folder = home() / "services"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@dataclass(frozen=True, kw_only=True)
class Server:
    name: ServerName
    url: str
    pid: int
    token: str
    """In the environment of the server's processes, which tells them from a reused id."""
    details: dict[str, str] = field(default_factory=dict, repr=False)
    """What a client needs beside the URL, such as keys."""

    def owns(self, process: psutil.Process) -> bool:
        try:
            return process.environ().get("CALFNET_SERVER") == self.token
        except psutil.Error:
            return False

    def is_running(self) -> bool:
        try:
            return self.owns(psutil.Process(self.pid))
        except psutil.NoSuchProcess:
            return False

    def save(self) -> None:
        with replacing(services_folder() / f"{self.name}.json") as draft:
            draft.write_text(json.dumps({"format": FORMAT, **asdict(self)}))

    def forget(self) -> None:
        (services_folder() / f"{self.name}.json").unlink(missing_ok=True)


def recorded_server(name: ServerName) -> Server | None:
    """The server that `calfnet up` started and `calfnet down` has not ended. It may have died."""
    path = home() / "services" / f"{name}.json"
    if not path.exists():
        return None
    record = json.loads(path.read_text())
    if record.pop("format") != FORMAT:
        raise CalfnetError(f"{path} is from another version of calfnet: run its `calfnet down`.")
    return Server(**record)


def running_server(name: ServerName) -> Server | None:
    server = recorded_server(name)
    return server if server and server.is_running() else None

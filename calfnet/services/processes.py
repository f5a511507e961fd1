"""Starting a server that outlives the command, and ending all of its processes and no other."""

import os
import secrets
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from calfnet.errors import CalfnetError
from calfnet.store.servers import Server, ServerName, services_folder

LOOPBACK = "127.0.0.1"
START_SECONDS = 180


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How to start a server, and how to tell that it serves."""

    name: ServerName
    url: str
    command: Sequence[str]
    is_ready: Callable[[Server], bool]
    variables: Mapping[str, str] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)
    folder: Path | None = None


def free_ports(*wanted: int) -> list[int]:
    """Distinct loopback ports: each as wanted if it is free, else (and for 0) any free one."""
    with ExitStack() as sockets:
        ports = []
        for port in wanted:
            try:
                listener = socket.create_server((LOOPBACK, port))
            except OSError:
                listener = socket.create_server((LOOPBACK, 0))
            ports.append(sockets.enter_context(listener).getsockname()[1])
        return ports


def start(*launches: Launch) -> list[Server]:
    """Start servers side by side and wait until all serve. If one fails, none is left."""
    servers = []
    try:
        for launch in launches:
            servers.append(_spawn(launch))
        for launch, server in zip(launches, servers, strict=True):
            _await(launch, server)
    except BaseException:
        for server in servers:
            stop(server)
        raise
    return servers


def stop(server: Server, grace_seconds: float = 6) -> None:
    """Ask the server to end, then kill what remains of it, orphans included."""
    # SeaweedFS closes its volumes at once, then waits 25 s for connections of its own.
    if server.is_running():
        with suppress(psutil.NoSuchProcess):
            psutil.Process(server.pid).terminate()
    deadline = time.monotonic() + grace_seconds
    while server.is_running() and time.monotonic() < deadline:
        time.sleep(0.1)
    while remaining := list(filter(server.owns, psutil.process_iter())):
        for process in remaining:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.1)
    server.forget()


def _log(name: ServerName) -> Path:
    return services_folder() / f"{name}.log"


def _spawn(launch: Launch) -> Server:
    token = secrets.token_hex(16)
    with _log(launch.name).open("wb") as log:
        process = subprocess.Popen(
            launch.command,
            env={**os.environ, **launch.variables, "CALFNET_SERVER": token},
            cwd=launch.folder or services_folder(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    server = Server(
        name=launch.name, url=launch.url, pid=process.pid, token=token, details=launch.details
    )
    server.save()
    return server


def _await(launch: Launch, server: Server) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not launch.is_ready(server):
        time.sleep(0.2)
        if not server.is_running() or time.monotonic() > deadline:
            log = _log(server.name)
            ending = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
            raise CalfnetError(f"The {server.name} server did not start. {log} ends:\n{ending}")

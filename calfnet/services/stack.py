"""The local servers together."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from filelock import FileLock

from calfnet.progress import say
from calfnet.services.mlflow_server import mlflow_launch
from calfnet.services.processes import Launch, start, stop
from calfnet.services.ray_head import ray_launch, withdraw
from calfnet.services.seaweed import seaweed_launch
from calfnet.store.servers import (
    Server,
    ServerName,
    recorded_server,
    running_server,
    services_folder,
)

LAUNCHES: dict[ServerName, Callable[[], Launch]] = {
    "s3": seaweed_launch,
    "mlflow": mlflow_launch,
    "ray": ray_launch,
}


def bring_up(names: Sequence[ServerName]) -> dict[ServerName, Server]:
    """Start those of `names` that do not run, and any server that died. Returns all that run."""
    with FileLock(services_folder() / "lock"):
        wanted = [name for name in LAUNCHES if name in names or recorded_server(name)]
        absent = [name for name in wanted if not running_server(name)]
        _end(absent)
        launches = [LAUNCHES[name]() for name in absent]
        if launches:
            say(f"Starting {', '.join(absent)}. Logs are in {services_folder()}.")
        start(*launches)
        return {name: server for name in wanted if (server := recorded_server(name))}


def bring_down() -> list[ServerName]:
    """End the servers of this home, and keep their data. Returns their names."""
    with FileLock(services_folder() / "lock"):
        # Jobs end before the servers that they write to.
        return _end(["ray"]) + _end(["mlflow", "s3"])


def _end(names: Sequence[ServerName]) -> list[ServerName]:
    servers = [server for name in names if (server := recorded_server(name))]
    for server in servers:
        say(f"Stopping {server.name}.")
        if server.name == "ray":
            withdraw(server)
    with ThreadPoolExecutor() as threads:
        list(threads.map(stop, servers))
    return [server.name for server in servers]

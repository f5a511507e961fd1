"""A Ray head on loopback that `ray job submit` finds by itself. This module is its process."""

import os
import signal
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import psutil

from calfnet.environment import home
from calfnet.services.cluster import address_file, start_local_ray
from calfnet.services.processes import LOOPBACK, Launch, free_ports
from calfnet.store.servers import Server, recorded_server
from calfnet.threads import JOB_VARIABLE

JOB_SECONDS = 20


def ray_launch() -> Launch:
    """Jobs run in this folder, with this Python and this shell's variables."""
    port, dashboard_port = free_ports(6379, 8265)
    return Launch(
        name="ray",
        url=f"http://{LOOPBACK}:{dashboard_port}",
        command=[sys.executable, "-P", "-m", __name__, str(dashboard_port)],
        variables={
            "CALFNET_HOME": str(home()),
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
            "RAY_GCS_SERVER_PORT": str(port),
        },
        details={
            "address": f"{LOOPBACK}:{port}",
            "address_file": str(address_file()),
            # The `ray` command would swap a plain 127.0.0.1 for the machine's outside address.
            "announcement": f"[::ffff:{LOOPBACK}]:{port}",
            "folder": str(Path.cwd()),
        },
        is_ready=_is_announced,
        folder=Path.cwd(),
    )


def withdraw(head: Server) -> None:
    """Stop the `ray` command from looking for this head, and let its jobs close their runs."""
    if _is_announced(head):
        Path(head.details["address_file"]).unlink()
    drivers = []
    for process in filter(head.owns, psutil.process_iter()):
        with suppress(psutil.Error):
            # Ray kills a job at once if the shell around it ends.
            if JOB_VARIABLE in process.environ() and process.name() != "sh":
                process.terminate()
                drivers.append(process)
    psutil.wait_procs(drivers, JOB_SECONDS)


def _is_announced(head: Server) -> bool:
    path = Path(head.details["address_file"])
    return path.exists() and path.read_text() == head.details["announcement"]


if __name__ == "__main__":
    start_local_ray(dashboard_port=int(sys.argv[1]), log_to_driver=False)
    if record := recorded_server("ray"):
        address_file().write_text(record.details["announcement"])
    while True:
        signal.pause()

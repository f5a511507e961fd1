"""MLflow's server and UI on loopback, over the embedded mode's database."""

import sys

import requests

from calfnet.services.processes import LOOPBACK, Launch, free_ports
from calfnet.store.servers import Server
from calfnet.store.tracking import local_database, local_folder


def mlflow_launch(port: int = 5000) -> Launch:
    (port,) = free_ports(port)
    local_folder().mkdir(parents=True, exist_ok=True)
    return Launch(
        name="mlflow",
        url=f"http://{LOOPBACK}:{port}",
        command=[
            *(sys.executable, "-m", "mlflow", "server", "--workers=1"),
            f"--host={LOOPBACK}",
            f"--port={port}",
            f"--backend-store-uri={local_database()}",
            f"--artifacts-destination={local_folder() / 'artifacts'}",
        ],
        variables={
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # nine processes that nothing here uses
            "MLFLOW_MODEL_CATALOG_URI": "",  # a download of language models' prices
            # Its assistant would run commands as this user for anyone on the machine.
            "MLFLOW_ENABLE_ASSISTANT_SANDBOX": "true",
        },
        is_ready=_is_healthy,
    )


def _is_healthy(server: Server) -> bool:
    try:
        return requests.get(f"{server.url}/health", timeout=5).ok
    except requests.RequestException:
        return False

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from calfnet.cli import main
from calfnet.services.processes import free_ports

pytestmark = pytest.mark.slow


def faults(printed):
    checks = json.loads(printed)["checks"]
    return {check["part"]: check["detail"] for check in checks if not check["ok"]}


def test_each_fault_of_the_driver_is_named(monkeypatch):
    monkeypatch.setenv("CALFNET_STORE", "s3://barn")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_ports(0)[0]}")
    done = CliRunner().invoke(main, ["doctor", "--json"])
    assert done.exit_code == 1
    assert "No credentials" in faults(done.stdout)["store"]
    assert "Connection refused" in faults(done.stdout)["MLflow"]


def doctor_after(statement, **variables):
    script = f"from calfnet.cli import main\n{statement}\nmain(['doctor', '--json'])"
    command = [sys.executable, "-c", script]
    return faults(subprocess.run(command, env=os.environ | variables, stdout=-1).stdout)


def test_an_absent_cluster_is_reported_and_not_replaced(mlflow_database):
    found = doctor_after("", RAY_ADDRESS=f"127.0.0.1:{free_ports(0)[0]}")
    assert list(found) == ["Ray"]
    assert "Cannot join the Ray cluster" in found["Ray"]


def test_a_gpu_that_pytorch_cannot_use_is_found_from_a_worker(mlflow_database):
    start = "from calfnet.services.cluster import start_local_ray; start_local_ray(num_gpus=64)"
    found = doctor_after(start)
    assert list(found) == ["GPUs"]
    assert "Ray offers 64 GPUs that PyTorch cannot use" in found["GPUs"]

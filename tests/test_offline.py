"""A user's commands from a clean environment, while the network watches for what leaves.

Ultralytics turns its telemetry off under pytest, so all of this runs in subprocesses.
The tests tell one story, in order, because the servers take long to start.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests

from calfnet.models.weights import save_detector
from calfnet.store.datasets import import_dataset
from calfnet.store.objects import open_store
from calfnet.store.servers import recorded_server
from calfnet.store.tracking import connect_tracking
from tests.isolation import OUTSIDE, watching
from tests.waiting import until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
SCRIPTS = Path(sys.executable).parent
WORK = """#!/usr/bin/env python
import json, sys, time
from pathlib import Path

import ray

from calfnet.services.cluster import connect_ray
from calfnet.store.objects import open_store
from calfnet.store.tracking import connect_tracking

@ray.remote
def in_worker(name):
    open_store().write(name, b"kept")
    return open_store().uri

connect_ray()
tracker = connect_tracking()
run = tracker.open_run("calfnet", sys.argv[1], sys.argv[1])
run.log_file(Path(__file__))
found = {
    "ray": ray.get_runtime_context().gcs_address,
    "store": ray.get(in_worker.remote(sys.argv[1])),
    "mlflow": tracker.uri,
    "run": run.id,
}
try:
    Path(sys.argv[1]).write_text(json.dumps(found))
    time.sleep(600 * (sys.argv[1] == "endless"))
finally:
    run.finish()
"""


class Shell:
    """A shell with only HOME and the system's PATH, in a folder that holds a job."""

    def __init__(self, folder, attempts):
        self.folder, self.attempts = folder, attempts
        self.variables = {
            "HOME": str(folder),
            "RAY_TMPDIR": str(folder),
            "PATH": os.pathsep.join(set(os.get_exec_path()) - {str(SCRIPTS)}),
        }
        (folder / "work.py").write_text(WORK)
        (folder / "work.py").chmod(0o755)

    def __call__(self, program, *arguments, fails=False, folder=None, **variables):
        done = subprocess.run(
            [SCRIPTS / program, *arguments],
            cwd=folder or self.folder,
            env=self.variables | variables,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert (done.returncode != 0) == fails, done.stdout + done.stderr
        assert not (attempts := self.attempts()), f"{program} reached out: {sorted(attempts)}"
        return done.stderr if fails else done.stdout

    def json(self, *arguments):
        return json.loads(self("calfnet", *arguments, "--json"))

    def result(self, name):
        return json.loads((self.folder / name).read_text())

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(self.folder):
                    found.append(process)
        return found


@pytest.fixture(scope="module")
def shell(isolated):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, watching() as attempts:
        shell = Shell(Path(folder), attempts)
        yield shell
        shell("calfnet", "down")


@pytest.fixture(scope="module")
def embedded(shell):
    shell("python", "work.py", "embedded")
    return shell.result("embedded")


@pytest.fixture(scope="module")
def servers(weed, shell, embedded):
    return shell.json("up", "--s3")


@pytest.fixture(scope="module")
def job(shell, servers):
    log = shell("ray", "job", "submit", "--", "./work.py", "job")
    return shell.result("job") | {"log": log}


@pytest.fixture
def calfnet_home(shell, monkeypatch):
    monkeypatch.setenv("CALFNET_HOME", str(shell.folder / ".calfnet"))
    return shell.folder / ".calfnet"


def test_the_watch_sees_connections_and_lookups(shell):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((OUTSIDE, 80))
    with pytest.raises(socket.gaierror):
        socket.getaddrinfo("watched.invalid", 80)
    attempts = shell.attempts()
    assert (OUTSIDE, 80, b"") in attempts
    assert any(b"watched" in name for _, _, name in attempts)


def test_with_no_servers_everything_is_embedded(shell, embedded, calfnet_home):
    assert embedded["ray"].startswith("127.0.0.1:")
    assert embedded["store"] == str(calfnet_home / "store")
    assert embedded["mlflow"].startswith(f"sqlite:///{calfnet_home}")
    assert not (shell.folder / ".config").exists()


def test_missing_aws_credentials_are_not_sought_from_the_cloud(shell):
    error = shell("calfnet", "data", "list", fails=True, CALFNET_STORE="s3://barn")
    assert "AWS_EC2_METADATA_DISABLED=false" in error


def test_a_job_and_its_workers_find_the_servers(shell, servers, job):
    assert (job["store"], job["mlflow"]) == (servers["store"], servers["mlflow"])
    assert job["store"].startswith("s3://")
    assert job["ray"] in recorded_server("ray").details.values()


def test_a_sweep_runs_as_a_job_and_its_best_is_promoted(shell, servers, pen_folder, tiny_sweep):
    shutil.copytree(ROOT / "jobs", shell.folder / "jobs")
    (shell.folder / "barn").mkdir()  # Ray started beside another folder of that name.
    job = ["jobs/prune_sweep.py", "--data", "barn/", *tiny_sweep]
    log = shell("ray", "job", "submit", "--", *job, folder=pen_folder.parent)
    assert f"Data: {pen_folder}, with" in log
    assert shell.json("promote").items() >= {"name": "calfnet-barn", "version": 1}.items()


def test_an_int8_export_sends_no_telemetry(shell, servers, square_detector, squares):
    save_detector(square_detector, shell.folder / "squares.safetensors")
    options = ["--format=openvino", "--precision=int8", "--out=squares"]
    data = import_dataset(open_store(), squares)
    assert shell.json("export", "squares.safetensors", "--data", data, *options)["map50"] > 0.9


def test_a_second_up_starts_nothing(shell, servers):
    before = recorded_server("ray")
    assert shell.json("up") == servers
    assert shell.json("ui")["url"].startswith(f"{servers['mlflow']}/#/experiments/1/runs?")
    assert recorded_server("ray") == before


def test_the_ui_shows_what_the_embedded_mode_recorded(embedded, servers):
    query = {"run_uuid": embedded["run"], "path": "work.py"}
    assert requests.get(f"{servers['mlflow']}/get-artifact", query).text == WORK


def test_every_server_listens_on_loopback_alone(shell, job):
    listening = [c for p in shell.processes() for c in p.net_connections() if c.status == "LISTEN"]
    assert len(listening) > 10
    assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}


def test_jobs_and_objects_need_credentials(servers, job):
    submitted = requests.post(f"{servers['ray']}/api/jobs/", json={"entrypoint": "true"})
    assert submitted.status_code == 401
    assert requests.get(f"{servers['s3']}/calfnet-up/store/job").status_code == 403
    options = psutil.Process(recorded_server("s3").pid).cmdline()
    filer = next(option for option in options if option.startswith("-filer.port=")).split("=")[1]
    assert requests.get(f"http://127.0.0.1:{filer}/buckets/calfnet-up/store/job").status_code == 401


def test_the_secret_key_is_in_its_private_record_alone(shell, job, calfnet_home):
    secret = recorded_server("s3").details["aws_secret_access_key"]
    assert secret not in job["log"] + shell("ray", "job", "list")
    files = [path for path in shell.folder.rglob("*") if path.is_file()]
    holders = [path for path in files if secret.encode() in path.read_bytes()]
    assert holders == [calfnet_home / "services" / "s3.json"]
    assert holders[0].parent.stat().st_mode & 0o077 == 0


def test_a_dead_store_is_reported_and_up_brings_back_its_data(shell, servers, job):
    psutil.Process(recorded_server("s3").pid).kill()
    assert "calfnet up --s3" in shell("calfnet", "data", "list", fails=True)
    shell.json("up")
    assert open_store().read("job") == b"kept"


def test_down_ends_its_own_processes_and_no_other_and_lets_jobs_close(shell, servers):
    shell("ray", "job", "submit", "--no-wait", "--", "./work.py", "endless")
    until((shell.folder / "endless").exists)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=shell.folder) as bystander:
        assert shell.json("down") == {"stopped": ["ray", "mlflow", "s3"]}
        assert [process.pid for process in shell.processes()] == [bystander.pid]
    assert not (shell.folder / "ray" / "ray_current_cluster").exists()
    assert shell.json("down") == {"stopped": []}
    run = connect_tracking().client.get_run(shell.result("endless")["run"])
    assert run.info.status == "FINISHED"

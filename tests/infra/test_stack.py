"""compose.yaml's own commands and variables, run as processes instead of containers.

Each service gets a home and a working folder of its own, and finds the others by their names.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests
import yaml

from calfnet.services.seaweed import find_weed
from tests.isolation import OUTSIDE, watching

pytestmark = pytest.mark.stack

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
# What PostgreSQL's image does with its two variables. It refuses to run as root.
POSTGRES = """
echo "$POSTGRES_PASSWORD" > password
initdb -D db -U "$POSTGRES_USER" --pwfile=password --auth=scram-sha-256 --no-sync
echo "create database $POSTGRES_USER" | postgres --single -D db postgres
echo "host all all all scram-sha-256" >> db/pg_hba.conf
exec postgres -D db -h 0.0.0.0 -k ""
"""


def assignments(text):
    return dict(re.findall(r'^(?:export |ENV )?(\w+)="?([^"\n]*)', text, re.MULTILINE))


class Stack:
    def __init__(self, folder, attempts):
        self.folder, self.attempts, self.processes = folder, attempts, {}
        shutil.copy(ROOT / "infra" / "make_secrets.py", folder)
        subprocess.run([sys.executable, folder / "make_secrets.py"], check=True)
        self.secrets = assignments((folder / ".env").read_text())
        text = (ROOT / "infra" / "compose.yaml").read_text()
        text = re.sub(r"\$\{(\w+):[-?]([^}]*)\}", lambda m: self.secrets.get(m[1], m[2]), text)
        self.services = yaml.safe_load(text)["services"]
        names = " ".join([*self.services, os.uname().nodename])
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{OUTSIDE} {names}\n")

    def start(self, name, service=None, command=None, extra=()):
        service, home = self.services[service or name], self.folder / name
        home.mkdir()
        variables = {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "PATH": PATH,
            "PYTHONUNBUFFERED": "1",
        }
        if service["image"] == "calfnet":
            image = (ROOT / "infra" / "Dockerfile").read_text()
            variables |= assignments(image)
            (home / re.search(r"RUN touch ~/(\S+)", image)[1]).touch()
            for part in ("infra", "jobs"):
                (home / part).symlink_to(ROOT / part)
        command = command or [*service.get("entrypoint", []), *service["command"], *extra]
        command = [find_weed() if w == "weed" else w.replace("=/data", f"={home}") for w in command]
        named = f'mount --bind {self.folder}/hosts /etc/hosts && exec "$@"'
        with (home / "log").open("w") as log:
            self.processes[name] = psutil.Popen(
                ["unshare", "--mount", "sh", "-c", named, "sh", *command],
                cwd=home,
                env=variables | service["environment"],
                stdout=log,
                stderr=log,
            )

    def wait(self, name):
        joined = ["grep", "Ray runtime started", self.folder / name / "log"]
        check = self.services[name]["healthcheck"]["test"][1:] if name in self.services else joined
        deadline = time.monotonic() + 180
        while subprocess.run(check, capture_output=True).returncode:
            assert self.processes[name].poll() is None, (self.folder / name / "log").read_text()
            assert time.monotonic() < deadline
            time.sleep(0.3)

    def client(self, *command):
        """Run a command in a user's shell that has read client.env."""
        variables = {"HOME": str(self.folder), "PATH": PATH}
        variables |= assignments((self.folder / "client.env").read_text())
        done = subprocess.run(
            command, env=variables, cwd=self.folder, capture_output=True, text=True, timeout=600
        )
        assert self.attempts() == set()
        return done

    def stop(self):
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd().startswith(f"{self.folder}/"):
                    process.kill()
        for process in self.processes.values():
            process.wait()


@pytest.fixture(scope="module")
def stack(isolated):
    (initdb, *_) = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), "initdb"]
    if not shutil.which(initdb):
        pytest.skip("needs PostgreSQL's server")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, watching() as attempts:
        stack = Stack(Path(folder), lambda: {a for a in attempts() if a[0] != OUTSIDE})
        try:
            script = f"PATH={Path(shutil.which(initdb)).parent}:$PATH {POSTGRES}"
            stack.start("postgres", command=["unshare", "--map-user=1", "sh", "-ec", script])
            for name in ("s3", "bucket", "head"):
                stack.start(name)
            stack.wait("postgres")
            stack.start("mlflow")
            stack.wait("head")
            # Containers would each have their own ports and sockets.
            for name, first in {"one": 20000, "two": 21000}.items():
                ports = [f"--min-worker-port={first}", f"--max-worker-port={first + 999}"]
                extra = [*ports, "--dashboard-agent-listen-port=0", "--num-cpus=1"]
                extra.append(f"--temp-dir={folder}/{name}/ray")
                stack.start(name, "cpu-worker", extra=extra)
                stack.wait(name)
            stack.wait("mlflow")
            assert stack.processes["bucket"].wait() == 0
            yield stack
        finally:
            stack.stop()


def test_requests_without_credentials_are_refused(stack):
    job = requests.post(f"http://{OUTSIDE}:8265/api/jobs/", json={"entrypoint": "true"})
    runs = requests.get("http://127.0.0.1:5000/api/2.0/mlflow/experiments/get?experiment_id=0")
    objects = requests.get(f"http://{OUTSIDE}:8333/calfnet")
    assert [job.status_code, runs.status_code, objects.status_code] == [401, 401, 403]
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://{OUTSIDE}:8888/buckets/calfnet/")


def test_the_doctor_finds_every_node_sound(stack):
    done = stack.client("ray", "job", "submit", "--", "calfnet", "doctor", "--json")
    assert done.returncode == 0, done.stdout
    report = json.loads(re.search(r'^\{"ok".*', done.stdout, re.MULTILINE)[0])
    assert len({check["where"] for check in report["checks"]}) == 4


def test_a_sweep_spreads_over_the_workers_and_is_promoted_from_outside(
    stack, pen_folder, tiny_sweep
):
    assert stack.client("calfnet", "data", "import", pen_folder, "--name", "barn").returncode == 0
    done = stack.client(
        "ray", "job", "submit", "--", "jobs/prune_sweep.py", "--data", "barn", *tiny_sweep
    )
    assert done.returncode == 0, done.stdout
    assert all((stack.folder / name / ".calfnet/cache/images").is_dir() for name in ("one", "two"))
    promoted = stack.client("calfnet", "promote", "--json")
    assert json.loads(promoted.stdout or "{}").get("version") == 1, promoted.stderr
    shown = done.stdout + stack.client("ray", "job", "list").stdout
    shown += "".join(log.read_text() for log in stack.folder.glob("*/log"))
    assert [name for name, secret in stack.secrets.items() if secret in shown] == []


def test_secrets_are_private_and_made_once(stack):
    before = (stack.folder / ".env").read_text()
    assert stack.client("python", "make_secrets.py").returncode == 1
    assert (stack.folder / ".env").read_text() == before
    assert {(stack.folder / n).stat().st_mode & 0o777 for n in (".env", "client.env")} == {0o600}

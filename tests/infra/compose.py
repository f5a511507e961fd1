"""compose.yaml's own commands and variables, run as processes instead of containers.

Each service gets a home and a working folder of its own, and finds the others by their names.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from calfnet.services.seaweed import find_weed
from tests.isolation import OUTSIDE
from tests.waiting import until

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


WORKERS = {"one": 20000, "two": 21000}
# Ray would take a minute to give up on a silent node.
HASTE = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}


def assignments(text):
    return dict(re.findall(r'^(?:export |ENV )?(\w+)="?([^"\n]*)', text, re.MULTILINE))


class Stack:
    def __init__(self, folder, attempts):
        self.folder, self.attempts, self.processes = folder, attempts, {}
        self.commands = 0
        shutil.copy(ROOT / "infra" / "make_secrets.py", folder)
        subprocess.run([sys.executable, folder / "make_secrets.py"], check=True)
        self.secrets = assignments((folder / ".env").read_text())
        text = (ROOT / "infra" / "compose.yaml").read_text()
        text = re.sub(r"\$\{(\w+):[-?]([^}]*)\}", lambda m: self.secrets.get(m[1], m[2]), text)
        self.services = yaml.safe_load(text)["services"]
        names = " ".join([*self.services, os.uname().nodename])
        # PyTorch looks up the name of rank 0, by its address as IPv6 writes it.
        hosts = f"127.0.0.1 localhost\n{OUTSIDE} {names}\n::ffff:{OUTSIDE} member\n"
        (folder / "hosts").write_text(hosts)

    def start(self, name, service=None, command=None, extra=(), variables=None):
        """Start a service, with the files that it has left if it ran before."""
        service, home = self.services[service or name], self.folder / name
        home.mkdir(exist_ok=True)
        variables = {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "PATH": PATH,
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "CALFNET_LOGICAL_GPUS": "1",
            "RAY_worker_niceness": "0",
            **HASTE,
            **(variables or {}),
        }
        if service["image"] == "calfnet":
            image = (ROOT / "infra" / "Dockerfile").read_text()
            variables |= assignments(image)
            (home / re.search(r"RUN touch ~/(\S+)", image)[1]).touch()
            (home / "infra").mkdir(exist_ok=True)
            shutil.copy(ROOT / "infra" / "create_bucket.py", home / "infra")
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

    def start_ray(self):
        """Start those that do not run of the head and two workers, each with one logical GPU."""
        if "head" not in self.processes:
            self.start("head")
            self.wait("head")
        for name in sorted(WORKERS.keys() - self.processes.keys()):
            # Containers would each have their own ports and sockets.
            first, temporary = WORKERS[name], self.folder / name / "ray"
            ports = [f"--min-worker-port={first}", f"--max-worker-port={first + 999}"]
            extra = [*ports, "--dashboard-agent-listen-port=0", f"--temp-dir={temporary}"]
            self.start(name, "gpu-worker", extra=[*extra, "--num-cpus=2", "--num-gpus=1"])
            self.wait(name)

    def on_head(self, *command):
        """Start a driver beside the head, in a home of its own. Gives its name."""
        self.commands += 1
        name = f"driver{self.commands}"
        self.start(name, "head", list(map(str, command)), variables={"RAY_ADDRESS": "head:6379"})
        return name

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def exit_status(self, name):
        return self.processes.pop(name).wait(400)

    def processes_of(self, name):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("HOME") == str(self.folder / name):
                    found.append(process)
        return found

    def kill(self, *names):
        """As a power cut would."""
        while doomed := [process for name in names for process in self.processes_of(name)]:
            for process in doomed:
                with suppress(psutil.Error):
                    process.kill()
        for name in names:
            self.processes.pop(name).wait()

    def wait(self, name):
        joined = ["grep", "Ray runtime started", self.folder / name / "log"]
        check = self.services[name]["healthcheck"]["test"][1:] if name in self.services else joined

        def is_ready():
            assert self.processes[name].poll() is None, self.log(name)
            return not subprocess.run(check, capture_output=True).returncode

        until(is_ready)

    def client_variables(self):
        return assignments((self.folder / "client.env").read_text())

    def client(self, *command):
        """Run a command in a user's shell that has read client.env."""
        variables = {"HOME": str(self.folder), "PATH": PATH, **self.client_variables()}
        done = subprocess.run(
            command, env=variables, cwd=self.folder, capture_output=True, text=True, timeout=600
        )
        assert not (attempts := self.attempts()), attempts
        return done

    def stop(self):
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                places = process.cwd(), process.environ().get("HOME", "")
                if any(place.startswith(f"{self.folder}/") for place in places):
                    process.kill()
        for process in self.processes.values():
            process.wait()

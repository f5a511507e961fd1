"""Streams from a real RTSP server."""

import json
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import pytest

from benchmarks.monitor_rtsp import Server, find_mediamtx
from tests.conftest import lacking
from tests.monitor.barn import film, rows

PASSWORD = "s3cr@t#pw"


@pytest.fixture
def server(tmp_path):
    if not find_mediamtx():
        lacking("MediaMTX")
    acts = [("lying", 0, 0, 5), ("mounting", 7, 0.5, 2)]
    codec = ("libx264", {"g": "5", "bf": "0"})
    return Server(film(tmp_path / "loop.mp4", acts, end=5, codec=codec), PASSWORD)


def test_a_dropout_and_a_kill_leave_unobserved_time_and_no_password(server, model, out, tmp_path):
    command = [sys.executable, "-m", "calfnet", "monitor", f"north={server.url}", "--model", model]
    log = tmp_path / "log"

    @contextmanager
    def monitoring():
        with log.open("a") as file:
            options = ["--out", out, "--boris", "--annotate", "--json"]
            process = subprocess.Popen([*command, *options], stdout=subprocess.PIPE, stderr=file)
        with process:
            try:
                yield process
            finally:
                process.kill()

    def wait_for(process, query):
        for _ in range(1200):
            assert process.poll() is None, log.read_text()
            address = f"{(out / 'monitor.db').as_uri()}?mode=ro"
            with (
                suppress(sqlite3.OperationalError),
                closing(sqlite3.connect(address, uri=True)) as db,
            ):
                if db.execute(query).fetchone()[0]:
                    return
            time.sleep(0.1)
        pytest.fail(log.read_text())

    with monitoring() as process:
        with server.running():
            wait_for(process, "SELECT count(*) FROM events")
        wait_for(process, "SELECT count(*) FROM recordings WHERE faults LIKE '%no connection%'")
        with server.running():
            wait_for(process, "SELECT count(*) > 1 FROM observed")
            process.kill()
            process.wait()
            with monitoring() as again:
                wait_for(again, "SELECT count(*) > 2 FROM observed")
                again.terminate()
                printed = again.communicate()[0]
    result = json.loads(printed)
    assert [camera["camera"] for camera in result["cameras"]] == ["north"] and result["events"]
    assert len(rows(out / "unobserved.csv", "start")) >= 3
    budget = rows(out / "budget_daily.csv", "behaviour", "animal_seconds", "mean_animals")
    lying = [row[1:] for row in budget if row[0] == "lying"]
    assert {animals for _, animals in lying} == {"1.0"}
    assert sum(float(s) for s, _ in lying) == pytest.approx(result["observed_seconds"], abs=0.01)
    assert all((out / clip).stat().st_size for (clip,) in rows(out / "events.csv", "clip"))
    written = [file.read_bytes() for file in (log, *out.rglob("*")) if file.is_file()]
    assert "trying again" in log.read_text() and not any(b"s3cr" in b for b in [printed, *written])


def test_a_wrong_password_is_named_but_not_quoted(server, monitor):
    with server.running():
        message = monitor(server.url.replace(PASSWORD, "hunter2"), "--seconds", 0.1)
    assert "401" in message and "hunter2" not in message

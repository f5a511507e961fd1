"""Streams from a real RTSP server."""

import itertools
import json
import re
import socketserver
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from datetime import datetime

import pytest
from click.testing import CliRunner

from benchmarks.monitor_rtsp import Server, find_mediamtx
from calfnet.cli import main
from tests.conftest import lacking
from tests.monitor.barn import decoded, film, picture_in, rows

pytestmark = pytest.mark.slow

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
        message = monitor(server.url.replace(PASSWORD, "hunter2"))
    assert "401" in message and "hunter2" not in message


def test_a_wrong_password_is_tried_twice_at_most_for_all_of_a_recorders_cameras(model, out, hook):
    logins = []

    class Recorder(socketserver.StreamRequestHandler):
        def handle(self):
            while request := b"".join(itertools.takewhile(bytes.strip, self.rfile)).decode():
                logins.extend(re.findall("Authorization", request))
                number = re.search(r"CSeq: \d+", request)[0]
                challenge = 'WWW-Authenticate: Basic realm="recorder"'
                answer = f"RTSP/1.0 401 Unauthorized\r\n{number}\r\n{challenge}\r\n\r\n"
                self.wfile.write(answer.encode())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Recorder) as recorder:
        threading.Thread(target=recorder.serve_forever, args=[0.02]).start()
        address = f"rtsp://admin:wrong@127.0.0.1:{recorder.server_address[1]}"
        options = ["--model", model, "--out", out, "--notify", hook.apprise_url, "--seconds", 60]
        cameras = [f"{address}/channel{number}" for number in range(8)]
        result = CliRunner().invoke(main, ["monitor", *cameras, *map(str, options)])
        recorder.shutdown()
    assert (result.exit_code, len(logins)) == (77, 2) and "lock this machine out" in result.stderr
    assert [message["title"][:11] for message in hook.taken] == ["Camera down"]


def test_a_message_with_the_picture_comes_once_within_three_seconds(monitor, hook, out, tmp_path):
    """The mount begins just after a keyframe, and the next is five seconds later."""
    if not find_mediamtx():
        lacking("MediaMTX")
    acts = [("mounting", 7, 10.1, 15), ("mounting", 0, 7, 15)]
    codec = ("libx264", {"g": "50", "bf": "0", "sc_threshold": "0"})
    server = Server(film(tmp_path / "loop.mp4", acts, end=30, codec=codec))
    mask = {"ignore": True, "points": [[0, 0], [0.3, 0], [0.3, 1], [0, 1]]}
    (zones := tmp_path / "zones.json").write_text(json.dumps({"north": [mask]}))
    options = ["--notify", hook.apprise_url, "--cooldown", 0, "--zones", zones, "--seconds", 16]
    with server.running():
        result = monitor(f"north={server.url}", *options)
    (message,) = hook.taken
    delay = message["arrived"] - server.began - 10.1
    print(f"The message came {delay:.2f} s after the mount began.")
    assert 0 < delay < 3 and picture_in(message)[48, 80, 0] > 200
    ((start, clip),) = rows(out / "events.csv", "start", "clip")
    assert datetime.fromisoformat(start).timestamp() - server.began == pytest.approx(10.5, abs=1)
    assert result["events"] == 1 and len(decoded(out / clip)) > 50

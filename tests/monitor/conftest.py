import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.monitor.barn import run, write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "colours.onnx")


@pytest.fixture
def time_zone():
    with pytest.MonkeyPatch.context() as patch:
        yield lambda zone: (patch.setenv("TZ", zone), time.tzset())
    time.tzset()


@pytest.fixture
def hook():
    """A server that keeps what it accepts, and answers with its `status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = server.status
            server.taken += [body | {"arrived": time.time()}] * (status == 200)
            server.calls += 1
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.taken, server.calls, server.status = [], 0, 200
        server.url = f"http://127.0.0.1:{server.server_port}/t0ken"
        server.apprise_url = server.url.replace("http", "json")
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def monitor(model, out):
    return lambda *arguments: run("monitor", "--model", model, "--out", out, *arguments)

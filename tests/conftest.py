"""Every test gets a home of its own, no service of the developer's, and real servers on request."""

import os
import shutil
import subprocess
import tempfile
import uuid

import pytest

from tests.isolation import isolate

pytest_plugins = ["tests.profiles", "tests.scenes", "tests.squares"]

# This runs before calfnet is imported, and before any thread starts.
IS_ISOLATED = isolate()
# Ray keeps a token under HOME, and its sockets need a short path.
SESSION = tempfile.TemporaryDirectory(prefix="calf", dir="/tmp", ignore_cleanup_errors=True)
for name in list(os.environ):
    if name.startswith(("AWS_", "CALFNET_", "MLFLOW_", "RAY_", "YOLO_")):
        del os.environ[name]
os.environ.update(HOME=SESSION.name, RAY_TMPDIR=SESSION.name, CALFNET_HOME=f"{SESSION.name}/home")


def pytest_unconfigure():
    SESSION.cleanup()


def pytest_addoption(parser):
    parser.addoption("--slow", "--stack", action="store_true", help="also run sweeps and servers")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("runs with --slow")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def calfnet_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("CALFNET_HOME", str(home))
    return home


def lacking(what):
    """Skip a test that needs more than Python, except in CI, which installs it all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def isolated():
    if not IS_ISOLATED:
        pytest.skip("needs Linux, iproute2 and the right to make a network namespace")


@pytest.fixture(scope="session")
def weed():
    from calfnet.errors import CalfnetError
    from calfnet.services.seaweed import find_weed

    try:
        return find_weed()
    except CalfnetError:
        lacking("SeaweedFS")


@pytest.fixture
def browse(isolated, tmp_path):
    """Opens a page in Chromium, and gives the document as the browser built it."""
    from lxml import html

    chromium = shutil.which("chromium") or lacking("Chromium")
    quiet = ["background-networking", "component-update", "sync", "quic", "gpu"]
    options = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    options += [f"--user-data-dir={tmp_path / 'browser'}", *["--no-sandbox"] * (os.geteuid() == 0)]

    def browse(page):
        command = [chromium, *options, "--dump-dom", page.as_uri()]
        shown = subprocess.run(
            command, capture_output=True, check=True, timeout=90, encoding="utf-8"
        )
        return html.fromstring(shown.stdout)

    return browse


@pytest.fixture
def page(isolated):
    """A tab of Chromium with a mouse, on which a script's error fails the test."""
    from playwright.sync_api import sync_playwright

    chromium, errors = shutil.which("chromium") or lacking("Chromium"), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def serve(make_launch, home):
    """Run a server of `calfnet up` in a home of its own, so that no test finds it unasked."""
    from calfnet.services.processes import start, stop

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CALFNET_HOME", str(home))
        (server,) = start(make_launch(port=0))
    yield server
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CALFNET_HOME", str(home))
        stop(server, grace_seconds=0)


@pytest.fixture(scope="session")
def seaweed_server(weed, tmp_path_factory):
    from calfnet.services.seaweed import seaweed_launch

    yield from serve(seaweed_launch, tmp_path_factory.mktemp("seaweed"))


@pytest.fixture(scope="session")
def s3_bucket(seaweed_server):
    from calfnet.store.s3 import PATIENT, local_client

    local_client(seaweed_server, PATIENT).create_bucket(Bucket="tests")
    return "tests"


@pytest.fixture
def s3_uri(seaweed_server, s3_bucket, monkeypatch):
    """An empty prefix on SeaweedFS, which the standard AWS variables reach."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", seaweed_server.url)
    for name, key in seaweed_server.details.items():
        monkeypatch.setenv(name.upper(), key)
    return f"s3://{s3_bucket}/{uuid.uuid4().hex}"


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, tmp_path_factory, monkeypatch):
    """An empty store of each kind, which CALFNET_STORE names."""
    from calfnet.store.objects import open_store

    is_s3 = request.param == "s3"
    uri = request.getfixturevalue("s3_uri") if is_s3 else tmp_path_factory.mktemp("store")
    monkeypatch.setenv("CALFNET_STORE", str(uri))
    return open_store()


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    from calfnet.services.mlflow_server import mlflow_launch

    yield from serve(mlflow_launch, tmp_path_factory.mktemp("mlflow"))


@pytest.fixture
def mlflow_uri(mlflow_server, monkeypatch):
    """The session's MLflow server, which MLFLOW_TRACKING_URI names."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
    return mlflow_server.url


@pytest.fixture(scope="session")
def empty_mlflow_database(tmp_path_factory):
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("database") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def mlflow_database(empty_mlflow_database, calfnet_home):
    """The embedded mode's database with its tables made, which saves a test some seconds."""
    (calfnet_home / "mlflow").mkdir()
    shutil.copy(empty_mlflow_database, calfnet_home / "mlflow")


@pytest.fixture(scope="session")
def tiny_sweep(dense_file, profile_file):
    """Options for a sweep of two trials of one epoch, either of which qualifies."""
    settings = ["finetune.epochs=1", "search.sp=1.2,1.5", "search.sr=0", "search.method=lamp"]
    settings += ["best.max_drop=1", "best.max_class_drop=1", "best.max_slice_drop=1"]
    settings += [f"best.profile={profile_file}"]
    return ["--model", dense_file, *(f"--set={setting}" for setting in settings)]

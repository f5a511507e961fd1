import pytest

from tests.monitor.barn import run, write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "colours.onnx")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def monitor(model, out):
    return lambda *arguments: run("monitor", "--model", model, "--out", out, *arguments)

"""The farm's commands, in a Python with only the packages that scripts/install-monitor names."""

import csv
import json
import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

from benchmarks.monitor_videos import write_video
from calfnet.cli import main
from calfnet.data.images import read_image
from calfnet.deploy.export import checked_export

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
LINES = (ROOT / "scripts" / "monitor-requirements.txt").read_text().splitlines()
NAMES = [line for line in LINES if not line.startswith("#")]


def with_dependencies(names):
    found = set(names)
    for name in names:
        needs = map(Requirement, distribution(name).requires or [])
        plain = [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
        found |= with_dependencies(plain)
    return found


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    """Runs a command there."""
    site = tmp_path_factory.mktemp("site")
    (site / "calfnet").symlink_to(ROOT / "calfnet")
    for package in map(distribution, with_dependencies([*NAMES, "ncnn"])):
        for top in {file.parts[0] for file in package.files} - {"..", *os.listdir(site)}:  # noqa: PTH208
            (site / top).symlink_to(package.locate_file(top))

    def run(*arguments):
        command = [sys.executable, "-S", "-m", "calfnet", *map(str, arguments)]
        variables = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    return run


def result_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_full_install_has_all_that_the_farms_has():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    full = {Requirement(line).name for line in project["dependencies"]}
    assert set(NAMES) - full == {"opencv-python-headless"}  # which Ultralytics' build brings


@pytest.mark.parametrize(("format", "precision"), [("onnx", "int8"), ("ncnn", "fp32")])
def test_its_commands_give_the_full_installs_results(
    farm, square_detector, squares, tmp_path, monkeypatch, format, precision
):
    monkeypatch.chdir(tmp_path)
    classes = ("mounting", "lying")
    detector, data = (replace(each, classes=classes) for each in (square_detector, squares))
    model = checked_export(detector, format, "m", precision=precision, dataset=data).path
    image = squares.split("val")[0].path
    write_video(Path("pen.mp4"), [(tick / 2, read_image(image)) for tick in range(40)], 2)
    for command, table in [
        (["predict", model, image], "boxes.csv"),
        (["monitor", "pen.mp4", "--model", model, "--start", "2024-06-12 08:00:00"], "bouts.csv"),
    ]:
        small, full = (Path(f"{command[0]}-{kind}") for kind in ("small", "full"))
        result_of(farm(*command, "--out", small, "--json"))
        CliRunner().invoke(main, [*map(str, command), "--out", str(full)], catch_exceptions=False)
        assert (small / table).read_bytes() == (full / table).read_bytes()
        assert len(list(csv.reader((small / table).read_text("utf-8").splitlines()))) >= 3
    log = "behaviour,start,end\nmounting,2024-06-12 08:00:00,2024-06-12 08:00:20\n"
    Path("log.csv").write_text(log)
    here = CliRunner().invoke(main, ["score", str(small), "log.csv", "--json"])
    assert result_of(farm("score", small, "log.csv", "--json")) == json.loads(here.stdout)
    assert result_of(farm("bench", model, "--seconds", 0, "--json"))["models"][0]["median_ms"] > 0


def test_what_needs_the_full_install_says_so(farm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("best.safetensors").touch()
    assert "monitor" in farm("--help").stdout
    refused = farm("predict", "best.safetensors", "photos", "--out", "out")
    assert (refused.returncode, "small install lacks" in refused.stderr) == (1, True)

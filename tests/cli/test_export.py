import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from calfnet.cli import main
from calfnet.models.weights import save_detector
from calfnet.store.datasets import import_dataset
from calfnet.store.objects import open_store


def calfnet(command):
    return CliRunner().invoke(main, command.split(), catch_exceptions=False)


@pytest.mark.slow
def test_an_export_is_scored_then_timed(square_detector, squares, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_detector(square_detector, Path("best.safetensors"))
    import_dataset(open_store(), squares, "squares")
    made = json.loads(calfnet("export best.safetensors --data squares --out a/pen --json").stdout)
    assert (made["path"], made["map50"] > 0.9) == (str(tmp_path / "a" / "pen.onnx"), True)

    timed = calfnet("bench a/pen.onnx best.safetensors yolov8n --camera 4x1 --seconds 0 --json")
    export, weights, architecture = json.loads(timed.stdout)["models"]
    assert [row["input"] for row in (export, weights, architecture)] == [
        "96x64",
        "96x32",
        "640x160",
    ]
    assert 0 < weights["median_ms"] < architecture["median_ms"]


def test_a_frame_size_must_be_one():
    refused = calfnet("export best.safetensors --out pen --camera 1080p")
    assert (refused.exit_code, "1920x1080" in refused.stderr) == (2, True)


def test_an_export_replaces_its_own_file_and_no_other(square_detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_detector(square_detector, Path("best.safetensors"))
    Path("theirs.pt").write_text("a colleague's model")
    assert calfnet("export best.safetensors --format pt --out theirs").exit_code == 1
    assert Path("theirs.pt").read_text() == "a colleague's model"
    for _ in range(2):
        assert calfnet("export best.safetensors --format pt --out ours").exit_code == 0
    assert "would overwrite" in calfnet("export ours.pt --format pt --out ours.pt").stderr
    reopened = calfnet("export ours.pt --out again.onnx")
    assert reopened.exit_code == 0, reopened.stderr

import errno
import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
from click.testing import CliRunner

from calfnet.cli import COMMANDS, main
from calfnet.deploy.profiling import save_profile
from calfnet.models.weights import load_detector, save_detector
from calfnet.store import local_runs
from calfnet.store.checkpoints import stored_checkpoints
from calfnet.training.settings import Training


def run(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    return result.stderr if result.exit_code else json.loads(result.stdout)


def test_help_has_examples_and_imports_nothing_heavy():
    for command in COMMANDS.keys() - {"data"}:
        assert "Example" in CliRunner().invoke(main, [command, "--help"]).stdout
    code = (
        "import sys, calfnet.cli as c; c.main(['-h'], standalone_mode=False); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "mlflow", "numpy"} & set(loaded)


def test_running_a_model_does_not_wait_for_the_libraries_that_make_one():
    code = "import sys, calfnet.monitor.run, calfnet.deploy.latency; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torchvision", "torch_pruning", "ray", "mlflow"} & set(loaded)


def test_info_gives_the_paper_s_size():
    size = run("info", "yolov8n-p2", "--classes", 5)
    assert (size["params"], round(size["gflops"], 1)) == (2_921_700, 12.2)


@pytest.mark.slow
def test_a_pruned_model_is_scored_and_trains_on_in_a_fresh_process(
    dense_file, pen_folder, tmp_path
):
    small, data = tmp_path / "small.safetensors", ("--data", pen_folder)
    before = sorted((path, path.stat().st_mtime_ns) for path in pen_folder.rglob("*"))
    pruned = run("prune", dense_file, *data, "--sp", 3, "--epochs", 1, "--out", small)
    assert pruned["gflops"] == pytest.approx(run("info", dense_file)["gflops"] / 3, rel=0.03)
    scores = run("eval", small, *data)
    assert scores["map50"] == pytest.approx(pruned["map50"])
    assert scores["slices"]
    exported = run("export", small, "--format", "onnx", "--out", tmp_path / "small.onnx")["path"]
    assert run("info", exported) == run("info", small)
    command = [
        "train",
        "--model",
        small,
        *data,
        "--epochs",
        "1",
        "--out",
        tmp_path / "on",
        "--json",
    ]
    trained = json.loads(subprocess.check_output([sys.executable, "-m", "calfnet", *command]))
    assert (trained["params"], trained["train_images"]) == (pruned["params"], 96)
    assert sorted((path, path.stat().st_mtime_ns) for path in pen_folder.rglob("*")) == before


@pytest.mark.slow
def test_prune_drops_a_scale_and_meets_every_budget(
    dense_file, pen_folder, profile, tmp_path, monkeypatch
):
    monkeypatch.setattr("calfnet.cli.training.ADAPTING", Training(epochs=1))
    save_profile(replace(profile, alignment=16), wide := tmp_path / "wide.json")
    options = ["--drop", "P5", "--max-gflops", 3, "--max-latency-ms", 5000, "--profile", wide]
    out = ["--epochs", 0, "--out", tmp_path / "small"]
    pruned = run("prune", dense_file, "--data", pen_folder, *options, *out)
    assert 2.5 < pruned["gflops"] <= 3
    network = load_detector(tmp_path / "small").network
    assert network.stride.max() <= 16
    assert not any(norm.num_features % 16 for norm in network.modules() if hasattr(norm, "eps"))
    assert "was measured with fp32" in run(
        "prune", dense_file, "--data", pen_folder, *options, *out, "--precision", "int8"
    )


def test_a_full_disk_loses_neither_weights_nor_checkpoint(
    narrow, pen_folder, tmp_path, calfnet_home, monkeypatch
):
    def save(detector, path):
        if path.is_relative_to(tmp_path):
            raise OSError(errno.ENOSPC, "No space left on device")
        save_detector(detector, path)

    save_detector(narrow, start := tmp_path / "narrow.safetensors")
    command = ["train", "--model", start, "--data", pen_folder, "--epochs", 2]
    command += ["--out", tmp_path / "trained.safetensors"]
    monkeypatch.setattr(local_runs, "stored_checkpoints", partial(stored_checkpoints, seconds=0))
    with monkeypatch.context() as patch:
        patch.setattr(local_runs, "save_detector", save)
        error = run(*command)
    (rescued,) = (calfnet_home / "rescued").iterdir()
    assert f"No space left on device. The weights are safe in {rescued}" in error
    assert list(calfnet_home.rglob("checkpoint"))
    assert run(*command)["params"] == run("info", rescued)["params"]
    assert not list(calfnet_home.rglob("checkpoint"))


def test_pretrained_weights_start_a_p2_model_and_the_share_is_told(
    dense_file, pen_folder, tmp_path
):
    options = ["--data", pen_folder, "--epochs", 0, "--imgsz", 64, "--out", tmp_path / "p2"]
    result = CliRunner().invoke(main, ["train", "--weights", *map(str, [dense_file, *options])])
    assert "% of yolov8n-p2's parameters" in result.stderr
    assert result.exit_code == 0


def test_the_input_model_is_never_overwritten(dense_file, pen_folder):
    error = run("prune", dense_file, "--data", pen_folder, "--sp", 2, "--out", dense_file)
    assert "would overwrite" in error


def test_a_dry_run_gives_the_paper_s_stages_and_starts_nothing(calfnet_home):
    plan = run("sweep", "--recipe", "paper", "--dry-run")
    assert [(stage["trials"], stage["epochs"]) for stage in plan["stages"]] == [
        (1, 300),
        (12, 500),
        (60, 250),
    ]
    assert not (calfnet_home / "store").exists()
    stages = run("compare", "--recipe", "paper", "--dry-run")["stages"]
    assert [stage["trials"] for stage in stages] == [7 * 3, 2 * 3 + 5, 5 * 2 * 3]
    most = 100 + 2 * 500 + 6 * 30
    assert run("sweep", "--recipe", "default", "--dry-run")["epochs"] == most
    assert "Give --data" in run("sweep", "--recipe", "paper")

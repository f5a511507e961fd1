import csv
import json
import shutil
from dataclasses import replace

import pytest
from click.testing import CliRunner
from PIL import Image

from benchmarks.baseline import write_yolo
from calfnet.cli import main
from calfnet.evaluation.accuracy import evaluate
from calfnet.evaluation.predictor import torch_predictor
from calfnet.models.provenance import trained_on
from calfnet.models.weights import save_detector


def run(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_compare_scores_files_as_eval_does_and_keeps_names_as_text(
    dense_file, pen_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(dense_file, "=a|b.safetensors")
    (tmp_path / "none.json").write_text("[]")
    ours, outside = run(
        "compare", "=a|b.safetensors", "none.json", "--data", pen_folder, "--out", "t"
    )["models"]
    scores = run("eval", dense_file, "--data", pen_folder, "--split", "test", "--out", "page.html")
    assert ours["map50"] == pytest.approx(scores["map50"])
    assert scores["map50_interval"][0] < scores["map50"] < scores["map50_interval"][1]
    assert (ours["fps"], outside["map50"]) == (pytest.approx(1000 / ours["ms"]), 0)
    with (tmp_path / "t.csv").open(encoding="utf-8-sig") as file:
        assert [row["model"] for row in csv.DictReader(file)] == ["'=a|b.safetensors", "none.json"]
    assert r"| =a\|b.safetensors | 1 | 3,006,818 | 8.1 | 5.7 |" in (tmp_path / "t.md").read_text()


def test_explain_puts_models_side_by_side(dense_file, pen, tmp_path):
    image, out = pen.samples[0], tmp_path / "cam.png"
    run("explain", dense_file, dense_file, "--image", image.path, "--class", "lying", "--out", out)
    assert Image.open(out).size == (2 * image.width, image.height)


def refusal(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 1
    return result.stderr


@pytest.fixture
def half_seen(narrow, pen, tmp_path):
    """A model that trained on one of the three recordings in the test split."""
    save_detector(trained_on(narrow, pen.split("test")[:8]), path := tmp_path / "m.safetensors")
    return path


def test_weights_and_their_export_are_scored_only_on_unseen_images(half_seen, pen_folder, tmp_path):
    run("export", half_seen, "--out", tmp_path / "m.onnx")
    for model in (half_seen, tmp_path / "m.onnx"):
        assert run("eval", model, "--data", pen_folder, "--split", "test")["images"] == 16
    assert "trained_on" not in run("info", half_seen)


def test_compared_models_are_scored_on_the_images_that_none_has_seen(
    dense, dense_file, half_seen, pen, pen_folder
):
    ours, _ = run("compare", dense_file, half_seen, "--data", pen_folder)["models"]
    expected = evaluate(torch_predictor(dense), pen.split("test")[8:], pen.classes)
    assert ours["map50"] == pytest.approx(expected.map50, abs=1e-4)


def test_a_folder_too_small_to_split_is_scored_whole(half_seen, pen, tmp_path):
    def folder_of(samples, name):
        unsplit = tuple(replace(sample, split="val") for sample in samples)
        return write_yolo(replace(pen, samples=unsplit), tmp_path / name).parent

    new, old = folder_of(pen.split("val")[:3], "new"), folder_of(pen.split("test")[:3], "old")
    scores = run("eval", half_seen, "--data", new, "--split", "all")
    assert (scores["images"], scores["split"]) == (3, "all")
    assert "3 of the 3 images" in refusal("eval", half_seen, "--data", old, "--split", "all")


def test_compare_keeps_a_table_that_it_did_not_write(half_seen, pen_folder, tmp_path):
    (notes := tmp_path / "herd.csv").write_text("tag,born\n")
    out = tmp_path / "herd"
    assert "herd.csv" in refusal("compare", half_seen, "--data", pen_folder, "--out", out)
    assert notes.read_text() == "tag,born\n"

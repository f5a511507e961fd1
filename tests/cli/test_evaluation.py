import csv
import json
import shutil

import pytest
from click.testing import CliRunner
from PIL import Image

from calfnet.cli import main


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

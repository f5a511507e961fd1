import json
from collections import Counter
from functools import partial

import pytest
from click.testing import CliRunner

from calfnet.cli import main
from calfnet.cli.data import FORMATS
from calfnet.data import pen_dataset
from calfnet.data.formats import READERS
from calfnet.data.images import read_image
from calfnet.store import datasets
from calfnet.store.datasets import resolve_dataset
from tests.data import exports
from tests.data.exports import footage, save, stills


def calfnet_data(*words):
    return CliRunner().invoke(main, ["data", *map(str, words)], catch_exceptions=False)


def test_check_counts_and_draws_the_boxes(tmp_path):
    items = stills()
    barn = exports.voc(tmp_path / "barn", items)
    result = json.loads(calfnet_data("check", barn, "--sheet", tmp_path / "s.png", "--json").stdout)
    assert result["images"] == 10
    assert result["boxes"] == Counter(box[0] for item in items for box in item.boxes)
    assert [split["images"] for split in result["splits"].values()] == [8, 1, 1]
    assert (read_image(tmp_path / "s.png") == (0xFF, 0xE1, 0x19)).all(2).sum() > 500
    assert "lighting: day" in calfnet_data("check", barn).stdout
    assert "Put it outside" in calfnet_data("check", barn, "--sheet", barn / "s.png").stderr


def test_check_lists_every_error_and_import_stores_nothing(tmp_path):
    exports.ultralytics(tmp_path, stills())
    save(tmp_path / "labels/train/photo0x0.txt", "7 0.5 0.5 0.1 0.1\n0 0.5\n")
    result = calfnet_data("check", tmp_path, "--json")
    errors = [
        (p["file"], p["line"])
        for p in json.loads(result.stdout)["problems"]
        if p["severity"] == "error"
    ]
    assert result.exit_code == 1
    assert errors == [("labels/train/photo0x0.txt", 1), ("labels/train/photo0x0.txt", 2)]
    assert calfnet_data("import", tmp_path, "--name", "barn").exit_code == 1
    assert "No datasets yet" in calfnet_data("list").stdout
    calfnet_data("import", tmp_path, "--name", "barn", "--skip-bad")
    assert json.loads(calfnet_data("list", "--json").stdout)["datasets"][0]["images"] == 9


@pytest.mark.parametrize("first", ["folder", "name"])
def test_a_new_version_keeps_each_recordings_split(tmp_path, first):
    def month(name, pens):
        return exports.cvat(tmp_path / name, [i for n in pens for i in footage(n, f"pen{n}", 5)])

    def splits():
        return {(sample.digest, sample.split) for sample in resolve_dataset("barn").samples}

    june = month("june", range(4))
    calfnet_data("import", june, "--name", "barn")
    before = splits()
    assert "unchanged" in calfnet_data("import", june, "--name", "barn").stdout
    assert "unchanged" in calfnet_data("import", "barn", "--name", "barn").stdout
    calfnet_data(
        "import",
        june if first == "folder" else "barn",
        month("july", range(4, 15)),
        "--name",
        "barn",
    )
    assert before < splits() and len(splits()) == 75


def test_an_import_that_another_overtakes_adds_to_the_others_version(tmp_path, monkeypatch):
    may, june, july = (exports.voc(tmp_path / str(seed), stills(seed)) for seed in range(3))
    calfnet_data("import", may, "--name", "barn")
    move_name = datasets.move_name

    def overtaken(*arguments):
        monkeypatch.setattr(datasets, "move_name", move_name)
        calfnet_data("import", "barn", june, "--name", "barn")
        move_name(*arguments)

    monkeypatch.setattr(datasets, "move_name", overtaken)
    calfnet_data("import", "barn", july, "--name", "barn")
    assert len(resolve_dataset("barn").samples) == 30


def test_the_demos_data_has_a_name_like_any_other(monkeypatch):
    monkeypatch.setattr(pen_dataset, "pen_dataset", partial(pen_dataset.pen_dataset, frames=1))
    assert resolve_dataset("synthetic:pen").synthetic
    result = json.loads(calfnet_data("check", "synthetic:pen", "--json").stdout)
    assert (result["synthetic"], result["images"]) == (True, 54)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["check", "no/such/folder"], "does not exist"),
        (["import", "x", "--name", "../up"], "cannot name a dataset"),
        (["import", "x", "--name", "a", "--rename", "lying"], "must be OLD=NEW"),
        (["frames", "gone.mp4", "--count", 1, "--out", "out"], "gone.mp4 does not exist"),
    ],
)
def test_a_mistake_gets_one_message(words, message):
    result = calfnet_data(*words)
    assert result.exit_code and message in result.stderr and not result.stdout


def test_every_reader_can_be_chosen():
    assert tuple(READERS) == FORMATS

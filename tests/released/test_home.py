"""A home that the released version wrote opens whole, and can be added to."""

import csv
import json
import sqlite3
import tarfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import optuna
import pytest
from click.testing import CliRunner

from calfnet.cli import main
from calfnet.store.datasets import resolve_dataset
from calfnet.store.objects import open_store
from calfnet.store.sweep_runs import find_sweep, trial_runs
from calfnet.store.tracking import connect_tracking
from calfnet.sweep.cache import StageCache
from tests.released.make_home import ROOT, write_video

pytestmark = pytest.mark.slow

CHAMPION = "models:/calfnet-barn@champion"


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """The home, with the absolute addresses in MLflow's database moved along with it."""
    with tarfile.open(Path(__file__).with_name("home.tar.xz")) as packed:
        packed.extractall(tmp_path, filter="data")
    database = tmp_path / "home" / "mlflow" / "mlflow.db"
    with closing(sqlite3.connect(database)) as old:
        script = "\n".join(old.iterdump()).replace(str(ROOT), str(tmp_path))
    database.unlink()
    with closing(sqlite3.connect(database)) as new:
        new.executescript(script)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CALFNET_HOME", str(tmp_path / "home"))


def calfnet(*words):
    result = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_its_sweep_opens_and_another_of_its_trials_becomes_champion():
    shown = calfnet("sweeps", "show", "old")
    assert [row["name"] for row in shown["trials"]] == [
        "dense",
        "lamp-sp1.02-sr0",
        "lamp-sp1.05-sr0",
    ]
    assert shown["best"]["name"] == "lamp-sp1.05-sr0"
    assert "val_map50/class/standing" in shown["best"]
    assert len(optuna.load_study(study_name="old", storage=shown["study"]).trials) == 2
    cache = StageCache(store := open_store())
    assert [bool(cache.output(key.split("/")[1])) for key in store.keys("stages/")] == [True] * 3
    assert "Ship lamp-sp1.05-sr0" in Path(calfnet("report", "old")["path"]).read_text()

    assert calfnet("promote", "old")["version"] == 1
    assert calfnet("promote", "old", "--trial", "lamp-sp1.02-sr0", "--force")["version"] == 2
    assert calfnet("rollback")["version"] == 1

    timed = calfnet("bench", "--sweep", "old")
    assert (timed["best"]["name"], timed["best"]["val_map50"]) == (
        "lamp-sp1.05-sr0",
        shown["best"]["val_map50"],
    )
    tracker = connect_tracking()
    assert len(trial_runs(tracker, find_sweep(tracker, "old"))) == 3
    calfnet("sweeps", "delete", "old")
    assert store.keys("stages/") == store.keys("weights/") == store.keys("sweeps/") == []
    assert calfnet("info", CHAMPION)["params"] == shown["best"]["params"]


def test_its_dataset_weights_champion_and_export_score_as_they_did():
    shown = calfnet("sweeps", "show", "old")
    expected = {
        "barn.safetensors": shown["trials"][0],
        CHAMPION: shown["best"],
        "barn.onnx": shown["best"],
    }
    for model, trial in expected.items():
        scores = calfnet("eval", model, "--data", "barn", "--split", "val")
        assert scores["map50"] == pytest.approx(trial["val_map50"], abs=1e-3)
        assert trial["val_map50"] > 0
    calfnet(
        "train", "--model", CHAMPION, "--data", "barn", "--epochs", "1", "--out", "new.safetensors"
    )
    assert calfnet("promote", "new.safetensors", "--data", "barn", "--force")["version"] == 2


def test_its_monitoring_results_take_more_footage():
    def observed():
        with Path("results/recordings.csv").open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    (before,) = observed()
    barn = resolve_dataset("barn")
    write_video(
        Path("video/pen1/2026-03-02_10-00-00.mp4"), replace(barn, samples=barn.samples[::-1])
    )
    calfnet("monitor", "video", "--model", "barn.onnx", "--out", "results")
    first, second = observed()
    assert [row["start"][:10] for row in (first, second)] == ["2026-03-01", "2026-03-02"]
    assert first["seconds"] == second["seconds"] == before["seconds"] == "4.0"

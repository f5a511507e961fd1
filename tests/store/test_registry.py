import base64
import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
import torch
from click.testing import CliRunner

from calfnet.cli import main
from calfnet.data.images import read_image
from calfnet.errors import CalfnetError
from calfnet.evaluation.predictor import detect, torch_predictor
from calfnet.models.weights import save_detector
from calfnet.services.processes import free_ports
from calfnet.store.datasets import import_dataset
from calfnet.store.objects import open_store
from calfnet.store.registry import promote, resolve_model, rollback
from calfnet.store.tracking import connect_tracking

pytestmark = pytest.mark.slow

TASK = 'barn\'s "2" %'


def shifted(detector, amount, label=0):
    """A copy with one class's logits moved: a little for other weights, a lot to blind it."""
    detector = detector.copy()
    with torch.no_grad():
        for tower in detector.network.model[-1].cv3:
            tower[-1].bias[label] += amount
    return detector


@pytest.fixture
def sweep(mlflow_database, square_detector, squares, tmp_path):
    """Records a finished sweep as the real one does, and gives its best model's weights file."""

    def record(name, best=square_detector, dataset=squares, task=TASK, max_drop=0.01):
        tracker = connect_tracking()
        tags = {"kind": "sweep", "task": task, "dataset": import_dataset(open_store(), dataset)}
        parent = tracker.open_run(
            "calfnet",
            uuid.uuid4().hex,
            name,
            params={"best.max_drop": max_drop, "best.max_class_drop": max(0.1, max_drop)},
        )
        path = tmp_path / parent.id / "weights.safetensors"
        for role, detector in {"dense": square_detector, "best_run": best}.items():
            if detector:
                run = tracker.open_run("calfnet", role, role, parent, {"sp": 3})
                save_detector(detector, path)
                run.log_file(path, "model")
                run.log_metrics({"gflops": 1.5})
                tags[role] = run.id
        parent.set_tags({f"calfnet.{key}": value for key, value in tags.items()})
        parent.set_tags({} if best else {"calfnet.verdict": "every cut lost 5 points."})
        parent.finish()
        return path

    return record


def champion(task=TASK):
    return resolve_model(f"models:/{task}@champion").read_bytes()


def test_promotions_and_rollbacks_walk_the_champions_history(sweep, square_detector):
    first = sweep("it's first")
    assert promote() == promote() == (TASK, 1)
    second = sweep("second", shifted(square_detector, 1e-3))
    assert promote() == (TASK, 2)
    assert champion() == second.read_bytes()
    assert promote("it's first") == (TASK, 1)
    assert [rollback(), rollback(TASK)] == [(TASK, 2), (TASK, 1)]
    with pytest.raises(CalfnetError, match="no champion before"):
        rollback()
    assert champion() == first.read_bytes()
    assert resolve_model(f"models:/{TASK}/2").read_bytes() == second.read_bytes()
    assert len(connect_tracking().client.search_model_versions()) == 2


def test_a_regression_is_refused_with_its_figures_unless_forced(sweep, square_detector, squares):
    blind = shifted(square_detector, -30)
    sweep("blind", blind)
    with pytest.raises(CalfnetError, match=r"dense parent.*for red calf 0\.000 against 0\.9"):
        promote()
    assert connect_tracking().client.search_registered_models() == []
    good = sweep("good")
    promote()
    with pytest.raises(CalfnetError, match="the champion, version 1"):
        promote("blind")
    assert champion() == good.read_bytes()

    printed = CliRunner().invoke(main, ["promote", "blind", "--force", "--json"]).stdout
    assert json.loads(printed).items() >= {"name": TASK, "version": 2}.items()
    tags = connect_tracking().client.get_model_version(TASK, "2").tags
    assert "red calf" in tags["calfnet.forced"]
    recorded = [tags[name] for name in ("calfnet.dataset", "param.sp", "metric.gflops")]
    assert recorded == [squares.version, "3", "1.5"]
    assert json.loads(CliRunner().invoke(main, ["rollback", "--json"]).stdout)["version"] == 1


def test_the_first_promotion_has_the_sweeps_own_margin(sweep, square_detector):
    sweep("lenient", shifted(square_detector, -30), max_drop=1)
    assert promote().version == 1


def test_a_champion_is_not_replaced_by_other_classes_or_on_images_it_saw(
    sweep, square_detector, squares
):
    sweep("first")
    promote()
    sweep("renamed", replace(square_detector, classes=("cow", "mounting")))
    with pytest.raises(CalfnetError, match="classes are cow, mounting"):
        promote(force=True)
    swap = {"train": "val", "val": "train"}
    swapped = replace(
        squares, samples=tuple(replace(s, split=swap[s.split]) for s in squares.samples)
    )
    sweep("leaky", shifted(square_detector, 1e-3), swapped)
    with pytest.raises(
        CalfnetError, match=r"cannot be compared with the champion.*trained on them"
    ):
        promote()


def test_a_weights_file_is_promoted_under_the_same_guard(sweep, square_detector, squares, tmp_path):
    def promoted(detector, *options):
        save_detector(detector, path := tmp_path / "mine.safetensors")
        words = ["promote", str(path), "--data", import_dataset(open_store(), squares), *options]
        return CliRunner().invoke(main, [*words, "--task", "pens"], catch_exceptions=False).output

    assert "calfnet-pens@champion is version 1" in promoted(square_detector)
    assert "scores below the champion, version 1" in promoted(shifted(square_detector, -30))
    assert "is version 2" in promoted(shifted(square_detector, 1e-3))
    assert champion("calfnet-pens") == (tmp_path / "mine.safetensors").read_bytes()
    assert len(connect_tracking().client.get_model_version("calfnet-pens", "2").tags) < 15


def test_a_champion_of_another_tool_blocks_neither_promotion_nor_rollback(
    sweep, square_detector, tmp_path
):
    sweep("first")
    promote()
    client = connect_tracking().client
    (tmp_path / "foreign").mkdir()
    client.create_model_version(TASK, (tmp_path / "foreign").as_uri())
    client.set_registered_model_alias(TASK, "champion", "2")
    assert rollback() == (TASK, 1)
    client.set_registered_model_alias(TASK, "champion", "2")
    sweep("second", shifted(square_detector, 1e-3))
    with pytest.raises(CalfnetError, match=r"version 2 .* is no model of calfnet's.*--force"):
        promote()
    assert promote(force=True) == (TASK, 3)
    assert [rollback().version, rollback().version] == [2, 1]


def test_what_is_absent_is_named(sweep):
    with pytest.raises(CalfnetError, match="no sweep has finished"):
        promote()
    sweep("barren", best=None)
    with pytest.raises(CalfnetError, match="every cut lost 5 points"):
        promote()
    with pytest.raises(CalfnetError, match="did you mean 'barren'"):
        promote("baren")
    with pytest.raises(CalfnetError, match="no model has been promoted"):
        rollback()
    with pytest.raises(CalfnetError, match="no model named 'none'"):
        resolve_model("models:/none@champion")


def test_a_path_passes_through_without_mlflow():
    script = """import sys
from calfnet.store.registry import resolve_model
print(resolve_model("a/b.onnx"), {"mlflow", "torch"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"a/b.onnx set()\n"


@pytest.fixture
def bare_python(tmp_path):
    """Variables under which no process can import calfnet or PyTorch."""
    (tmp_path / "bare").mkdir()
    blocked = "import sys; sys.modules.update(calfnet=None, torch=None, ultralytics=None)"
    (tmp_path / "bare" / "sitecustomize.py").write_text(blocked)
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return {**os.environ, "PYTHONPATH": str(tmp_path / "bare"), "PATH": path}


def test_the_champion_loads_without_calfnet_or_pytorch(sweep, squares, bare_python, tmp_path):
    sweep("embedded", task="barn")
    promote()
    script = """import sys, mlflow
model = mlflow.pyfunc.load_model("models:/barn@champion")
print(model.predict({"image": [open(sys.argv[1], "rb").read()]}).to_json(orient="records"))"""
    sample = squares.split("val")[0]
    variables = bare_python | {"MLFLOW_TRACKING_URI": connect_tracking().uri}
    command = [sys.executable, "-c", script, sample.path]
    best = json.loads(subprocess.check_output(command, env=variables, cwd=tmp_path))[0]
    truth = min(sample.boxes, key=lambda box: abs(box.left - best["left"]))
    assert best["name"] == squares.classes[truth.label]
    assert [best[side] for side in truth._fields[1:]] == pytest.approx(truth[1:], abs=12)


def test_the_served_champion_gives_calfnets_own_boxes(
    mlflow_uri, sweep, square_detector, squares, bare_python, tmp_path
):
    weights = sweep("served", task="served")
    promote("served")
    assert champion("served") == weights.read_bytes()
    files = [sample.path for sample in squares.split("val")[:2]]
    (port,) = free_ports(0)
    command = f"mlflow models serve -m models:/served@champion --env-manager local --port {port}"
    server = psutil.Popen(command.split(), env=bare_python, cwd=tmp_path)

    def ask(contents, **params):
        images = [base64.b64encode(content).decode() for content in contents]
        body = {"inputs": {"image": images}, "params": params}
        while server.poll() is None:
            with suppress(requests.ConnectionError):
                return requests.post(f"http://127.0.0.1:{port}/invocations", json=body)
            time.sleep(0.2)
        raise AssertionError("the server ended")

    try:
        rows = ask(path.read_bytes() for path in files).json()["predictions"]
        assert ask([files[0].read_bytes()], confidence=1.0).json() == {"predictions": []}
        assert ask([b"no image"]).status_code == 400
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()
        server.wait()
    expected = detect(torch_predictor(square_detector), [read_image(path) for path in files])
    assert [(row["image"], row["name"]) for row in rows] == [
        (index, squares.classes[int(box[5])]) for index in (0, 1) for box in expected[index]
    ]
    columns = ["left", "top", "right", "bottom", "confidence"]
    found = [[row[column] for column in columns] for row in rows]
    np.testing.assert_allclose(found, np.concatenate(expected)[:, :5], atol=0.01)

"""A sweep in MLflow's own pages, in a real browser."""

import json
import uuid

import pytest
from click.testing import CliRunner

from calfnet.cli import main
from calfnet.deploy.export import checked_export
from calfnet.models.weights import weights_file
from calfnet.store.datasets import import_dataset
from calfnet.store.objects import open_store
from calfnet.store.registry import resolve_model
from calfnet.store.tracking import connect_tracking
from calfnet.sweep.cache import StageCache
from calfnet.sweep.recipe import Goal
from calfnet.sweep.records import Output, Progress, Sweep
from calfnet.sweep.run_logger import RunLogger
from tests.store.test_registry import shifted

pytestmark = pytest.mark.slow

WINNER, RIVAL = "sp12.4-sr0.00055-no-P2-relu", "sp6.5-sr0-no-P2-relu"
LATENCIES = {"dense": 9.25, RIVAL: 2.75, WINNER: 1.25}


def calfnet(*words):
    result = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture
def sweep(mlflow_uri, square_detector, squares, tmp_path):
    """Recorded as a real one is, with trials whose models differ a little."""
    tracker, cache, key = connect_tracking(), StageCache(open_store()), uuid.uuid4().hex
    version = import_dataset(cache.store, squares)
    tags = {"calfnet.kind": "sweep", "calfnet.task": "calfnet-pages", "calfnet.dataset": version}
    run = tracker.open_run("calfnet", key, "pages", tags=tags)
    sweep = Sweep(key=key, name="pages", data="barn", dataset=version, synthetic=True, goal=Goal())
    with (logger := RunLogger(sweep, tracker, run, cache)).closing():
        for index, (name, latency) in enumerate(LATENCIES.items()):
            detector = shifted(square_detector, index / 1000)
            export = checked_export(detector, "onnx", tmp_path / f"{index}.onnx", camera=(2, 3))
            trial = sweep.begin(name, "pruned" if index else "dense", {"sp": 1 + index, "sr": 0})
            output = Output(
                weights=cache.add_weights(weights_file(detector)),
                onnx=cache.add_export(export.path.read_bytes()),
                metrics={"val_map50": 0.9 + index / 64, "gflops": 1, "latency_ms": latency},
            )
            logger.record(Progress(trial=name, output=output))
            logger.wait()
            logger.run_of(trial).set_tags({"calfnet.best": name == WINNER})
        run.set_tags({"calfnet.best_run": logger.run_of(sweep.trial(WINNER)).id})
    return sweep


def test_a_trial_that_lost_is_registered_by_hand_and_calfnet_exports_it_and_rolls_back(
    sweep, page, tmp_path
):
    champion, cache = "models:/calfnet-pages@champion", StageCache(open_store())
    weights = {trial.name: cache.weights(trial.weights).read_bytes() for trial in sweep.trials}
    assert calfnet("promote", "pages")["version"] == 1
    page.context.set_default_timeout(120_000)
    page.set_viewport_size({"width": 1600, "height": 800})
    page.goto(url := calfnet("ui")["url"])
    page.get_by_role("gridcell", name="9.25").wait_for()
    names = page.locator('[role=gridcell][col-id="attributes.`Run Name`"] a')
    assert names.all_inner_texts() == [WINNER, RIVAL, "dense"]
    best = page.locator('[role=gridcell][col-id="tags.`calfnet.best`"]')
    assert best.all_inner_texts() == ["True", "False", "False"]

    with page.context.expect_page() as opened:
        page.get_by_role("link", name=RIVAL.replace(".", "_")).click()
    tab = opened.value
    tab.get_by_role("button", name="Register model").click()
    tab.get_by_role("combobox", name="Model").click()
    tab.get_by_title("calfnet-pages").last.click()
    with tab.expect_response("**/model-versions/create"):
        tab.get_by_role("button", name="Register", exact=True).click()
    tab.goto(f"{url.partition('#')[0]}#/models/calfnet-pages/versions/2")
    tab.get_by_role("button", name="Add", exact=True).click()
    dialog = tab.get_by_role("dialog")
    dialog.get_by_role("combobox").fill("champion")
    tab.keyboard.press("Enter")
    dialog.get_by_role("heading").click()
    with tab.expect_response("**/registered-models/alias"):
        dialog.get_by_role("button", name="Save aliases").click()

    assert resolve_model(champion).read_bytes() == weights[RIVAL]
    assert calfnet("export", champion, "--out", str(tmp_path / "rival.onnx"))["difference"] < 0.01
    assert calfnet("promote", "pages", "--trial", RIVAL)["version"] == 2
    assert calfnet("rollback", "calfnet-pages")["version"] == 1
    assert resolve_model(champion).read_bytes() == weights[WINNER]

"""Whole sweeps, on a real Ray with one logical GPU and real MLflow."""

import json
import os
import signal
import time
from dataclasses import replace

import psutil
import pytest
import ray
from click.testing import CliRunner

from calfnet.cli import main
from calfnet.deploy.latency import Latency
from calfnet.errors import CalfnetError
from calfnet.models.detector import size_of
from calfnet.models.weights import load_detector, save_detector
from calfnet.services.cluster import start_local_ray
from calfnet.store.objects import open_store
from calfnet.store.registry import fetch_report
from calfnet.store.tracking import connect_tracking
from calfnet.sweep import workshop
from calfnet.sweep.comparison import run_comparison
from calfnet.sweep.journal import Journal
from calfnet.sweep.loading import load_recipe
from calfnet.sweep.pipeline import run_sweep
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.workshop import dataset_of

SHORT = [
    *("imgsz=64", "dense.epochs=2", "sparse.epochs=1", "finetune.epochs=2"),
    *("search.sp=2,4", "search.sr=0,0.001", "search.method=lamp", "search.trials=4"),
    *("best.max_drop=1", "best.max_class_drop=1", "resources.gpus=0.5"),
    *("best.objective=gflops", "search.screen=false"),
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CALFNET_HOME", str(home := tmp_path_factory.mktemp("sweeps")))
        start_local_ray(num_cpus=2, num_gpus=1)
        yield home
        ray.shutdown()


@pytest.fixture(autouse=True)
def calfnet_home(cluster):
    """One home for the module, as its workers have."""


@pytest.fixture(scope="module")
def recipe(pen_folder):
    def recipe(*changes, model="yolov8n", **options):
        return load_recipe(
            "default", [*SHORT, *changes], data=str(pen_folder), model=model, **options
        )

    return recipe


@pytest.fixture(scope="module")
def one_trial(recipe, narrow, tmp_path_factory):
    """A sweep of one cut, from a trained model."""
    save_detector(narrow, path := tmp_path_factory.mktemp("narrow") / "narrow.safetensors")
    single = ("search.sp=1.2", "search.sr=0", "search.refit=false", "resources.cpus=1")
    return lambda *changes: recipe(*single, *changes, model=str(path))


@pytest.fixture(scope="module")
def swept(cluster, recipe):
    """A sweep, and the most GPU that its trials held at once."""
    held, progressed = [], Journal.progressed

    def watch(journal, trial, metrics):
        held.append(1 - ray.available_resources().get("GPU", 0))
        progressed(journal, trial, metrics)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "progressed", watch)
        return run_sweep(recipe(name="it's a test")), max(held)


def runs_of(name):
    tracker = connect_tracking()
    runs = list(tracker.search(tracker.client.get_experiment_by_name("calfnet").experiment_id, ""))
    (parent,) = (run for run in runs if run.info.run_name == name)
    children = [
        run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    ]
    assert len({run.info.run_name for run in children}) == len(children)
    return parent, {run.info.run_name: run for run in children}


def test_a_sweep_runs_every_stage_with_trials_sharing_the_gpu(swept):
    sweep, held = swept
    assert [trial.stage.kind for trial in sweep.trials] == ["dense", "sparse", *["pruned"] * 4]
    assert {trial.state for trial in sweep.trials} == {"finished"}
    assert held == 1
    dense, sparse, *pruned = sweep.trials
    assert all(t.stage.parent == (sparse if t.candidate.sr else dense).weights for t in pruned)
    assert sweep.best.candidate.sp == 4
    assert size_of(load_detector(sweep.weights))["gflops"] == sweep.best.metrics["gflops"]


def test_mlflow_holds_a_child_run_for_each_trial_with_its_evidence(swept):
    sweep, client = swept[0], connect_tracking().client
    parent, children = runs_of("it's a test")
    assert children.keys() == {trial.name for trial in sweep.trials}
    assert {run.info.status for run in (parent, *children.values())} == {"FINISHED"}
    best = children[sweep.best.name]
    assert parent.data.tags["calfnet.best_run"] == best.info.run_id
    assert parent.data.tags["calfnet.task"] == "calfnet-barn"
    assert (best.data.params["sp"], best.data.params["dataset"]) == (
        "4.0",
        sweep.best.stage.dataset,
    )
    assert {"gflops", "params", "val_map50", "test_map50", "latency_ms"} <= best.data.metrics.keys()
    assert [m.step for m in client.get_metric_history(best.info.run_id, "box_loss")] == [1, 2]
    files = [
        *client.list_artifacts(best.info.run_id),
        *client.list_artifacts(best.info.run_id, "model"),
    ]
    expected = {"batchnorm_scales.png", "model/weights.safetensors", "model/model.onnx"}
    assert expected <= {file.path for file in files}
    assert not client.search_registered_models()


def test_no_stage_is_computed_twice_within_or_between_sweeps(swept, recipe, monkeypatch):
    monkeypatch.setattr("ray.tune.Tuner", None)
    again = run_sweep(recipe(name="it's a test"))
    assert (again.run_id, again.best.weights) == (swept[0].run_id, swept[0].best.weights)
    assert len(runs_of("it's a test")[1]) == 6
    stricter = run_sweep(recipe("search.sp=2", name="another"))
    assert stricter.best.candidate.sp == 2
    dense = runs_of("another")[1]["dense"]
    assert len(connect_tracking().client.get_metric_history(dense.info.run_id, "box_loss")) == 2


def test_a_screened_sweep_picks_the_fastest_and_another_device_may_choose_anew(
    recipe, dense_file, monkeypatch, tmp_path
):
    search = ("search.screen=true", "search.sr=0", "search.sp=1.5,3", "search.drop=none,P5")
    screened = recipe(*search, "best.objective=latency", "name=timed", model=str(dense_file))
    sweep = run_sweep(screened)
    kinds = [trial.stage.kind for trial in sweep.trials]
    assert kinds[:4] == ["dense", "sparse", "screened", "screened"]
    assert 1 <= kinds.count("pruned") < kinds.count("screened")
    dense, *pruned = sweep.finalists
    assert sweep.best.metrics["latency_ms"] <= 1.03 * min(t.metrics["latency_ms"] for t in pruned)
    for trial in sweep.trials[2:]:
        speedup = dense.metrics["gflops"] / trial.metrics["gflops"]
        assert speedup == pytest.approx(trial.candidate.sp, rel=0.03)

    # A device on which the order is the other way round.
    slowest = max(pruned, key=lambda trial: trial.metrics["latency_ms"])
    times = [1 if trial is slowest else 50 for trial in sweep.finalists]
    latencies = [Latency(median_ms=each, p90_ms=each, runs=1) for each in times]
    monkeypatch.setattr("calfnet.sweep.timing.time_in_turns", lambda *_: latencies)
    shown = CliRunner().invoke(main, ["bench", "--sweep", "timed", "--runtime", "torch", "--json"])
    best = json.loads(shown.stdout)["best"]
    assert (best["name"], str(best["params"])) == (slowest.name, str(slowest.metrics["params"]))
    parent, children = runs_of("timed")
    assert parent.data.tags["calfnet.best_run"] == children[slowest.name].info.run_id
    assert {run.info.status for run in (parent, *children.values())} == {"FINISHED"}
    assert f"Ship {slowest.name}".encode() in fetch_report("timed")
    monkeypatch.setattr("ray.tune.Tuner", None)
    assert run_sweep(screened).best.name == slowest.name


def test_a_smaller_input_is_a_candidate_of_its_own(one_trial):
    sweep = run_sweep(one_trial("imgsz=96", "search.imgsz=64", "finetune.epochs=1", "name=sizes"))
    shelf = Shelf(open_store())
    sizes = {t.name: shelf.detector(t.weights).imgsz for t in sweep.trials if t.candidate}
    assert sizes == {"lamp-sp1.2-sr0": 96, "lamp-sp1.2-sr0-64px": 64}


def test_a_lost_worker_and_then_an_interrupt_lose_no_finished_epoch(one_trial, monkeypatch):
    recipe = one_trial("finetune.epochs=12", "resources.checkpoint_seconds=0", "name=shaken")
    seen, progressed = {}, Journal.progressed

    def disturb(journal, trial, metrics):
        progressed(journal, trial, metrics)
        epoch, is_new = metrics["epoch"], metrics["epoch"] not in seen
        seen.setdefault(epoch, set()).add(metrics.get("epoch_seconds"))
        if is_new and epoch == 4:
            for process in psutil.Process().children(recursive=True):
                if "ImplicitFunc" in " ".join(process.cmdline()):
                    process.kill()
        if is_new and epoch == 9:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(5)

    monkeypatch.setattr(Journal, "progressed", disturb)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(recipe)
    parent, children = runs_of("shaken")
    assert (parent.info.status, children["lamp-sp1.2-sr0"].info.status) == ("KILLED", "KILLED")

    assert run_sweep(recipe).best.state == "finished"
    parent, children = runs_of("shaken")
    assert (parent.info.status, len(children)) == ("FINISHED", 2)
    # An epoch that was computed twice took two different times.
    assert {epoch for epoch, times in seen.items() if len(times) > 1} <= {4, 9}
    assert not [key for key in open_store().keys("stages/") if key.endswith("checkpoint")]


def test_a_hopeless_trial_is_stopped_early_and_stays_stopped(recipe, dense_file, monkeypatch):
    # At sr 1 the penalty empties the network. A whole GPU each makes the trials take turns.
    search = ("search.sp=8", "search.sr=0,1", "search.method=lamp", "resources.gpus=1")
    lengths = ("imgsz=96", "finetune.epochs=14", "finetune.learning_rate=1e-6", "name=hopeless")
    hopeless = recipe(*search, *lengths, "resources.cpus=1", model=str(dense_file))
    *_, kept, stopped = run_sweep(hopeless).trials
    assert (kept.state, stopped.state, stopped.metrics["epoch"]) == ("finished", "stopped", 7)
    assert runs_of("hopeless")[1][stopped.name].info.status == "KILLED"
    monkeypatch.setattr("ray.tune.Tuner", None)
    assert run_sweep(hopeless).trials[-1].state == "stopped"


def test_a_trial_that_diverges_fails_alone_with_its_reason(one_trial):
    wild = ("sparse.optimizer=sgd", "sparse.learning_rate=1e30", "search.sr=0,0.001", "name=wild")
    sweep = run_sweep(one_trial(*wild))
    assert [trial.state for trial in sweep.trials] == ["finished", "failed", "finished"]
    failed = runs_of("wild")[1]["sparse-sr0.001"]
    assert failed.info.status == "FAILED"
    assert "diverged in epoch 1" in failed.data.tags["calfnet.reason"]


@pytest.mark.parametrize(
    ("change", "variables", "message"),
    [
        ("search.sp=3,900", {}, "sp 900 cannot be reached"),
        ("resources.gpus=4", {}, "resources.gpus is 4"),
        ("name=a", {"MLFLOW_TRACKING_URI": "http://127.0.0.1:9"}, "Cannot use MLflow"),
        ("name=a", {"CALFNET_STORE": "/dev/null/store"}, "Cannot use the store"),
    ],
)
def test_bad_input_is_refused_before_any_training(recipe, monkeypatch, change, variables, message):
    monkeypatch.setattr(workshop, "run_trials", None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(CalfnetError, match=message):
        run_sweep(recipe(change))


def test_a_model_of_other_classes_is_refused(recipe, narrow, tmp_path):
    save_detector(replace(narrow, classes=tuple("abcdef")), tmp_path / "other.safetensors")
    with pytest.raises(CalfnetError, match="the model's classes are a, b"):
        run_sweep(recipe(model=str(tmp_path / "other.safetensors")))


def test_the_report_opens_with_the_model_to_ship(swept, browse, tmp_path):
    sweep, page = swept[0], tmp_path / "report.html"
    assert CliRunner().invoke(main, ["report", sweep.name, "--out", str(page)]).exit_code == 0
    document = browse(page)
    assert document.findtext(".//h1") == "Sweep it's a test"
    assert (
        document.get_element_by_id("verdict")
        .text_content()
        .strip()
        .startswith(f"Ship {sweep.best.name}")
    )
    rows = document.get_element_by_id("trials").findall(".//tr")[1:]
    assert [row[0].text for row in rows] == [trial.name for trial in sweep.trials]
    assert "standing" in document.get_element_by_id("parts").text_content()
    addresses = document.xpath("//@src | //@href")
    assert len(addresses) == 3 + 6
    assert all(address.startswith("data:image/") for address in addresses)


def test_a_comparison_trains_each_seed_of_each_method_and_logs_its_table(one_trial):
    plan = ("compare.methods=random,depgraph", "compare.sp=1.2", "compare.seeds=2", "name=methods")
    recipe = one_trial(*plan, "finetune.epochs=1")
    parent, random, depgraph = run_comparison(recipe, dataset_of(recipe), "test")
    assert [len(row.runs) for row in (parent, random, depgraph)] == [2, 2, 2]
    assert parent.means()["gflops"] / random.means()["gflops"] == pytest.approx(1.2, rel=0.05)
    assert random.runs[0]["params"] != random.runs[1]["params"]
    run, children = runs_of("methods")
    assert len(children) == 2 + 4 + 4
    assert children["sparse-sr0.001-grouped-seed1"].info.status == "FINISHED"
    files = connect_tracking().client.list_artifacts(run.info.run_id)
    assert {file.path for file in files} == {"comparison.md", "comparison.csv"}

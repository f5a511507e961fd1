"""Whole sweeps, on a real Ray with two logical GPUs and real MLflow."""

import json
import os
import shutil
import signal
from dataclasses import replace

import optuna
import psutil
import pytest
import ray
from click.testing import CliRunner

from calfnet.cli import main
from calfnet.data.pen_dataset import pen_dataset
from calfnet.deploy.latency import Latency
from calfnet.deploy.runtimes import open_predictor
from calfnet.errors import CalfnetError
from calfnet.evaluation.accuracy import evaluate
from calfnet.models.detector import size_of
from calfnet.models.provenance import new_images, trained_on
from calfnet.models.record import TrainingRecord
from calfnet.models.weights import load_detector, save_detector
from calfnet.services.cluster import start_local_ray
from calfnet.store.objects import open_store
from calfnet.store.registry import fetch_report, promote, promote_file, resolve_model
from calfnet.store.sweep_runs import find_sweep, trial_runs
from calfnet.store.tracking import connect_tracking
from calfnet.sweep import pipeline
from calfnet.sweep.cache import StageCache
from calfnet.sweep.compare import run_comparison
from calfnet.sweep.loading import dataset_of, load_recipe
from calfnet.sweep.pipeline import run_sweep
from calfnet.sweep.run_logger import RunLogger
from calfnet.sweep.stages import pruning_trial
from calfnet.training.loop import OutOfMemoryError

pytestmark = pytest.mark.slow

LENIENT = ("best.max_drop=1", "best.max_class_drop=1")
SHORT = [
    *("imgsz=64", "dense.epochs=2", "sparse.epochs=1", "finetune.epochs=2"),
    *("search.sp=2,4", "search.sr=0,0.001", "search.method=lamp", "search.refit=false"),
    *("resources.gpus=1", "best.objective=gflops", "search.early_stopping=false", *LENIENT),
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CALFNET_HOME", str(home := tmp_path_factory.mktemp("sweeps")))
        patch.setenv("CALFNET_LOGICAL_GPUS", "1")
        start_local_ray(num_cpus=2, num_gpus=2)
        yield home
        ray.shutdown()


@pytest.fixture(autouse=True)
def calfnet_home(cluster):
    """One home for the module, as its workers have."""
    return cluster


@pytest.fixture(scope="module")
def recipe(pen_folder):
    def recipe(*changes, model="yolov8n"):
        return load_recipe("default", [*SHORT, *changes], data=str(pen_folder), model=str(model))

    return recipe


@pytest.fixture(scope="module")
def narrow_file(narrow, tmp_path_factory):
    save_detector(narrow, path := tmp_path_factory.mktemp("narrow") / "narrow.safetensors")
    return path


@pytest.fixture(scope="module")
def one_trial(recipe, narrow_file):
    """A sweep of one cut, with no dense training."""
    return lambda *changes: recipe("search.sp=1.2", "search.sr=0", *changes, model=narrow_file)


@pytest.fixture(scope="module")
def swept(cluster, recipe):
    return run_sweep(recipe("name=it's a test", "resources.gpus=0.5"))


@pytest.fixture(scope="module")
def searched(cluster, pen_folder, dense_file, profile_file):
    """The default recipe, shortened, with its real margins and in INT8."""
    profile = json.loads(profile_file.read_text()) | {"precision": "int8"}
    (path := cluster / "profile.json").write_text(json.dumps(profile))
    settings = ["name=searched", "task=searched", "search.sp=2..60", "search.trials=3"]
    settings += ["search.sr=0", "finetune.epochs=1", "resources.cpus=2"]
    settings += ["best.max_drop=0.03", f"best.profile={path}"]
    recipe = load_recipe("default", settings, data=str(pen_folder), model=str(dense_file))
    return run_sweep(recipe), recipe


def runs_of(name):
    tracker = connect_tracking()
    children = trial_runs(tracker, parent := find_sweep(tracker, name))
    assert len({run.info.run_name for run in children}) == len(children)
    return parent, {run.info.run_name: run for run in children}


def command(*words):
    result = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
    return json.loads(result.stdout) if result.exit_code == 0 else result.output


def on_events(monkeypatch, act):
    """Call `act` in the driver, after each of the workers' reports has been recorded."""
    record = RunLogger.record
    monkeypatch.setattr(RunLogger, "record", lambda self, e: record(self, e) or act(e))


def test_a_list_runs_each_of_its_values_from_the_right_parent(swept):
    assert sorted(t.kind for t in swept.trials) == ["dense", *["pruned"] * 4, "sparse"]
    assert {trial.state for trial in swept.trials} == {"finished"}
    assert {(t.name, t.parent) for t in swept.pruned} == {
        (f"sp{sp}-sr{sr}-lamp", "sparse-sr0.001" if sr else "dense")
        for sp in (2, 4)
        for sr in (0, 0.001)
    }
    assert len({trial.weights for trial in swept.trials}) == 6
    assert swept.best.settings["sp"] == 4
    assert size_of(load_detector(swept.weights))["gflops"] == swept.best.metrics["gflops"]


def test_mlflow_holds_a_child_run_for_each_trial_with_few_and_true_records(swept):
    client, (parent, children) = connect_tracking().client, runs_of("it's a test")
    assert children.keys() == {trial.name for trial in swept.trials}
    assert {run.info.status for run in (parent, *children.values())} == {"FINISHED"}
    best = children[swept.best.name]
    assert parent.data.tags["calfnet.best_run"] == best.info.run_id
    assert parent.data.tags["calfnet.task"] == "calfnet-barn"
    assert (best.data.params["sp"], best.data.params["imgsz"]) == ("4.0", "64")
    assert [each.dataset.digest for each in best.inputs.dataset_inputs] == [swept.dataset]
    expected = {"gflops", "val_map50/class/standing", "test_map50", "latency_ms"}
    assert expected <= best.data.metrics.keys()
    runs = (parent, *children.values())
    assert len({key for run in runs for key in (*run.data.params, *run.data.metrics)}) < 50
    assert [m.step for m in client.get_metric_history(best.info.run_id, "box_loss")] == [1, 2]
    files = [
        f.path for part in ("", "model") for f in client.list_artifacts(best.info.run_id, part)
    ]
    assert {"batchnorm_scales.png", "model/weights.safetensors", "model/model.onnx"} <= set(files)
    for trial in swept.pruned:
        model = client.get_logged_model(children[trial.name].data.tags["calfnet.model"])
        assert (model.status, model.source_run_id) == ("READY", children[trial.name].info.run_id)


def test_the_report_shows_its_scores_on_a_phone(swept, page, tmp_path):
    command("report", swept.name, "--out", str(file := tmp_path / "report.html"))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(file.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    score = page.locator("#trials th", has_text="val mAP50").first.bounding_box()
    assert score["x"] + score["width"] <= 390


def test_the_report_opens_with_the_model_to_ship_and_says_what_mattered(swept, browse, tmp_path):
    command("report", swept.name, "--out", str(page := tmp_path / "report.html"))
    document = browse(page)
    assert document.findtext(".//h1") == "Sweep it's a test"
    lead = document.get_element_by_id("verdict").text_content()
    assert lead.strip().startswith("We found a smaller model") and swept.best.name in lead
    rows = document.get_element_by_id("trials").findall(".//tr")[1:]
    assert [row[0].text for row in rows] == [trial.name for trial in swept.trials]
    assert [row[0].text for row in document.get_element_by_id("importances").iter("tr")][1] == "sp"
    assert "standing" in document.get_element_by_id("parts").text_content()
    addresses = document.xpath("//@src | //@href")
    assert len(addresses) == 3 + 6
    assert all(address.startswith("data:image/") for address in addresses)


def test_no_stage_is_computed_twice_and_deleting_a_sweep_spares_what_others_need(
    swept, recipe, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("ray.tune.Tuner", None)
        again = run_sweep(recipe("name=it's a test"))
    assert (again.run_id, again.best.weights) == (swept.run_id, swept.best.weights)
    assert len(runs_of("it's a test")[1]) == 6

    store = open_store()
    before = store.written_at("")
    other = run_sweep(recipe("search.sp=2,3", "search.sr=0", "name=other", "task=other"))
    assert other.trial("sp2-sr0-lamp").weights == swept.trial("sp2-sr0-lamp").weights
    assert (
        before.items()
        >= {k: t for k, t in store.written_at("stages/").items() if k in before}.items()
    )
    dense = runs_of("other")[1]["dense"]
    assert len(connect_tracking().client.get_metric_history(dense.info.run_id, "box_loss")) == 2

    weights = other.weights.read_bytes()
    promote("other", force=True)
    assert command("sweeps")["sweeps"][0]["name"] == "other"
    assert command("sweeps", "delete", "other")["runs"] == 4
    assert set(store.keys()) == set(before)
    assert "other" not in [each["name"] for each in command("sweeps")["sweeps"]]
    assert resolve_model("models:/calfnet-other@champion").read_bytes() == weights


def test_ranges_are_searched_and_trials_that_miss_real_margins_lose(searched, pen):
    sweep, _ = searched
    dense = sweep.dense.metrics
    finished = [trial for trial in sweep.pruned if trial.weights]
    missed = [t for t in finished if t.metrics["val_map50"] < dense["val_map50"] - 0.03]
    assert missed
    assert sweep.best not in missed
    assert sum("box_loss" in trial.metrics for trial in sweep.pruned) <= 3
    for trial in sweep.pruned:
        assert dense["gflops"] / trial.metrics["gflops"] >= trial.settings["sp"] * 0.999
        assert trial.curve[0][0] == 0 < trial.metrics["predicted_ms"]
    # The margins apply to the file that ships.
    shipped = StageCache(open_store()).export(missed[0].onnx)
    assert b"QuantizeLinear" in shipped.read_bytes()
    scores = evaluate(open_predictor(shipped), pen.split("val"), pen.classes)
    assert scores.map50 == pytest.approx(missed[0].metrics["val_map50"], abs=1e-3)
    with pytest.raises(CalfnetError, match="scores below its dense parent: mAP50"):
        promote("searched", trial=missed[0].name)
    assert promote("searched", force=True, trial=missed[0].name) == ("calfnet-searched", 1)


def test_the_study_opens_in_optuna_on_a_machine_that_has_only_the_store(searched, calfnet_home):
    shutil.rmtree(calfnet_home / "cache" / "studies")
    shown = command("sweeps", "show", "searched")
    study = optuna.load_study(study_name=None, storage=shown["study"])
    trials = {row["name"]: row for row in shown["trials"] if row["stage"] == "pruned"}
    assert {trial.user_attrs["name"] for trial in study.trials} == trials.keys()
    for trial in study.trials:
        row = trials[trial.user_attrs["name"]]
        assert (trial.params["sp"], trial.params.get("sr", 0)) == (row["sp"], row["sr"])
        assert (trial.value is not None) == (row["state"] == "finished")


def test_another_device_may_choose_anew(one_trial, profile_file, monkeypatch):
    timed = ("best.objective=latency", f"best.profile={profile_file}", "name=timed")
    recipe = one_trial("search.sp=1.2,1.5", "finetune.epochs=0", *timed)
    sweep = run_sweep(recipe)
    # The profile is another device's, so its predictions choose.
    assert (sweep.cost, sweep.best.name) == ("predicted_ms", "sp1.5-sr0-lamp")

    times = [1 if trial.name == "sp1.2-sr0-lamp" else 50 for trial in sweep.finalists]
    latencies = [Latency(median_ms=each, p90_ms=each, runs=1) for each in times]
    monkeypatch.setattr("calfnet.sweep.finalists.time_in_turns", lambda *_: latencies)
    best = command("bench", "--sweep", "timed", "--runtime", "openvino", "--precision", "int8")[
        "best"
    ]
    parent, children = runs_of("timed")
    assert parent.data.tags["calfnet.best_run"] == children[best["name"]].info.run_id
    assert {run.info.status for run in (parent, *children.values())} == {"FINISHED"}
    assert b"Best: sp1.2-sr0-lamp" in fetch_report("timed")
    monkeypatch.setattr("ray.tune.Tuner", None)
    assert run_sweep(recipe).best.name == best["name"] == "sp1.2-sr0-lamp"


def test_a_champion_learns_from_new_frames_and_footage_and_keeps_its_task(
    recipe, dense, pen, pen_folder, tmp_path
):
    half = trained_on(replace(dense, record=TrainingRecord()), pen.split("train")[:48])
    save_detector(half, weights := tmp_path / "half.safetensors")
    promote_file(str(weights), str(pen_folder), "yard")
    footage = pen_dataset(tmp_path / "footage", {"train": 2}, 8, 192, 5, animals=3, length=4.5)
    changes = [f"footage={tmp_path / 'footage'}", "search.sp=1.2", "search.sr=0"]
    changes += ["dense.epochs=1", "finetune.epochs=0", "imgsz=96"]
    sweep = run_sweep(recipe(*changes, model="models:/calfnet-yard@champion"))
    assert [trial.name for trial in sweep.trials[:2]] == ["labeller", "dense"]
    winner, labelled = load_detector(sweep.weights), dataset_of(recipe())
    assert [len(new_images(labelled, model)) for model in (half, winner)] == [48, 0]
    assert [len(new_images(footage, model)) for model in (half, winner)] == [16, 0]
    assert promote(sweep.run_id, force=True) == ("calfnet-yard", 2)


def test_a_smaller_input_and_training_settings_are_searched_too(recipe):
    searched = ("dense.learning_rate=1e-9,0.05", "dense.epochs=1", "finetune.epochs=0", "imgsz=96")
    sweep = run_sweep(recipe(*searched, "search.sp=2", "search.sr=0", "search.imgsz=64"))
    tried = [trial for trial in sweep.trials if trial.name.startswith("dense-")]
    assert {trial.settings["dense.learning_rate"] for trial in tried} == {1e-9, 0.05}
    best = max(tried, key=lambda trial: trial.metrics["val_map50"] + trial.metrics["val_map50_95"])
    assert sweep.dense.weights == best.weights
    cache = StageCache(open_store())
    sizes = {t.name: load_detector(cache.weights(t.weights)).imgsz for t in sweep.pruned}
    assert sizes == {"sp2-sr0-lamp": 96, "sp2-sr0-64px-lamp": 64}


def test_a_lost_worker_an_interrupt_and_a_time_budget_lose_no_finished_epoch(
    one_trial, monkeypatch
):
    recipe = one_trial("finetune.epochs=16", "resources.checkpoint_seconds=0", "name=shaken")
    seen, name = {}, "sp1.2-sr0-lamp"

    def disturb(event):
        for metrics in event.epochs:
            epoch, is_new = metrics["epoch"], metrics["epoch"] not in seen
            seen.setdefault(epoch, set()).add(metrics.get("epoch_seconds"))
            if is_new and epoch == 4:
                for process in psutil.Process().children(recursive=True):
                    if "ImplicitFunc" in " ".join(process.cmdline()):
                        process.kill()
            if is_new and epoch == 8:
                os.kill(os.getpid(), signal.SIGINT)
            if is_new and epoch == 12:
                monkeypatch.setattr("calfnet.sweep.runner.is_past", lambda deadline: True)
                monkeypatch.setattr("calfnet.sweep.pipeline.is_past", lambda deadline: True)

    on_events(monkeypatch, disturb)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(recipe)
    parent, children = runs_of("shaken")
    assert (parent.info.status, children[name].info.status) == ("KILLED", "KILLED")
    assert command("sweeps", "show", "shaken")["trials"][1]["epoch"] >= 1

    late = run_sweep(replace(recipe, max_minutes=60))
    assert (late.best, late.trial(name).state, late.trial(name).reason) == (
        None,
        "stopped",
        "out of time",
    )
    monkeypatch.undo()
    on_events(monkeypatch, disturb)
    assert run_sweep(recipe).best.state == "finished"
    parent, children = runs_of("shaken")
    assert [run.info.status for run in (parent, *children.values())] == ["FINISHED"] * 3
    # An epoch that was computed twice took two different times.
    assert {epoch for epoch, times in seen.items() if len(times) > 1} <= {4, 8, 12}
    assert not [key for key in open_store().keys("stages/") if key.endswith("checkpoint")]


def test_a_time_budget_that_has_run_out_starts_no_trial(one_trial, monkeypatch):
    monkeypatch.setattr("ray.tune.Tuner", None)
    sweep = run_sweep(one_trial("max_minutes=0.001", "name=late"))
    assert (sweep.pruned, sweep.best) == ([], None)
    assert "no pruning trial finished" in sweep.verdict


def test_a_slower_trial_stops_at_its_refit_keeps_no_model_and_stays_stopped(one_trial, monkeypatch):
    turns = ("search.early_stopping=true", "resources.cpus=2", "name=slower")
    recipe = one_trial("search.sp=1.1,1.5", "finetune.epochs=1", *turns)
    kept, stopped = run_sweep(recipe).pruned
    assert (kept.state, stopped.state, stopped.weights) == ("finished", "stopped", "")
    assert stopped.reason == f"{kept.name} qualifies and is faster"
    assert "box_loss" not in stopped.metrics
    assert runs_of("slower")[1][stopped.name].info.status == "KILLED"
    monkeypatch.setattr("ray.tune.Tuner", None)
    assert run_sweep(recipe).trials[-1].state == "stopped"


def test_a_trial_that_runs_out_of_memory_on_a_share_gets_a_whole_gpu(one_trial, monkeypatch):
    def crowded(context, config, report):
        if ray.tune.get_context().get_trial_resources().required_resources["GPU"] < 1:
            raise OutOfMemoryError("the GPU ran out of memory at batch 16.")
        pruning_trial(context, config, report)

    monkeypatch.setattr(pipeline, "pruning_trial", crowded)
    failures = []
    on_events(monkeypatch, lambda event: failures.append(event.out_of_memory))
    sweep = run_sweep(one_trial("resources.gpus=0.5", "finetune.epochs=0", "name=crowded"))
    assert (sum(failures), sweep.best.state) == (1, "finished")
    assert runs_of("crowded")[1][sweep.best.name].info.status == "FINISHED"


def test_a_parent_that_diverges_fails_with_its_reason_and_others_go_on(one_trial):
    wild = ("sparse.optimizer=sgd", "sparse.learning_rate=1e30", "search.sr=0,0.001", "name=wild")
    sweep = run_sweep(one_trial(*wild))
    assert [trial.state for trial in sweep.trials] == ["finished", "finished", "failed", "failed"]
    failed = runs_of("wild")[1]["sparse-sr0.001"]
    assert failed.info.status == "FAILED"
    assert "diverged in epoch 1" in failed.data.tags["calfnet.reason"]


def test_a_shortened_paper_recipe_runs_each_method_with_no_refit(narrow_file, pen_folder):
    short = ["sparse.epochs=1", "finetune.epochs=1", "search.sp=1.3", "search.sr=0.001", "imgsz=64"]
    sweep = run_sweep(load_recipe("paper", short, data=str(pen_folder), model=str(narrow_file)))
    assert {(t.settings["method"], t.parent, t.state) for t in sweep.pruned} == {
        (method, "sparse-sr0.001" + "-grouped" * (method == "depgraph"), "finished")
        for method in ("lamp", "magnitude", "slim", "random", "depgraph")
    }
    assert all(t.metrics["epoch"] == 1 and "predicted_ms" not in t.metrics for t in sweep.pruned)
    assert sweep.goal.shipped_precision == "fp32"


@pytest.mark.parametrize(
    ("change", "variables", "message"),
    [
        ("search.sp=3,900", {}, "sp 900 cannot be reached"),
        ("resources.gpus=4", {}, "resources.gpus is 4"),
        ("best.runtime=engine", {}, "tensorrt is not installed"),
        ("task=a/b", {}, "task is 'a/b'"),
        ("name=a", {"MLFLOW_TRACKING_URI": "http://127.0.0.1:9"}, "Cannot use MLflow"),
        ("name=a", {"CALFNET_STORE": "/dev/null/store"}, "Cannot use the store"),
    ],
)
def test_bad_input_is_refused_before_any_training(recipe, monkeypatch, change, variables, message):
    monkeypatch.setattr(pipeline, "run_trials", None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(CalfnetError, match=message):
        run_sweep(recipe(change))


def test_a_model_of_other_classes_is_refused(recipe, narrow, tmp_path):
    save_detector(replace(narrow, classes=tuple("abcdef")), tmp_path / "other.safetensors")
    with pytest.raises(CalfnetError, match="the model's classes are a, b"):
        run_sweep(recipe(model=tmp_path / "other.safetensors"))


def test_a_comparison_trains_each_seed_of_each_method_and_logs_its_table(one_trial):
    plan = ("compare.methods=random,depgraph", "compare.sp=1.2", "compare.seeds=2", "name=methods")
    recipe = one_trial(*plan, "finetune.epochs=1")
    parent, random, depgraph = run_comparison(recipe, dataset_of(recipe), "test")
    assert [len(row.runs) for row in (parent, random, depgraph)] == [2, 2, 2]
    assert parent.means()["gflops"] / random.means()["gflops"] == pytest.approx(1.2, rel=0.05)
    assert random.runs[0]["params"] != random.runs[1]["params"]
    tracker = connect_tracking()
    (run,) = tracker.search(tracker.experiment_id("calfnet"), "run_name = 'methods'")
    assert [each.info.status for each in trial_runs(tracker, run)] == ["FINISHED"] * (2 + 4 + 4)
    files = {file.path for file in tracker.client.list_artifacts(run.info.run_id)}
    assert {f"comparison{end}" for end in (".md", ".csv", "-scales.png", "-channels.png")} <= files
    assert {"map50/class/lying", "map50/lighting/day"} <= random.means().keys()

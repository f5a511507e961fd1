"""The stack of infra/ with a head and two workers: who gets in, sweeps, and failures."""

import json
import re
import shutil
import signal
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import boto3
import psutil
import pytest
import requests
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FakeMultiNodeProvider,
)

from calfnet.models.weights import save_detector
from calfnet.store.objects import open_store
from calfnet.store.tracking import connect_tracking
from calfnet.sweep.cache import StageCache
from tests.conftest import lacking
from tests.infra.compose import POSTGRES, ROOT, WORKERS, Stack
from tests.isolation import OUTSIDE, watching
from tests.waiting import until

pytestmark = pytest.mark.slow

SMALL = ["imgsz=64", "finetune.epochs=1", "search.sp=1.2", "search.sr=0", "search.method=lamp"]
SMALL += ["search.refit=false", "search.early_stopping=false", "resources.checkpoint_seconds=0"]
SMALL += ["best.objective=gflops"]
SMALL += ["best.max_drop=1", "best.max_class_drop=1", "best.max_slice_drop=1", "resources.cpus=1"]


def leaves_the_stack(attempt):
    """Compose's own name server would answer a lookup of the head."""
    address, _, name = attempt
    return address != OUTSIDE and name != b"\x04head"


@pytest.fixture(scope="module")
def services(isolated, weed, pen_folder):
    (initdb, *_) = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), "initdb"]
    if not shutil.which(initdb):
        lacking("PostgreSQL's server")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, watching() as attempts:
        stack = Stack(Path(folder), lambda: set(filter(leaves_the_stack, attempts())))
        try:
            script = f"PATH={Path(shutil.which(initdb)).parent}:$PATH {POSTGRES}"
            stack.start("postgres", command=["unshare", "--map-user=1", "sh", "-ec", script])
            for name in ("s3", "bucket"):
                stack.start(name)
            stack.wait("postgres")
            stack.start("mlflow")
            stack.start_ray()
            stack.wait("mlflow")
            assert stack.exit_status("bucket") == 0
            imported = stack.client("calfnet", "data", "import", pen_folder, "--name", "barn")
            assert imported.returncode == 0, imported.stderr
            yield stack
        finally:
            stack.stop()


@pytest.fixture
def stack(services, monkeypatch):
    """The services with all of Ray running, and this process set up as their client."""
    for name, value in services.client_variables().items():
        if not name.startswith("RAY_"):
            monkeypatch.setenv(name, value)
    services.start_ray()
    yield services
    for name in [name for name in services.processes if name.startswith("driver")]:
        print(services.log(name))
        services.kill(name)


@pytest.fixture(scope="module")
def sweep(narrow, tmp_path_factory):
    """The command for a small sweep, by default of one cut of a narrow model."""
    save_detector(narrow, path := tmp_path_factory.mktemp("narrow") / "narrow.safetensors")

    def sweep(name, *settings, model=path):
        options = [f"--set={setting}" for setting in (*SMALL, *settings)]
        return ["calfnet", "sweep", "--data=barn", f"--name={name}", f"--model={model}", *options]

    return sweep


def runs_of(name):
    """A sweep's runs by name. Its own is under "sweep"."""
    tracker = connect_tracking()
    experiment = tracker.client.get_experiment_by_name("calfnet")
    runs = list(tracker.search(experiment.experiment_id, "")) if experiment else []
    parents = {run.info.run_id: run for run in runs if run.info.run_name == name}
    named = [("sweep", run) for run in parents.values()]
    named += [
        (r.info.run_name, r) for r in runs if r.data.tags.get("mlflow.parentRunId") in parents
    ]
    assert len(dict(named)) == len(named), "a run is doubled"
    return dict(named)


def training(name):
    """The runs of a sweep's cut models that have trained an epoch."""
    runs = runs_of(name).values()
    return [r for r in runs if "box_loss" in r.data.metrics and r.data.params["stage"] != "dense"]


def trials_by_node(stack):
    return Counter(
        name for name in WORKERS for process in stack.processes_of(name) if is_trial(process)
    )


def is_trial(process):
    with suppress(psutil.Error):
        return process.name().startswith("ray::Implicit")


def finish(stack, driver):
    assert stack.exit_status(driver) == 0, stack.log(driver)
    return stack.log(driver)


def test_requests_without_credentials_are_refused(stack):
    job = requests.post(f"http://{OUTSIDE}:8265/api/jobs/", json={"entrypoint": "true"})
    runs = requests.get("http://127.0.0.1:5000/api/2.0/mlflow/experiments/get?experiment_id=0")
    objects = requests.get(f"http://{OUTSIDE}:8333/calfnet")
    assert [job.status_code, runs.status_code, objects.status_code] == [401, 401, 403]
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://{OUTSIDE}:8888/buckets/calfnet/")


def test_the_doctor_reaches_every_node_and_names_its_gpus(stack):
    done = stack.client("ray", "job", "submit", "--", "calfnet", "doctor", "--json")
    checks = json.loads(re.search(r'^\{"ok".*', done.stdout, re.MULTILINE)[0])["checks"]
    assert len({check["where"] for check in checks}) == 4
    assert [check for check in checks if not check["ok"]] == []
    details = {check["detail"] for check in checks if check["part"] == "GPUs"}
    assert details == {"logical", "none: trials use the CPU"}


def test_a_sweep_spreads_over_the_workers_and_is_promoted_from_outside(stack, sweep):
    settings = ["dense.epochs=2", "resources.dense_gpus=2", "search.sp=4,6", "finetune.epochs=8"]
    _, _, *options = sweep("spread", *settings, model="yolov8n")
    code = shutil.copytree(ROOT / "jobs", stack.folder / "code" / "jobs").parent
    job = ["--working-dir", code, "--", "python", "jobs/prune_sweep.py", *options]
    done = stack.client("ray", "job", "submit", *job)
    assert done.returncode == 0, done.stdout
    assert "Training on 2 GPUs" in done.stdout
    assert "gave up" not in done.stdout
    assert len({run.data.tags["calfnet.ran_on"] for run in training("spread")}) == 2
    assert all((stack.folder / name / ".calfnet/cache/images").is_dir() for name in WORKERS)

    promoted = stack.client("calfnet", "promote", "spread", "--json")
    assert json.loads(promoted.stdout or "{}").get("version") == 1, promoted.stderr
    shown = done.stdout + stack.client("ray", "job", "list").stdout + str(runs_of("spread"))
    shown += "".join(log.read_text() for log in stack.folder.glob("*/log"))
    assert [name for name, secret in stack.secrets.items() if secret in shown] == []


def test_trials_pack_as_asked_and_ctrl_c_ends_them_all(stack, sweep):
    settings = ["search.sp=1.1,1.2,1.3,1.4,1.5", "finetune.epochs=10000", "resources.gpus=0.5"]
    driver = stack.on_head(*sweep("packed", *settings, "resources.checkpoint_seconds=60"))
    until(lambda: len(training("packed")) >= 4)
    assert trials_by_node(stack) == {"one": 2, "two": 2}
    stack.processes[driver].send_signal(signal.SIGINT)
    assert stack.exit_status(driver) == 1
    assert [run.info.status for run in training("packed")] == ["KILLED"] * 4
    assert "RUNNING" not in {run.info.status for run in runs_of("packed").values()}
    until(lambda: not trials_by_node(stack))


def test_a_trial_outlives_its_node_its_driver_its_head_and_both_services(stack, sweep):
    epochs = 70
    command = sweep("shaken", f"finetune.epochs={epochs}", "finetune.seed=1")

    def epoch():
        return max((run.data.metrics["epoch"] for run in training("shaken")), default=0)

    def goes_on():
        start = epoch()
        until(lambda: epoch() >= start + 3)

    driver = stack.on_head(*command)
    goes_on()
    ids = {name: run.info.run_id for name, run in runs_of("shaken").items()}

    (lost,) = trials_by_node(stack)
    stack.kill(lost)
    goes_on()
    assert trials_by_node(stack).keys() == WORKERS.keys() - {lost}

    stack.kill(driver)
    until(lambda: not trials_by_node(stack))
    driver = stack.on_head(*command)
    goes_on()

    stack.kill("head", driver, *WORKERS.keys() - {lost})
    stack.start_ray()
    driver = stack.on_head(*command)
    goes_on()

    store = open_store()
    stack.kill("mlflow")
    until(lambda: "MLflow is not taking records" in stack.log(driver))
    before = store.written_at("stages/")
    until(lambda: store.written_at("stages/") != before)
    stack.kill("s3")
    stack.start("mlflow")
    stack.wait("mlflow")
    until(lambda: epoch() == epochs)
    until(lambda: "store/weights/" in stack.log(driver))  # The finished stage meets the outage.
    assert training("shaken")[0].info.status == "RUNNING"
    stack.start("s3")
    finish(stack, driver)

    runs, (trial,) = runs_of("shaken"), training("shaken")
    assert ids.items() <= {name: run.info.run_id for name, run in runs.items()}.items()
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    outputs = map(StageCache(store).output, {key.split("/")[1] for key in store.keys("stages/")})
    (kept,) = (each.history for each in outputs if each and len(each.history) == epochs)
    # An epoch that was computed twice took two different times.
    logged = connect_tracking().client.get_metric_history(trial.info.run_id, "epoch_seconds")
    repeated = [
        point.step for point in logged if point.value != kept[point.step - 1]["epoch_seconds"]
    ]
    print(f"Repeated epochs: {repeated}")
    assert len(repeated) <= 3
    assert {point.step for point in logged} == set(range(1, epochs + 1))
    assert len(logged) <= epochs + len(repeated)


def test_two_sweeps_share_a_stage_which_is_mended_when_damaged(stack, sweep):
    def weights(log):
        return Path(json.loads(re.search(r'^\{"name".*', log, re.MULTILINE)[0])["best"]["weights"])

    settings = ["finetune.epochs=20", "finetune.seed=2", "task=duplicates"]
    commands = [[*sweep(name, *settings), "--json"] for name in ("left", "right")]
    left, right = (weights(finish(stack, each)) for each in [stack.on_head(*c) for c in commands])
    assert left.read_bytes() == right.read_bytes()
    assert all("calfnet.ran_on" in training(name)[0].data.tags for name in ("left", "right"))
    assert stack.client("calfnet", "promote", "left").returncode == 0

    store, client = open_store(), boto3.client("s3")
    where = {"Bucket": "calfnet", "Key": f"store/weights/{left.parent.name}.safetensors"}
    client.put_object(**where, Body=b"rot", Metadata=client.head_object(**where)["Metadata"])
    ended = [key for key in store.keys("stages/") if key.endswith("output.json")]
    for key in (leftovers := [key.replace("output.json", "checkpoint") for key in ended]):
        store.write(key, b"late")
    log = finish(stack, stack.on_head(*commands[0]))
    assert "is damaged, so the stage is computed again" in log
    assert (
        store.read(f"weights/{weights(log).parent.name}.safetensors") == weights(log).read_bytes()
    )
    assert not set(leftovers) & set(store.keys("stages/"))
    served = stack.client("calfnet", "info", "models:/calfnet-duplicates@champion")
    assert served.returncode == 0, served.stderr


def test_a_sweep_makes_the_autoscaler_start_workers_from_none(stack, sweep):
    kinds = {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "gpu": {"resources": {"CPU": 1, "GPU": 1}, "node_config": {}, "max_workers": 2},
    }
    # Ray's real autoscaler, with its provider that starts nodes as processes.
    module = f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"
    provider = {"type": "external", "module": module, "gcs_address": f"{OUTSIDE}:6379"}
    provider |= {"launch_multiple": True, "use_node_id_as_ip": True}
    provider |= {"head_node_id": FAKE_HEAD_NODE_ID, "disable_node_updaters": True}
    provider |= {"disable_launch_config_check": True}
    config = {"cluster_name": "growing", "provider": provider, "auth": {}, "max_workers": 2}
    config |= {"available_node_types": kinds, "head_node_type": "ray.head.default"}
    config |= {f"{kind}setup_commands": [] for kind in ("", "head_", "worker_")}
    config |= {"cluster_synced_files": [], "file_mounts": {}}
    (path := stack.folder / "growing.yaml").write_text(yaml.safe_dump(config))
    variables = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
    variables |= {
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_NODE_TYPE_NAME": "ray.head.default",
    }
    variables |= {"RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID}
    stack.kill("head", *WORKERS)
    stack.start("head", extra=[f"--autoscaling-config={path}"], variables=variables)
    try:
        stack.wait("head")
        settings = ["search.sp=1.1,1.3", "finetune.epochs=10000", "finetune.seed=3"]
        driver = stack.on_head(*sweep("growing", *settings))
        until(lambda: len(training("growing")) == 2 or stack.processes[driver].poll() is not None)
        assert len(training("growing")) == 2
        assert "Asking the autoscaler for a worker with a GPU" in stack.log(driver)
    finally:
        stack.kill("head")


def test_secrets_are_private_and_made_once(services):
    stack = services
    before = (stack.folder / ".env").read_text()
    assert stack.client("python", "make_secrets.py").returncode == 1
    assert (stack.folder / ".env").read_text() == before
    assert {(stack.folder / n).stat().st_mode & 0o777 for n in (".env", "client.env")} == {0o600}

import math
import os
import pickle
import socket
import subprocess
import sys
import time
import uuid

import pytest

from calfnet.errors import CalfnetError
from calfnet.services.processes import free_ports
from calfnet.store.tracking import connect_tracking
from tests.relay import Relay

AWKWARD = 'pen 1\' or "x" = `y` %_\\ kälber'


@pytest.fixture(params=["sqlite", "server"])
def tracker(request):
    request.getfixturevalue("mlflow_uri" if request.param == "server" else "mlflow_database")
    return connect_tracking()


@pytest.fixture
def experiment():
    return uuid.uuid4().hex


def runs_of(tracker, experiment):
    found = tracker.client.get_experiment_by_name(experiment)
    return tracker.client.search_runs([found.experiment_id])


def test_a_run_holds_what_was_logged(tracker, experiment, tmp_path):
    (tmp_path / "weights").write_text("content")
    run = tracker.open_run(experiment, "key", AWKWARD, params={"sp": 2.5}, tags={"kind": True})
    run.log_metrics({"loss": 2}, step=1)
    run.log_metrics({"loss": 1, "odd": math.nan}, step=2)
    run.log_file(tmp_path / "weights", "model")
    run.finish("FAILED", "diverged")

    found = tracker.client.get_run(run.id)
    assert (found.info.run_name, found.info.status) == (AWKWARD, "FAILED")
    assert found.data.params == {"sp": "2.5"}
    assert (found.data.tags["kind"], found.data.tags["calfnet.reason"]) == ("True", "diverged")
    history = tracker.client.get_metric_history(run.id, "loss")
    assert [(point.step, point.value) for point in history] == [(1, 2), (2, 1)]
    tracker.client.download_artifacts(run.id, "model/weights", str(tmp_path))
    assert (tmp_path / "model" / "weights").read_text() == "content"


def test_a_key_names_one_run_under_each_parent_in_any_process(tracker, experiment):
    first, second = (tracker.open_run(experiment, key, "sweep") for key in (AWKWARD, "other"))
    children = [tracker.open_run(experiment, "dense", "dense", run) for run in (first, second)]
    first.finish("KILLED")
    script = """import pickle, sys
from calfnet.store.tracking import connect_tracking
tracker = connect_tracking()
parent = tracker.open_run(sys.argv[1], sys.argv[2], "sweep")
print(tracker.open_run(sys.argv[1], "dense", "dense", parent).id)
pickle.load(sys.stdin.buffer).log_metrics({"remote": 1})
"""
    command = [sys.executable, "-c", script, experiment, AWKWARD]
    printed = subprocess.check_output(command, input=pickle.dumps(children[1]))
    assert printed.decode().split() == [children[0].id]
    assert len(runs_of(tracker, experiment)) == 4
    assert tracker.client.get_run(first.id).info.status == "RUNNING"
    assert tracker.client.get_run(children[1].id).data.metrics == {"remote": 1}


def test_only_running_children_are_closed(tracker, experiment):
    parent, other = (tracker.open_run(experiment, name, name) for name in ("parent", "other"))
    tracker.open_run(experiment, "done", "done", parent).finish()
    tracker.open_run(experiment, "busy", "busy", parent)
    tracker.open_run(experiment, "cousin", "cousin", other)
    tracker.close_children(parent, "KILLED")
    ended = {run.info.run_name: run.info.status for run in runs_of(tracker, experiment)}
    assert {name: status for name, status in ended.items() if status != "RUNNING"} == {
        "done": "FINISHED",
        "busy": "KILLED",
    }


def test_a_refused_record_is_reported_and_holds_nothing_up(tracker, experiment, capsys):
    run = tracker.open_run(experiment, "key", "run")
    run.log_metrics({"mAP@50(B)": 1})
    run.log_metrics({"map50": 1})
    assert "mAP@50(B)" in capsys.readouterr().err
    assert tracker.client.get_run(run.id).data.metrics == {"map50": 1}


def test_a_record_that_never_goes_in_blocks_no_other_and_is_offered_again(
    tracker, experiment, monkeypatch, capsys
):
    run = tracker.open_run(experiment, "key", "run")
    with monkeypatch.context() as patch:
        patch.setattr(tracker.client, "log_inputs", lambda *_: 1 / 0)
        run.log_dataset("barn", "0123")
        run.log_metrics({"map50": 1})
        assert "kept aside" in capsys.readouterr().err
        assert tracker.outbox.wait(0)
        assert tracker.client.get_run(run.id).data.metrics == {"map50": 1}
    monkeypatch.setattr("calfnet.store.outbox.ASIDE_SECONDS", 0)
    connect_tracking()
    (used,) = tracker.client.get_run(run.id).inputs.dataset_inputs
    assert (used.dataset.name, used.dataset.digest) == ("barn", "0123")


def test_a_deleted_experiment_is_reported(tracker, experiment):
    tracker.client.delete_experiment(tracker.client.create_experiment(experiment))
    with pytest.raises(CalfnetError, match="mlflow experiments restore"):
        tracker.open_run(experiment, "key", "run")


def test_an_outage_delays_records_and_loses_none(mlflow_uri, experiment, tmp_path, monkeypatch):
    with Relay(mlflow_uri) as relay:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", relay.url)
        tracker = connect_tracking()
        parent = tracker.open_run(experiment, "sweep", "sweep")
        with relay.cut():
            started = time.monotonic()
            child = tracker.open_run(experiment, "trial", "trial", parent)
            for step in range(20):
                child.log_metrics({"loss": step}, step)
            (tmp_path / "weights").write_text("content")
            child.log_file(tmp_path / "weights")
            (tmp_path / "weights").unlink()
            child.finish()
            assert time.monotonic() - started < 3
        assert len(tracker.client.get_metric_history(child.id, "loss")) == 20
        assert [file.path for file in tracker.client.list_artifacts(child.id)] == ["weights"]
        assert [run.info.status for run in runs_of(tracker, experiment)] == ["FINISHED", "RUNNING"]


def test_the_next_command_sends_what_a_killed_one_could_not(mlflow_uri, experiment, monkeypatch):
    script = """import os, sys
from calfnet.store.tracking import connect_tracking
run = connect_tracking().open_run(sys.argv[1], "key", "run")
print(run.id, flush=True)
input()
run.log_metrics({"map50": 0.5})
os._exit(1)
"""
    with Relay(mlflow_uri) as relay:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", relay.url)
        command = [sys.executable, "-c", script, experiment]
        with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True) as process:
            run_id = process.stdout.readline().strip()
            with relay.cut():
                assert "wait on disk" in process.communicate("\n")[1]
        assert connect_tracking().client.get_run(run_id).data.metrics == {"map50": 0.5}


def test_an_unreachable_server_is_reported_without_its_password(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_ports(0)[0]}")
    with pytest.raises(CalfnetError, match="Connection refused") as caught:
        connect_tracking()
    assert "hunter2" not in str(caught.value)


def test_a_server_that_never_answers_is_reported_in_seconds(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        with pytest.raises(CalfnetError, match="timed out"):
            connect_tracking()


def test_the_embedded_mode_writes_only_under_its_home(mlflow_database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tracker = connect_tracking()
    run = tracker.open_run("calfnet", "key", "run")
    run.log_file(__file__)
    assert (tracker.shared, tracker.run_url(run), os.listdir()) == (False, None, [])  # noqa: PTH208


def test_a_resumed_run_has_each_point_of_its_curves_once(mlflow_uri, experiment):
    script = """import sys
from calfnet.store.tracking import connect_tracking
run = connect_tracking().open_run(sys.argv[1], "key", "run")
for step in (1, 2):
    run.log_metrics({"loss": 1 / step}, step)
"""
    subprocess.run([sys.executable, "-c", script, experiment], check=True)
    tracker = connect_tracking()
    run = tracker.open_run(experiment, "key", "run")
    for step in (1, 2, 3):
        run.log_metrics({"loss": 1 / step}, step)
    assert [point.step for point in tracker.client.get_metric_history(run.id, "loss")] == [1, 2, 3]

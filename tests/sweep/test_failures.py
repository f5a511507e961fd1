"""Cutting a sweep short. tests/infra/test_stack.py takes nodes and services away from one."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import ray

from calfnet.services.cluster import start_local_ray
from calfnet.store.objects import open_store
from calfnet.store.tracking import connect_tracking
from calfnet.sweep.recipe import Resources
from calfnet.sweep.resources import ready_cluster
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.stages import Stage
from calfnet.sweep.trial import Trial
from calfnet.sweep.tuning import run_trials
from calfnet.training.settings import Training
from tests.waiting import until


def processes_with(home):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("CALFNET_HOME") == str(home):
                found.append(process)
    return found


@pytest.mark.parametrize("gpus", [0, pytest.param(2, marks=pytest.mark.stack)])
def test_ctrl_c_leaves_no_process_and_no_run_running(
    mlflow_database, calfnet_home, pen_folder, gpus
):
    settings = ["imgsz=64", "dense.epochs=10000", "search.sp=2", "search.drop=none"]
    settings += ["resources.cpus=1", "resources.dense_gpus=2"]
    command = [sys.executable, "-m", "calfnet", "sweep", "--model=yolov8n", f"--data={pen_folder}"]
    with subprocess.Popen(
        [*command, *(f"--set={setting}" for setting in settings)],
        env=os.environ | {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 2, "GPU": gpus})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as sweep:
        try:
            assert any("dense: epoch" in line for line in sweep.stderr)
            assert len(processes_with(calfnet_home)) > 3
            os.killpg(sweep.pid, signal.SIGINT)  # as a terminal does
            printed, said = sweep.communicate(timeout=120)
            until(lambda: not processes_with(calfnet_home), 60)
        finally:
            for process in processes_with(calfnet_home):
                process.kill()
    assert (sweep.returncode, printed, "Traceback" in said) == (1, "", False), said
    tracker = connect_tracking()
    runs = tracker.search(tracker.client.get_experiment_by_name("calfnet").experiment_id, "")
    assert [run.info.status for run in runs] == ["KILLED", "KILLED"]


def test_past_the_deadline_a_trial_keeps_its_checkpoint_and_no_other_starts(monkeypatch):
    def endless(stage, store, report, checkpoints):
        for epoch in range(1, 10_000):
            checkpoints.save(b"state")
            report({"epoch": epoch})

    class Clock:
        """An observer under whose eyes the time runs out."""

        began = ended = staticmethod(lambda trial: None)

        def progressed(self, trial, metrics):
            monkeypatch.setattr("calfnet.sweep.tuning._Feed.is_late", lambda feed: True)

    stages = [Stage(dataset="", parent="", training=Training(seed=seed)) for seed in range(3)]
    trials, store = [Trial(name="trial", stage=stage) for stage in stages], open_store()
    start_local_ray(num_cpus=1)
    try:
        cluster, deadline = ready_cluster(Resources()), time.monotonic() + 3600
        run_trials(trials, 3, cluster, store, Clock(), deadline=deadline, compute=endless)
    finally:
        ray.shutdown()
    assert {(trial.state, trial.reason) for trial in trials} == {("stopped", "out of time")}
    kept = [Shelf(store).checkpoints(stage.key).load() for stage in stages]
    assert kept == [b"state", None, None]

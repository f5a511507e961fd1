"""Cutting a sweep short. tests/infra/test_stack.py takes nodes and services away from one."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from calfnet.store.tracking import connect_tracking
from tests.waiting import until

pytestmark = pytest.mark.slow


def processes_with(home):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("CALFNET_HOME") == str(home):
                found.append(process)
    return found


@pytest.mark.parametrize("gpus", [0, 2])
def test_ctrl_c_leaves_no_process_and_no_run_running(
    mlflow_database, calfnet_home, pen_folder, gpus
):
    settings = [
        "imgsz=64",
        "dense.epochs=10000",
        "search.sp=2",
        "search.drop=none",
        "dense.patience=0",
        "best.objective=gflops",
    ]
    settings += ["resources.cpus=1", "resources.dense_gpus=2"]
    command = [sys.executable, "-m", "calfnet", "sweep", "--model=yolov8n", f"--data={pen_folder}"]
    with subprocess.Popen(
        [*command, *(f"--set={setting}" for setting in settings)],
        env=os.environ
        | {
            "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 2, "GPU": gpus}),
            "CALFNET_LOGICAL_GPUS": "1",
        },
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

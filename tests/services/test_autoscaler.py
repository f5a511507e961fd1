import os
import subprocess
import sys

import pytest
import yaml

WAIT = """import functools, sys
from ray._private import parameter
from calfnet.services.cluster import ask_autoscaler, start_local_ray
parameter.RayParams = functools.partial(parameter.RayParams, autoscaling_config=sys.argv[1])
start_local_ray(num_cpus=0, num_gpus=0)
print(ask_autoscaler("CPU"))
ask_autoscaler("GPU")
"""


@pytest.mark.slow
def test_a_wait_for_a_worker_gives_the_cloud_s_answer_and_ends(tmp_path, pytestconfig):
    kinds = {
        "head": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "gpu": {"resources": {"GPU": 1}, "node_config": {}, "max_workers": 1},
    }
    provider = {"type": "external", "module": "tests.services.refusing_cloud.RefusingCloud"}
    config = {"cluster_name": "refused", "provider": provider, "auth": {}, "max_workers": 1}
    config |= {"available_node_types": kinds, "head_node_type": "head"}
    config |= {f"{kind}setup_commands": [] for kind in ("", "head_", "worker_")}
    config |= {"cluster_synced_files": [], "file_mounts": {}}
    (path := tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))
    variables = {
        "PYTHONPATH": str(pytestconfig.rootpath),
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": "head",
        "RAY_NODE_TYPE_NAME": "head",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "CALFNET_WORKER_WAIT_MINUTES": "0.25",
    }
    command = [sys.executable, "-c", WAIT, path]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=200
    )
    assert "False" in done.stdout.split(), done.stderr  # No kind of node has a CPU.
    cause = "a node of type gpu could not be started (not authorized to perform iam:PassRole)"
    assert f"Waiting for a worker: {cause}" in done.stderr
    assert f"CalfnetError: no worker with a GPU joined in 0.25 minutes: {cause}" in done.stderr

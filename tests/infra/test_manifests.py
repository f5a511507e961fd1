"""The files of infra/ and cluster/ against the schemas that packages publish."""

import os
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.command_runner import _with_interactive
from ray.autoscaler._private.util import prepare_config, validate_config

ROOT = Path(__file__).parents[2]


def launcher_file(name):
    return yaml.safe_load((ROOT / "cluster" / f"{name}.yaml").read_text())


def test_compose_follows_its_specification_and_publishes_on_loopback():
    path = ROOT / "infra" / "compose.yaml"
    schema = ["--builtin-schema", "vendor.compose-spec"]
    subprocess.run([sys.executable, "-m", "check_jsonschema", *schema, path], check=True)
    services = yaml.safe_load(path.read_text())["services"].values()
    addresses = [port.rsplit(":", 2)[0] for each in services for port in each.get("ports", [])]
    assert addresses == ["${CALFNET_BIND:-127.0.0.1}"] * 3
    ours = [each for each in services if each["image"] == "calfnet"]
    policies = sorted(("build" in each, each["pull_policy"]) for each in ours)
    assert policies == [(False, "never")] * 4 + [(True, "build")]


@pytest.mark.parametrize("name", ["aws", "on-premises"])
def test_launcher_files_follow_rays_schema(name):
    config = launcher_file(name)
    validate_config(prepare_config(config))
    assert config["auth_mode"] == "token"


@pytest.mark.parametrize("name", ["aws", "on-premises"])
def test_the_launcher_s_workers_get_their_gpus_and_ray_chooses_their_threads(name, tmp_path):
    config = launcher_file(name)
    assert "--gpus=all" in config["docker"]["worker_run_options"]
    (tmp_path / ".bashrc").write_text('ray() { echo "ray $1 with [$OMP_NUM_THREADS]"; }')
    for kind in ("head", "worker"):
        command = config[f"{kind}_start_ray_commands"][-1].replace("/opt/calfnet", ".")
        shell = " ".join(_with_interactive(command.replace("/etc/calfnet.env", os.devnull)))
        variables = {"HOME": tmp_path, "PATH": os.defpath}
        done = subprocess.run(
            shell, shell=True, env=variables, capture_output=True, start_new_session=True
        )
        assert done.stdout.endswith(b"ray start with []\n")


def test_on_aws_the_head_may_start_workers_with_their_role_and_a_recent_image():
    resources = yaml.safe_load((ROOT / "cluster" / "aws-roles.yaml").read_text())["Resources"]
    parts = {name: each["Properties"] for name, each in resources.items()}
    roles = {
        each["InstanceProfileName"]: each["Roles"][0]["Ref"]
        for each in parts.values()
        if "InstanceProfileName" in each
    }
    nodes = [each["node_config"] for each in launcher_file("aws")["available_node_types"].values()]
    head, worker = (roles[node["IamInstanceProfile"]["Name"]] for node in nodes)
    statements = parts[head]["Policies"][0]["PolicyDocument"]["Statement"]
    passed = [each["Resource"] for each in statements if each["Action"] == "iam:PassRole"]
    assert passed == [{"Fn::GetAtt": [worker, "Arn"]}]
    assert all(node["ImageId"].endswith("/latest/ami-id") for node in nodes)


def test_kuberays_pods_follow_the_schema_of_kubernetes():
    standing, job = (
        yaml.safe_load((ROOT / "cluster" / f"kuberay-{name}.yaml").read_text())["spec"]
        for name in ("cluster", "job")
    )
    assert job["rayClusterSpec"] == standing
    assert standing["authOptions"] == {"mode": "token"}
    for group in [standing["headGroupSpec"], *standing["workerGroupSpecs"]]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.34", strict=True)

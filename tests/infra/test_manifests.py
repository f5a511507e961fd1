"""The files of infra/ and cluster/ against the schemas that packages publish."""

import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

ROOT = Path(__file__).parents[2]


def test_compose_follows_its_specification_and_publishes_on_loopback():
    path = ROOT / "infra" / "compose.yaml"
    schema = ["--builtin-schema", "vendor.compose-spec"]
    subprocess.run([sys.executable, "-m", "check_jsonschema", *schema, path], check=True)
    services = yaml.safe_load(path.read_text())["services"].values()
    addresses = [port.rsplit(":", 2)[0] for each in services for port in each.get("ports", [])]
    assert addresses == ["${CALFNET_BIND:-127.0.0.1}"] * 3


@pytest.mark.parametrize("name", ["aws", "on-premises"])
def test_launcher_files_follow_rays_schema(name):
    config = yaml.safe_load((ROOT / "cluster" / f"{name}.yaml").read_text())
    validate_config(prepare_config(config))
    assert config["auth_mode"] == "token"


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

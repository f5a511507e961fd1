import json
import os

import pytest

from calfnet import threads

JOB = {threads.JOB_VARIABLE: json.dumps({"runtime_env": {}, "metadata": {}})}
ASKED = {threads.JOB_VARIABLE: json.dumps({"runtime_env": {"env_vars": {"OMP_NUM_THREADS": "1"}}})}
ONE = {"OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        pytest.param({}, "8", id="nothing set"),
        pytest.param(ONE, "1", id="the user's choice"),
        pytest.param(ONE | JOB, "8", id="what a job inherits"),
        pytest.param(ONE | ASKED, "1", id="what a job asked for"),
        pytest.param(ONE | JOB | {threads.CLAIMED_VARIABLE: "1"}, "1", id="a job's child"),
    ],
)
def test_every_core_is_used_unless_someone_chose_otherwise(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    threads.claim_cores()
    assert os.environ["OMP_NUM_THREADS"] == expected


@pytest.mark.parametrize(("quota", "cores"), [("max", 32), ("450000", 4), ("50000", 1)])
def test_a_container_s_limit_counts_and_not_its_host_s_cores(quota, cores, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(threads, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    assert threads.usable_cores() == cores

"""How many threads a process computes with."""

import json
import os
from contextlib import suppress
from pathlib import Path

import psutil

JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # Ray gives it to a submitted job's driver.
# Tells child processes that the number of threads is settled.
CLAIMED_VARIABLE = "_CALFNET_CORES_CLAIMED"
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def claim_cores() -> None:
    """Use every core, unless the user or Ray has said how many.

    Importing Ultralytics would set one thread, for this process and its children.
    """
    if "OMP_NUM_THREADS" not in os.environ or _is_a_job_s_default():
        os.environ["OMP_NUM_THREADS"] = str(usable_cores())
    os.environ[CLAIMED_VARIABLE] = "1"
    # A waiting thread spins this long. At OpenMP's default, one other busy process on the same
    # cores can slow training a hundredfold.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")


def usable_cores() -> int:
    """The physical cores, within this process's affinity and its container's limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(allowed or 1, psutil.cpu_count(logical=False) or allowed or 1)
    with suppress(OSError, ValueError):  # With no limit, the quota is "max".
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def _is_a_job_s_default() -> bool:
    """Ray gives one thread to the actor that starts a job, and the job's driver inherits that."""
    if JOB_VARIABLE not in os.environ or CLAIMED_VARIABLE in os.environ:
        return False
    asked = json.loads(os.environ[JOB_VARIABLE]).get("runtime_env", {}).get("env_vars", {})
    return os.environ["OMP_NUM_THREADS"] == "1" and "OMP_NUM_THREADS" not in asked

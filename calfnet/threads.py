"""How many threads a process computes with."""

import os

import psutil


def claim_cores() -> None:
    """Use every core, unless the user or Ray has said how many.

    Importing Ultralytics would set one thread, for this process and its children.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(allowed or 1, psutil.cpu_count(logical=False) or allowed or 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(cores))
    # A waiting thread spins this long. At OpenMP's default, one other busy process on the same
    # cores can slow training a hundredfold.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")

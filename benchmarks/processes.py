"""Running a measurement in new processes, so that no earlier one affects it."""

import pickle
import tempfile
from collections.abc import Callable
from multiprocessing.synchronize import Barrier
from pathlib import Path

from torch import multiprocessing


def in_processes[Result](work: Callable[[Barrier], Result], count: int = 1) -> list[Result]:
    """Each process's result. They share the barrier, and all end if one fails."""
    barrier = multiprocessing.get_context("spawn").Barrier(count)
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(_run, (work, barrier, Path(folder)), count)
        return [pickle.loads(Path(folder, str(index)).read_bytes()) for index in range(count)]


def _run(index: int, work: Callable[[Barrier], object], barrier: Barrier, folder: Path) -> None:
    (folder / str(index)).write_bytes(pickle.dumps(work(barrier)))

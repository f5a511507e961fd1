"""Relative paths in a job that was submitted to the Ray head of `calfnet up`."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from calfnet.errors import CalfnetError

JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # Ray gives it to a submitted job's driver.


def enter_submitters_folder() -> None:
    """Ray starts a job in its head's folder, where the same name may mean other data.

    `ray job submit` does not send its own folder, so that is read from its process.
    """
    job = os.environ.get(JOB_VARIABLE)
    if not (job and os.environ.get("CALFNET_SERVER")):
        return
    if (json.loads(job).get("runtime_env") or {}).get("working_dir"):
        return
    arguments = sys.argv[1:]
    if len(folders := set(_submitters_folders(arguments))) == 1:
        os.chdir(*folders)
        return
    for name in (argument.rpartition("=")[2] for argument in arguments):
        if name and not Path(name).is_absolute() and os.path.exists(name):  # noqa: PTH110
            raise CalfnetError(
                f"this job cannot tell which folder it was submitted from, so {name} could mean"
                f" {Path(name).resolve()} or another. Give the full path, or leave out --no-wait."
            )


def _submitters_folders(arguments: list[str]) -> Iterator[str]:
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            is_submit = ("job", "submit") in pairwise(words)
            is_ray = "ray" in (Path(word).name for word in words[:2])
            if is_ray and is_submit and words[len(words) - len(arguments) :] == arguments:
                yield process.cwd()

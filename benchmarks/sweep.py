"""The default sweep as a Ray job, beside the time of Ultralytics' 100 dense epochs alone.

After `calfnet up --s3`, from the repository's folder: python -m benchmarks.sweep DATA
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import click

from calfnet.cli.output import table

EPOCHS = 100


@click.command(help=__doc__)
@click.argument("data", type=Path)
@click.option("--imgsz", default=320)
@click.option("--epochs", default=3, help="Of Ultralytics' to time. The first is left out.")
@click.option("--baseline", is_flag=True, hidden=True)
def main(data: Path, imgsz: int, epochs: int, baseline: bool) -> None:
    if baseline:
        click.echo(json.dumps(_ultralytics_epoch(data, imgsz, epochs)))
        return
    # In a process of its own, with OpenMP's default spinning in place of calfnet's short one.
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.sweep", *sys.argv[1:], "--baseline"],
        env=os.environ | {"GOMP_SPINCOUNT": "300000"},
    )
    training, validating = json.loads(printed.splitlines()[-1])
    job = ["jobs/prune_sweep.py", "--data", str(data.resolve()), f"--set=imgsz={imgsz}", "--json"]
    began, log = time.monotonic(), ""
    with subprocess.Popen(["ray", "job", "submit", "--", *job], stdout=-1, text=True) as submitted:
        for line in submitted.stdout or ():
            log += line
            click.echo(f"{time.monotonic() - began:6.0f} {line[:200].rstrip()}", err=True)
    seconds = time.monotonic() - began
    (result,) = map(json.loads, re.findall(r'^\{"name".*', log, re.MULTILINE))
    rows = [["the sweep, s", seconds], [f"Ultralytics' {EPOCHS} epochs, s", EPOCHS * validating]]
    rows += [["the same with no validation, s", EPOCHS * training]]
    rows += [["the sweep's share", seconds / (EPOCHS * validating)]]
    click.echo(table(["", "value"], rows))
    click.echo(result["verdict"])


def _ultralytics_epoch(data: Path, imgsz: int, epochs: int) -> tuple[float, float]:
    """The seconds of one epoch's training, and of one with the validation that follows it."""
    from benchmarks.baseline import KeepingTrainer, train_ultralytics, write_yolo
    from calfnet.models.detector import new_detector
    from calfnet.store.datasets import resolve_dataset

    dataset, ends = resolve_dataset(data), []
    validate = KeepingTrainer.validate

    def timed(trainer: KeepingTrainer) -> object:
        result = validate(trainer)
        ends.append(time.perf_counter())
        return result

    KeepingTrainer.validate = timed
    with tempfile.TemporaryDirectory() as folder:
        detector = new_detector("yolov8n-p2", dataset.classes, imgsz)
        layout = write_yolo(dataset, Path(folder))
        _, seconds = train_ultralytics(detector, layout, epochs, val=True, close_mosaic=0)
    return statistics.fmean(seconds[1:]), statistics.fmean(b - a for a, b in pairwise(ends))


if __name__ == "__main__":
    main()

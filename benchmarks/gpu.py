"""Check and time one GPU, with neither Ray nor MLflow, and print the table for docs/results.md.

It runs the CUDA tests, then trains YOLOv8n-P2 beside Ultralytics' trainer on 2,334 synthetic
frames at 640 px, alone and with several trials at once. Last come ten trials in one process, for
the time of a cut and refit and for memory. It exits with status 1 if a test fails.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import click
import torch

from benchmarks.memory import trial_costs
from benchmarks.training import machine, saved_model, speeds
from calfnet.data.dataset import Dataset
from calfnet.data.pen_dataset import pen_dataset
from calfnet.errors import CalfnetError
from calfnet.hardware import checked_gpus, on_cpu
from calfnet.progress import say

ROOT = Path(__file__).parents[1]
# Frames repeat beyond this many, which saves drawing them and changes no time.
DRAWN = 160


@dataclass(frozen=True, kw_only=True)
class Size:
    frames: int
    imgsz: int
    packed: int
    trials: int


PAPER = Size(frames=2334, imgsz=640, packed=4, trials=10)
REHEARSAL = Size(frames=16, imgsz=64, packed=2, trials=2)


def cuda_tests() -> tuple[bool, str]:
    """Whether they passed, and pytest's summary."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "tests/training"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    say(done.stdout)
    return not done.returncode, done.stdout.strip().rpartition("\n")[2] or "pytest did not run"


def frames_of(size: Size, folder: Path) -> Dataset:
    recordings = min(size.frames, DRAWN) // 8
    drawn = pen_dataset(folder, {"train": recordings, "val": 1}, 8, max(size.imgsz, 192))
    repeated = itertools.islice(itertools.cycle(drawn.split("train")), size.frames)
    return replace(drawn, samples=(*repeated, *drawn.split("val")))


def measurements(size: Size, folder: Path) -> Iterator[tuple[str, str, str]]:
    """Rows of what was measured, its result, and the target."""
    dataset = frames_of(size, folder)
    for model, extra in (("dense", []), ("pruned", ["calfnet packed"])):
        with on_cpu():  # The GPU is for the processes that are timed.
            weights = saved_model(model, dataset, size.imgsz, folder)
        speed = speeds(["ultralytics", "calfnet", *extra], weights, dataset, 1, 1, size.packed)
        ours, peer = speed["calfnet"], speed["ultralytics"]
        result = f"{ours:.0f} against {peer:.0f}: {ours / peer:.2f}x"
        yield f"Images a second, one {model} trial", result, "2x"
    ours, peer = (3600 * speed[side] / size.frames for side in ("calfnet packed", "ultralytics"))
    result = f"{ours:.0f} against {peer:.0f}: {ours / peer:.2f}x"
    yield f"Trial-epochs an hour, {size.packed} pruned trials at once against one", result, "4x"

    costs = trial_costs(dataset.split("train")[:DRAWN], size.imgsz, size.trials, "yolov8n-p2")
    yield "A cut and refit", f"{statistics.median(cost.cut_seconds for cost in costs):.1f} s", ""
    series = f"over {size.trials} trials in one process"
    yield f"Host MiB {series}", ", ".join(str(cost.host_mib) for cost in costs), "flat"
    yield f"GPU MiB {series}", ", ".join(str(cost.gpu_mib) for cost in costs), "flat"


@click.command(help=__doc__)
@click.option("--rehearse", is_flag=True, help="A tiny run that needs no GPU, and gives no figure.")
@click.option("--packed", type=click.IntRange(1), help="Trials at once.  [default: 4]")
def main(rehearse: bool, packed: int | None) -> None:
    start, size = time.monotonic(), REHEARSAL if rehearse else PAPER
    size = replace(size, packed=packed or size.packed)
    if not rehearse:
        try:
            checked_gpus()
        except CalfnetError as error:
            raise click.ClickException(f"There is no GPU to check: {error}") from error
    passed, summary = cuda_tests()
    title = "A rehearsal, whose figures mean nothing. " * rehearse
    click.echo(f"{title}{size.frames} synthetic frames at {size.imgsz} px, beside Ultralytics.")
    click.echo(f"{machine()}, PyTorch {torch.__version__}.\n")
    # Each row is printed when it is known, so a failure loses none.
    click.echo(f"| Check | Result | Target |\n|---|---|---|\n| CUDA tests | {summary} | all pass |")
    with tempfile.TemporaryDirectory() as folder:
        for row in measurements(size, Path(folder)):
            click.echo(f"| {' | '.join(row)} |")
    click.echo(f"| This check | {(time.monotonic() - start) / 60:.1f} minutes | under 9 |")
    sys.exit(not passed)


if __name__ == "__main__":
    main()

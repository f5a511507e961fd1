"""Memory over many trials in one process, as in a worker that Ray reuses.

A trial is a cut, its refit, and the first epoch of a long fine-tune, on synthetic frames.
"""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import psutil
import torch

from calfnet.cli.output import table
from calfnet.data.dataset import Sample
from calfnet.data.decoded import Frames
from calfnet.data.pen import BEHAVIOURS
from calfnet.data.pen_dataset import pen_dataset
from calfnet.hardware import best_device, release_freed_memory
from calfnet.models.detector import Detector, new_detector
from calfnet.progress import say
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import Cut
from calfnet.training.settings import Training
from calfnet.training.trainer import Trainer

# Long enough for CUDA graphs to be used.
LONG_RUN = Training(epochs=300)


class TrialCost(NamedTuple):
    cut_seconds: float
    """For calibration, the cut and the refit."""
    host_mib: int
    """What the process holds after the trial."""
    gpu_mib: int
    """The most that PyTorch reserved during it."""


def trial_costs(images: Sequence[Sample], imgsz: int, trials: int, model: str) -> list[TrialCost]:
    device = best_device()

    def trained(detector: Detector) -> Detector:
        trainer = Trainer(detector, Frames(images, imgsz), LONG_RUN, device)
        trainer.run_epoch(0)
        return trainer.averaged()

    parent, costs = trained(new_detector(model, BEHAVIOURS, imgsz)), []
    for trial in range(trials):
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        # Each trial has widths of its own, as in a sweep, so kernels' caches grow if they can.
        pruned = Pruner(parent, images).prune(Cut(sp=3 + trial / trials))
        seconds = time.perf_counter() - start
        trained(pruned)
        release_freed_memory()
        held = psutil.Process().memory_info().rss, torch.cuda.max_memory_reserved()
        costs.append(TrialCost(seconds, *(size // 2**20 for size in held)))
        say(f"Trial {trial + 1} of {trials}: {costs[-1]}")
    return costs


@click.command(help=__doc__)
@click.option("--trials", default=20)
@click.option("--images", default=64)
@click.option("--imgsz", default=320)
@click.option("--model", default="yolov8n-p2")
def main(trials: int, images: int, imgsz: int, model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        samples = pen_dataset(Path(folder), {"train": images // 10 + 1}).samples[:images]
        costs = trial_costs(samples, imgsz, trials, model)
    rows = [[trial, cost.host_mib, cost.gpu_mib or None] for trial, cost in enumerate(costs, 1)]
    click.echo(table(["trial", "host MiB", "GPU MiB"], rows))


if __name__ == "__main__":
    main()

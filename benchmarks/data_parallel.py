"""Validation accuracy from two data-parallel workers beside one, at the same global batch.

The network is a narrow YOLOv8n from random weights. The workers are plain processes on the CPU,
joined by gloo.
"""

import os
import socket
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path

import click
import torch
from torch import distributed

from benchmarks.processes import in_processes
from calfnet.cli.output import table
from calfnet.data.dataset import Dataset
from calfnet.data.loading import load_dataset
from calfnet.hardware import on_cpu
from calfnet.models.detector import Detector, new_detector
from calfnet.progress import say
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import Cut
from calfnet.training.loop import train, validation_metrics
from calfnet.training.settings import Training


@on_cpu()
def scores(
    starts: Sequence[Detector], dataset: Dataset, epochs: int, folder: str, barrier: Barrier
) -> list[list[float]]:
    """One worker's part in every seed's run."""
    torch.set_num_threads(1)
    rank, size = barrier.wait(), barrier.parties
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    distributed.init_process_group("gloo", f"file://{folder}/{size}", rank=rank, world_size=size)
    results = []
    for seed, start in enumerate(starts):
        trained = train(start, dataset, Training(epochs=epochs, seed=seed))
        metrics = validation_metrics(trained, dataset)
        results.append([metrics["val_map50"], metrics["val_map50_95"]])
        say(f"Rank {rank} of {size}, seed {seed}: {results[-1]}")
    distributed.destroy_process_group()
    return results


@click.command(help=__doc__)
@click.argument("data", type=Path)
@click.option("--seeds", default=3)
@click.option("--epochs", default=40)
@click.option("--imgsz", default=160)
def main(data: Path, seeds: int, epochs: int, imgsz: int) -> None:
    dataset, cut = load_dataset(data), Cut(sp=8, method="lamp", scope="layer", refit=False)
    with on_cpu():
        fresh = (new_detector("yolov8n", dataset.classes, imgsz, seed) for seed in range(seeds))
        starts = [Pruner(detector).prune(cut) for detector in fresh]
    with tempfile.TemporaryDirectory() as folder:
        work = partial(scores, starts, dataset, epochs, folder)
        one, two = (in_processes(work, workers)[0] for workers in (1, 2))
    runs = [[*alone, *together] for alone, together in zip(one, two, strict=True)]
    rows: list[list[object]] = [[seed, *run] for seed, run in enumerate(runs)]
    rows.append(["mean", *map(statistics.fmean, zip(*runs, strict=True))])
    click.echo(table(["seed", "one: mAP50", "mAP50-95", "two: mAP50", "mAP50-95"], rows))


if __name__ == "__main__":
    main()

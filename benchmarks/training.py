"""Images a second over whole epochs: calfnet's loop beside Ultralytics' trainer.

The two take turns, each in a new process, on the same network, images, batch and threads. An
epoch is loading, augmentation, both passes, the optimiser and the weight average. Validation is
left out on both sides, and so is each turn's first epoch. Without DATA it uses synthetic frames.
"""

import os
import platform
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path
from unittest.mock import patch

import click
import torch
from ultralytics.utils.cpu import CPUInfo

from benchmarks.baseline import train_ultralytics, write_yolo
from benchmarks.processes import in_processes
from calfnet.cli.output import table
from calfnet.data.dataset import Dataset
from calfnet.data.decoded import Frames
from calfnet.data.loading import load_dataset
from calfnet.data.pen_dataset import pen_dataset
from calfnet.hardware import best_device
from calfnet.models.detector import new_detector
from calfnet.models.weights import load_detector, save_detector
from calfnet.progress import say
from calfnet.pruning.prune import Cut, Pruner
from calfnet.training.settings import Training
from calfnet.training.trainer import Trainer


def epoch_seconds(
    side: str, weights: Path, dataset: Dataset, epochs: int, together: Barrier
) -> list[float]:
    """One turn of one side. Trials that run at once start each epoch `together`."""
    say(f"{side} has {torch.get_num_threads()} threads")
    detector = load_detector(weights)
    if side.startswith("ultralytics"):
        with tempfile.TemporaryDirectory() as folder:
            data, compiled = write_yolo(dataset, Path(folder)), side.endswith("compiled")
            return train_ultralytics(detector, data, epochs, close_mosaic=0, compile=compiled)[1]
    # The first epochs of a long run, so that mosaic is on throughout.
    settings = Training(epochs=300, precision="float32" if side.endswith("float32") else "auto")
    frames = Frames(dataset.split("train"), detector.imgsz)
    trainer = Trainer(detector, frames, settings, best_device())
    seconds = []
    for epoch in range(epochs):
        together.wait()
        start = time.perf_counter()
        trainer.run_epoch(epoch)
        together.wait()
        seconds.append(time.perf_counter() - start)
    return seconds


def speeds(
    sides: list[str], weights: Path, dataset: Dataset, epochs: int, turns: int, packed: int
) -> dict[str, float]:
    """Each side's median images a second, summed over the trials that run at once."""
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    trials = {side: packed if side.endswith("packed") else 1 for side in sides}
    for side in sides * turns:
        # calfnet shortens OpenMP's spinning, which its peer must not inherit.
        variables = {"GOMP_SPINCOUNT": "300000"} if side.startswith("ultralytics") else {}
        job = partial(epoch_seconds, side, weights, dataset, 1 + epochs)
        with patch.dict(os.environ, variables):
            seconds[side] += in_processes(job, trials[side])[0][1:]
        say(f"{weights.stem}, {side}: {[round(value, 2) for value in seconds[side]]} s")
    images = len(dataset.split("train"))
    return {side: trials[side] * images / statistics.median(seconds[side]) for side in sides}


def saved_model(model: str, dataset: Dataset, imgsz: int, folder: Path) -> Path:
    """The paper's network with random weights, "dense" or "pruned" to a third of its FLOPs."""
    detector = new_detector("yolov8n-p2", dataset.classes, imgsz)
    if model == "pruned":
        detector = Pruner(detector).prune(Cut(sp=3, method="lamp", scope="layer", refit=False))
    save_detector(detector, weights := folder / f"{model}-{imgsz}.safetensors")
    return weights


def machine() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{CPUInfo.name()} ({platform.machine()}), {torch.get_num_threads()} threads, {gpu}"


@click.command(help=__doc__)
@click.argument("data", type=Path, required=False)
@click.option("--imgsz", "sizes", multiple=True, default=[320, 640])
@click.option("--model", "models", multiple=True, default=["dense", "pruned"])
@click.option("--images", default=2334, help="Training images, at most.")
@click.option("--epochs", default=2, help="Timed epochs in each turn.")
@click.option("--turns", default=1)
@click.option("--compiled", is_flag=True, help="Also try Ultralytics' compile, and use its best.")
@click.option("--packed", default=0, help="Also run this many calfnet trials at once.")
def main(
    data: Path | None,
    sizes: list[int],
    models: list[str],
    images: int,
    epochs: int,
    turns: int,
    compiled: bool,
    packed: int,
) -> None:
    sides = ["ultralytics", "calfnet", "calfnet float32"]
    sides += ["ultralytics compiled"] * compiled + ["calfnet packed"] * bool(packed)
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if data:
            dataset = load_dataset(data)
        else:
            dataset = pen_dataset(folder, {"train": images // 10 + 1, "val": 1}, width=640)
        samples = dataset.split("train")[:images] + dataset.split("val")[:8]
        dataset = replace(dataset, samples=samples)
        for imgsz, model in ((imgsz, model) for imgsz in sizes for model in models):
            weights = saved_model(model, dataset, imgsz, folder)
            speed = speeds(sides, weights, dataset, epochs, turns, packed)
            peer = max(value for side, value in speed.items() if side.startswith("ultralytics"))
            rows.append([model, imgsz, *(f"{v:.1f} ({v / peer:.2f}x)" for v in speed.values())])
    click.echo(machine())
    click.echo(table(["model", "imgsz", *sides], rows))


if __name__ == "__main__":
    main()

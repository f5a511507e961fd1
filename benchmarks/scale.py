"""How an epoch's time and a process's memory grow with the number of images.

Each size runs in a new process with an empty cache, so decoding is timed too. The images are
synthetic, and repeat.
"""

import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from calfnet.cli.output import table
from calfnet.data.dataset import Sample
from calfnet.data.decoded import Frames
from calfnet.data.pen_dataset import pen_dataset
from calfnet.hardware import best_device
from calfnet.models.detector import new_detector
from calfnet.training.settings import Training
from calfnet.training.trainer import Trainer


def measure(stills: tuple[Sample, ...], count: int, imgsz: int, batches: int | None) -> list[float]:
    with tempfile.TemporaryDirectory() as os.environ["CALFNET_HOME"]:
        start = time.perf_counter()
        frames = Frames(list(itertools.islice(itertools.cycle(stills), count)), imgsz)
        decoded = time.perf_counter()
        detector = new_detector("yolov8n-p2", "abcdef", imgsz)
        trainer = Trainer(detector, frames, Training(), best_device())
        trainer.batches = batches or trainer.batches
        trainer.run_epoch(0)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        return [trainer.batches, decoded - start, time.perf_counter() - decoded, peak]


@click.command(help=__doc__)
@click.option("--images", "counts", multiple=True, default=[3000, 30_000])
@click.option("--imgsz", default=64)
@click.option("--batches", type=int, help="Stop after this many, rather than a whole epoch.")
def main(counts: list[int], imgsz: int, batches: int | None) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        stills = pen_dataset(Path(folder), {"train": 10}, width=max(imgsz, 320)).samples
        for count in counts:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                rows.append([count, *pool.submit(measure, stills, count, imgsz, batches).result()])
    click.echo(table(["images", "batches", "decoding s", "training s", "peak GiB"], rows))


if __name__ == "__main__":
    main()

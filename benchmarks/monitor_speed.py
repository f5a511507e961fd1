"""Seconds of 1080p H.265 a second, for `calfnet monitor` and Ultralytics' `predict`, and memory.

Both sides have every core, the model's own input size and a warm start. calfnet's time includes
tracking, snapshots, clips and reports, and Ultralytics' is detection alone. The video is synthetic.
"""

import itertools
import multiprocessing
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
import psutil
import torch
from ultralytics import YOLO

from benchmarks.monitor_videos import camera_video
from calfnet.cli.output import table
from calfnet.data.letterbox import input_shape
from calfnet.data.video.decoding import chosen_frames
from calfnet.data.video.demuxer import Demuxer
from calfnet.data.video.files import open_video, stated_seconds
from calfnet.deploy.export import cached_onnx
from calfnet.models.weights import load_detector
from calfnet.monitor.run import monitor
from calfnet.monitor.settings import Settings

FPS, CAMERA = 25, (1080, 1920)
STREAMS = {"with B-frames": 4, "no B-frames": 0}
Side = Callable[[Path, float], object]


def calfnet(model: Path, video: Path, every: float) -> float:
    with tempfile.TemporaryDirectory() as out:
        return monitor([str(video)], model, Path(out), [f"every={every}"])["observed_seconds"]


def ultralytics(model: Path, imgsz: int | tuple[int, int]) -> Side:
    yolo, threads = YOLO(model, task="detect"), torch.get_num_threads()

    def predict(video: Path, every: float) -> None:
        stride = round(every * FPS)
        for _ in yolo.predict(video, stream=True, vid_stride=stride, imgsz=imgsz, device="cpu"):
            torch.set_num_threads(threads)  # It takes fewer than it was given.

    return predict


def decode_all(video: Path, _: float) -> None:
    with open_video(video) as container:
        container.streams.video[0].cctx.thread_type = "AUTO"
        deque(container.decode(video=0), 0)


def decode_chosen(video: Path, every: float) -> None:
    with open_video(video) as container, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        demuxer = Demuxer(container, every)
        deque(pool.map(lambda g: deque(chosen_frames(g, demuxer.stream), 0), demuxer.groups()), 0)


def rates(side: Side, video: Path, every: float) -> tuple[float, float]:
    """Seconds of footage for each second of the clock, and for each second of a core's time."""
    seconds = stated_seconds(video)
    start, used = time.perf_counter(), time.process_time()
    side(video, every)
    return seconds / (time.perf_counter() - start), seconds / (time.process_time() - used)


def compared(sides: dict[str, Side], video: Path, every: float, repeats: int) -> str:
    """Medians of runs taken in turn. A ratio is the first side's rate over the row's."""
    runs = [[rates(side, video, every) for side in sides.values()] for _ in range(repeats)]
    medians = np.median(runs, 0)
    rows = [
        [name, *median.tolist(), *(medians[0] / median).tolist()]
        for name, median in zip(sides, medians, strict=True)
    ]
    return table(["side", "footage s/s", "s/core s", "ratio", "ratio by core s"], rows)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("pruned", type=Path)
@click.argument("dense", type=Path)
@click.option("--seconds", default=60)
@click.option("--repeats", default=3)
def speed(pruned: Path, dense: Path, seconds: int, repeats: int) -> None:
    """PRUNED in calfnet, against DENSE in PyTorch and PRUNED's ONNX in Ultralytics."""
    detector = load_detector(dense)
    with tempfile.TemporaryDirectory() as folder:
        detector.network.names = dict(enumerate(detector.classes))
        torch.save({"model": detector.network, "train_args": {}}, Path(folder, "dense.pt"))
        sides: dict[str, Side] = {
            "calfnet, pruned": partial(calfnet, pruned),
            "Ultralytics, dense": ultralytics(Path(folder, "dense.pt"), detector.imgsz),
            "Ultralytics, pruned": ultralytics(cached_onnx(pruned, CAMERA), _shape(pruned)),
            "decoding chosen frames": decode_chosen,
            "decoding every frame": decode_all,
        }
    for side in sides.values():
        side(camera_video(2, 4), 0.2)
    for (stream, b_frames), every in itertools.product(STREAMS.items(), (0.2, 2.0)):
        click.echo(f"\nOne frame in {every:g} s, {stream}")
        click.echo(compared(sides, camera_video(seconds, b_frames), every, repeats))


def _shape(model: Path) -> tuple[int, int]:
    return input_shape([CAMERA], load_detector(model).imgsz)


def _peak(model: Path, video: Path) -> list[float]:
    process, peak = psutil.Process(), 0
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(calfnet, model, video, Settings().every)
        while not run.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
    return [run.result(), peak / 2**20]


@main.command()
@click.argument("model", type=Path)
@click.option("--minutes", multiple=True, default=[5, 50])
def memory(model: Path, minutes: list[int]) -> None:
    """The peak resident memory of a new process, at the default sampling."""
    cached_onnx(model, CAMERA)
    rows = []
    for length in minutes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append([length, *pool.submit(_peak, model, camera_video(60 * length, 4)).result()])
    click.echo(table(["minutes", "observed s", "peak MiB"], rows))


if __name__ == "__main__":
    main()

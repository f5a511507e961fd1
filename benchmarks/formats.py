"""Latency, accuracy and cameras for each format of each model, on the synthetic benchmark pen.

Accuracy is on the test split. Cameras are the seconds of 1080p H.265 without B-frames that
`calfnet monitor` gets through in a second, at its default sampling.
"""

import json
import time
from dataclasses import replace
from pathlib import Path

import click

from benchmarks.monitor_speed import CAMERA, calfnet
from benchmarks.monitor_videos import camera_video
from benchmarks.pen import benchmark_pen
from calfnet.cli.output import table
from calfnet.data.letterbox import input_shape
from calfnet.data.video.files import identity_of
from calfnet.deploy.export import ENDINGS, Export, write_export
from calfnet.deploy.formats import FORMAT_VERSION
from calfnet.deploy.latency import time_predictor
from calfnet.deploy.runtimes import open_predictor
from calfnet.environment import home
from calfnet.evaluation.accuracy import evaluate
from calfnet.models.weights import load_detector
from calfnet.monitor.settings import Settings

FORMATS = [("torch", "fp32"), ("onnx", "fp32"), ("onnx", "int8"), ("ncnn", "fp32")]
FORMATS += [("openvino", "fp32"), ("openvino", "int8")]


def prepared(weights: Path) -> list[tuple[str, str, str, float, float, float]]:
    """Each format's file and its validation and test scores, kept for the next run."""
    folder = (
        home() / "cache" / "benchmark-formats" / f"{identity_of(weights)[:16]}-{FORMAT_VERSION}"
    )
    if not (folder / "scores.json").exists():
        dataset, detector, rows = benchmark_pen(), load_detector(weights), []
        shape = input_shape([CAMERA], detector.imgsz)
        for format, precision in FORMATS:
            path = folder / f"{precision}{ENDINGS[format]}" if format in ENDINGS else weights
            if path != weights:
                export = Export(path=path, format=format, precision=precision, shape=shape)
                write_export(detector, export, dataset)
            predictor = replace(open_predictor(path), shape=shape)
            val, test = (
                evaluate(predictor, dataset.split(s), dataset.classes) for s in ("val", "test")
            )
            rows.append([format, precision, str(path), val.map50, test.map50, test.map50_95])
        (folder / "scores.json").write_text(json.dumps(rows))
    return json.loads((folder / "scores.json").read_text())


def _cameras(model: Path, seconds: int) -> float:
    """From the difference between a long video and a short one, which leaves out loading."""
    took = []
    for length in (2, 2, 2 + seconds):
        video, start = camera_video(length, 0), time.perf_counter()
        calfnet(model, video, Settings().every)
        took.append(time.perf_counter() - start)
    return seconds / (took[2] - took[1])


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, type=Path)
@click.option("--timed/--untimed", default=True, help="Untimed, it only exports and scores.")
@click.option("--seconds", default=46, help="Of video.")
def main(models: tuple[Path, ...], timed: bool, seconds: int) -> None:
    rows = []
    for model in models:
        shape = input_shape([CAMERA], load_detector(model).imgsz)
        for format, precision, file, *scores in prepared(model.resolve()):
            latency = cameras = None
            if timed:
                latency = time_predictor(open_predictor(Path(file)), shape, 1.5).median_ms
            if timed and format != "torch":  # The monitor runs weights as ONNX.
                cameras = _cameras(Path(file), seconds)
            rows.append([model.stem, format, precision, *scores, latency, cameras])
    header = ["model", "format", "precision", "val mAP50", "mAP50", "mAP50-95", "ms", "cameras"]
    click.echo(table(header, rows))


if __name__ == "__main__":
    main()

"""From a decoded frame to boxes on one thread, beside Ultralytics' `predict`, in turns.

The baseline is YOLOv8n as Ultralytics exports it by default, to ONNX in float32. It runs at MODEL's
own input shape, and also at the square that `imgsz=N` gives, which is slower. Both sides get the
same validation images, and the same threshold.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import click
import cv2
import numpy as np
import onnxruntime
import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel

from calfnet.cli.output import table
from calfnet.data.images import read_image
from calfnet.deploy.export import ENDINGS, Export, export_shape, write_export
from calfnet.deploy.runtimes import open_predictor
from calfnet.evaluation.predictor import Predictor, detect
from calfnet.models.blocks import SplitC2f
from calfnet.models.detector import Detector
from calfnet.models.weights import load_detector
from calfnet.store.datasets import resolve_dataset

KINDS = [("onnx", "fp32"), ("onnx", "int8"), ("openvino", "fp32"), ("openvino", "int8")]
CONFIDENCE = 0.25
Detect = Callable[[np.ndarray], Sequence[Any]]


def stock_yolov8n(detector: Detector) -> DetectionModel:
    """Ultralytics' own network, with the weights of a dense YOLOv8n of calfnet's."""
    state = detector.network.state_dict()
    for name, block in detector.network.named_modules():
        if isinstance(block, SplitC2f):
            for key, bypass in block.cv0.state_dict().items():
                del state[f"{name}.cv0.{key}"]
                if bypass.ndim:
                    state[f"{name}.cv1.{key}"] = torch.cat([bypass, state[f"{name}.cv1.{key}"]])
    network = DetectionModel("yolov8n.yaml", nc=len(detector.classes), verbose=False)
    network.load_state_dict(state)
    return network


def ultralytics_predict(network: DetectionModel, imgsz: int | list[int], folder: Path) -> Detect:
    weights = Path(tempfile.mkdtemp(dir=folder), "yolov8n.pt")
    torch.save({"model": network, "train_args": {}}, weights)
    with redirect_stdout(None):
        model = YOLO(path := YOLO(weights).export(format="onnx", imgsz=imgsz))
    model.predict(np.zeros((64, 64, 3), np.uint8), imgsz=imgsz, device="cpu", verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # It has no setting for this.
    backend = model.predictor.model.backend
    backend.session = onnxruntime.InferenceSession(path, options, backend.session.get_providers())
    return lambda bgr: model.predict(bgr, conf=CONFIDENCE, imgsz=imgsz, verbose=False)[0].boxes


def _detect(predictor: Predictor, rgb: np.ndarray) -> Any:
    return detect(predictor, [rgb], CONFIDENCE)[0]


@click.command(help=__doc__)
@click.argument("model", type=Path)
@click.argument("yolov8n", type=Path)
@click.option("--data", required=True, help="What both were trained on.")
@click.option("--frames", default=50)
@click.option("--turns", default=10)
@click.option("--cpu-time", is_flag=True, help="Count CPU time, for a machine that is busy.")
def main(model: Path, yolov8n: Path, data: str, frames: int, turns: int, cpu_time: bool) -> None:
    dataset, detector = resolve_dataset(data), load_detector(model)
    samples, shape = dataset.split("val"), export_shape(detector, dataset.sizes)
    rgb = [read_image(s.path) for s in samples[:: max(1, len(samples) // frames)][:frames]]
    bgr = [cv2.cvtColor(image, cv2.COLOR_RGB2BGR) for image in rgb]
    baseline = stock_yolov8n(load_detector(yolov8n))
    sides: dict[str, tuple[Detect, list[np.ndarray]]] = {}
    with tempfile.TemporaryDirectory() as name:
        for imgsz in (list(shape), detector.imgsz):
            predict = ultralytics_predict(baseline, imgsz, Path(name))
            sides[f"Ultralytics, YOLOv8n, imgsz={imgsz}"] = predict, bgr
        for format, precision in KINDS:
            path = Path(name, precision + ENDINGS[format])
            export = Export(path=path, format=format, precision=precision, shape=shape)
            write_export(detector, export, dataset)
            sides[f"calfnet, {format} {precision}"] = partial(_detect, open_predictor(path, 1)), rgb
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    clock = time.process_time if cpu_time else time.perf_counter
    times: dict[str, list[float]] = {side: [] for side in sides}
    boxes = {side: np.mean([len(run(i)) for i in images]) for side, (run, images) in sides.items()}
    for _ in range(turns):
        for side, (run, images) in sides.items():
            for image in images:
                started = clock()
                run(image)
                times[side].append(1000 * (clock() - started))
    medians = {side: float(np.median(own)) for side, own in times.items()}
    same, square, *_ = medians.values()
    rows = [
        [
            side,
            float(boxes[side]),
            ms,
            float(np.percentile(times[side], 90)),
            same / ms,
            square / ms,
        ]
        for side, ms in medians.items()
    ]
    click.echo(f"Frames of {rgb[0].shape[1]}x{rgb[0].shape[0]}, input {shape[1]}x{shape[0]}.")
    click.echo(table(["", "boxes", "median ms", "p90 ms", "speed", "against the square"], rows))


if __name__ == "__main__":
    main()

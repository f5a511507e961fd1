"""A pruned model's accuracy and latency, beside YOLOv8n and what a user would try instead."""

import tempfile
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from matplotlib.figure import Figure
from ultralytics import YOLO

from benchmarks.pruning.bench import IMGSZ, Bench, gains
from benchmarks.pruning.small import from_scratch
from benchmarks.whole_frame import stock_yolov8n
from calfnet.cli.output import table
from calfnet.deploy.export import ENDINGS, Export, export_shape, write_export
from calfnet.deploy.latency import runtime_predictor, time_in_turns
from calfnet.deploy.runtimes import open_predictor
from calfnet.evaluation.accuracy import Matches, match, score
from calfnet.evaluation.predictor import Predictor
from calfnet.models.detector import Detector, new_detector

BASELINE, WINNER, SCRATCH = f"yolov8n-{IMGSZ}", "pruned", "scratch"
RIVALS = {
    f"{architecture}-{imgsz}": (architecture, imgsz)
    for architecture in ("yolov8n", "yolo26n")
    for imgsz in (IMGSZ, 256, 192, 128)
}
STOCK = "fp32, Ultralytics' export"
PRECISIONS = ("fp32", "int8")
HEADER = ["model", "precision", "ms", "speed", "at equal precision", "ms at twice the size"]
HEADER += ["mAP50", "gain", "margin", "mAP50-95", "gain", "margin"]


@dataclass(frozen=True)
class Entry:
    name: str
    precision: str
    matches: list[Matches]
    predictors: tuple[Predictor, Predictor]
    """At its own input size, and at twice that."""


def rivals(bench: Bench, winner: Detector, cpu_seconds: float) -> dict[str, Detector]:
    """Each is trained from random weights for `cpu_seconds`, unless the folder has it already.

    With no time given, those that it lacks are left out.
    """

    def trained(name: str) -> Detector:
        if name == SCRATCH:
            return from_scratch(bench, winner, cpu_seconds)
        architecture, imgsz = RIVALS[name]
        return from_scratch(
            bench, new_detector(architecture, bench.dataset.classes, imgsz), cpu_seconds
        )

    names = [name for name in (*RIVALS, SCRATCH) if cpu_seconds or bench.path(name).exists()]
    return {name: bench.made(name, partial(trained, name)).detector for name in names}


def compare(bench: Bench, models: Mapping[str, Detector], runtime: str, seconds: float) -> str:
    """The table, with all timed in turns on one thread. The chart goes into the bench's folder."""
    entries = [
        _entry(bench, name, detector, runtime, precision)
        for name, detector in models.items()
        for precision in PRECISIONS
    ]
    own = next(entry for entry in entries if entry.name == BASELINE)
    sizes = (replace(models[BASELINE], imgsz=factor * IMGSZ) for factor in (1, 2))
    small, large = (_as_ultralytics_exports(bench, detector) for detector in sizes)
    entries.insert(0, Entry(BASELINE, STOCK, own.matches, (small, large)))
    timed = time_in_turns([each for entry in entries for each in entry.predictors], seconds)
    times = np.reshape([latency.median_ms for latency in timed], (-1, 2)).tolist()
    baseline = {
        e.precision: ms for e, (ms, _) in zip(entries, times, strict=True) if e.name == BASELINE
    }
    rows = [
        [
            *(entry.name, entry.precision, ms),
            *(f"{baseline[each] / ms:.1f}x" for each in (STOCK, entry.precision)),
            doubled,
            *gains(own.matches, entry.matches, bench.dataset.classes),
        ]
        for entry, (ms, doubled) in zip(entries, times, strict=True)
    ]
    chart = bench.folder / f"speed-{runtime}-{bench.split}.png"
    _draw(bench, entries, [ms for ms, _ in times], runtime).savefig(chart, dpi=120)
    return f"{table(HEADER, rows)}\nThe chart is {chart}."


def _entry(bench: Bench, name: str, detector: Detector, runtime: str, precision: str) -> Entry:
    dataset = bench.dataset
    with tempfile.TemporaryDirectory() as folder:
        path, shape = (
            Path(folder, f"model{ENDINGS[runtime]}"),
            export_shape(detector, dataset.sizes),
        )
        export = Export(path=path, format=runtime, precision=precision, shape=shape)
        write_export(detector, export, dataset)
        predictor = open_predictor(path, 1)
    doubled = replace(detector, imgsz=2 * detector.imgsz)
    predictors = predictor, runtime_predictor(doubled, runtime, dataset.sizes, 1, precision)
    matches = match(predictor, dataset.split(bench.split), dataset.classes)
    return Entry(name, precision, matches, predictors)


def _as_ultralytics_exports(bench: Bench, detector: Detector) -> Predictor:
    """Its default export, for timing: the graph alone, on an input that is already in float32."""
    shape = export_shape(detector, bench.dataset.sizes)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        weights = Path(folder, "yolov8n.pt")
        torch.save({"model": stock_yolov8n(detector), "train_args": {}}, weights)
        path = YOLO(weights).export(format="onnx", imgsz=list(shape))
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        predictor = open_predictor(path, 1)
    feed = {"images": np.random.default_rng(0).random((1, 3, *shape), np.float32)}
    return replace(predictor, lean=lambda *_: session.run(None, feed)[0])


def _draw(bench: Bench, entries: list[Entry], times: list[float], runtime: str) -> Figure:
    lines: dict[tuple[str, str], list[tuple[float, float, float, str]]] = {}
    for entry, ms in zip(entries, times, strict=True):
        scores = score(entry.matches, bench.dataset.classes)
        family, _, size = entry.name.partition("-")
        point = ms, 100 * scores.map50, 100 * scores.map50_95, size
        lines.setdefault((family, entry.precision), []).append(point)
    families = list(dict.fromkeys(family for family, _ in lines))
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, 2), 1):
        for (family, precision), points in lines.items():
            style = {"fp32": "o-", "int8": "s--", STOCK: "x"}[precision]
            x, y = ([point[index] for point in points] for index in (0, column))
            axes.plot(
                x, y, style, color=f"C{families.index(family)}", label=f"{family}, {precision}"
            )
            for point in points:
                axes.annotate(
                    point[3], (point[0], point[column]), (4, 4), textcoords="offset points"
                )
        axes.set(xscale="log", xlabel=f"ms a frame in {runtime}, on one thread")
        axes.set_ylabel(f"{bench.split} {('mAP50', 'mAP50-95')[column - 1]}")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("{x:.2g}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure

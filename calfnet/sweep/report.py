"""A sweep's report: which model to ship, and the evidence."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from calfnet.data.dataset import Dataset
from calfnet.data.images import read_image
from calfnet.evaluation.margins import class_keys
from calfnet.evaluation.pages import Mark, chart, embedded, photo, render
from calfnet.evaluation.predictor import detect, torch_predictor
from calfnet.models.detector import Detector
from calfnet.models.weights import load_detector, widths_of
from calfnet.pruning.layers import scale_names
from calfnet.sweep.cache import StageCache
from calfnet.sweep.recipe import Goal
from calfnet.sweep.records import Sweep, Trial
from calfnet.sweep.selection import shortfall
from calfnet.sweep.study import importances

SAMPLES, LABELS = 6, 8


def report_page(sweep: Sweep, dataset: Dataset, cache: StageCache) -> str:
    """With no qualifier, the nearest miss is examined."""
    dense, *pruned = sweep.finalists
    shown = sweep.best or min(pruned, key=lambda t: shortfall(t.metrics, sweep), default=None)
    details = {}
    if shown:
        detector = load_detector(cache.weights(shown.weights))
        details = {
            "parts": _parts(shown, dense, sweep.goal, dataset),
            "channels": _channels(load_detector(cache.weights(dense.weights)), detector),
            "samples": _samples(detector, shown.metrics["val_threshold"], dataset),
        }
    return render(
        "sweep.html",
        title=f"Sweep {sweep.name}",
        synthetic=dataset.synthetic,
        sweep=sweep,
        dense=dense,
        best=sweep.best,
        shown=shown,
        front=_front(sweep.finalists, sweep.best, sweep.goal),
        searched=_searched(sweep),
        importances=importances(sweep),
        **details,
    )


def _front(finalists: Sequence[Trial], best: Trial | None, goal: Goal) -> str:
    axes = chart("milliseconds a frame", "validation mAP50")
    least = 100 * (finalists[0].metrics["val_map50"] - goal.max_drop)
    axes.axhline(least, color="grey", linestyle="--", linewidth=1, label="the least that qualifies")
    for trial in finalists:
        point = trial.metrics["latency_ms"], 100 * trial.metrics["val_map50"]
        axes.plot(*point, "o", color="tab:green" if trial is best else "tab:blue")
        text = "dense" if trial.kind == "dense" else f"sp {trial.settings['sp']:.3g}"
        axes.annotate(text, point, (0, 6), textcoords="offset points", ha="center", size=8)
    axes.margins(0.18)
    axes.set_xlim(left=0)
    axes.legend(frameon=False, fontsize=8)
    return embedded(axes)


def _searched(sweep: Sweep) -> str:
    axes = chart("sp", "validation mAP50")
    scored = [trial for trial in sweep.pruned if "val_map50" in trial.metrics]
    for label, marker, finished in (("finished", "o", True), ("stopped early", "x", False)):
        trials = [trial for trial in scored if bool(trial.weights) == finished]
        points = [(t.settings["sp"], 100 * t.metrics["val_map50"]) for t in trials]
        axes.plot(*np.reshape(points, (-1, 2)).T, marker, label=label)
        for trial, point in zip(trials[:LABELS], points, strict=False):
            text = f"sr {trial.settings['sr']:g}"
            axes.annotate(text, point, (0, 6), textcoords="offset points", ha="center", size=7)
    axes.margins(0.18)
    axes.legend(frameon=False, fontsize=8)
    return embedded(axes)


def _parts(trial: Trial, dense: Trial, goal: Goal, dataset: Dataset) -> list[dict[str, Any]]:
    images = dataset.split("val")
    parts = {"val_map50": ("all", len(images))}
    for label, name in enumerate(dataset.classes):
        count = sum(any(box.label == label for box in sample.boxes) for sample in images)
        parts[f"val_map50/class/{class_keys(dataset.classes)[name]}"] = (name, count)
    for key, value in dense.metrics.items():
        if key.startswith("val_images/"):
            parts[key.replace("images", "map50", 1)] = (key.partition("/")[2], int(value))
    floors = goal.floors(dense.metrics)
    return [
        {
            "name": name,
            "images": count,
            "dense": dense.metrics[key],
            "pruned": trial.metrics[key],
            "floor": floors.get(key),
        }
        for key, (name, count) in parts.items()
        if key in dense.metrics
    ]


def _channels(dense: Detector, pruned: Detector) -> str:
    axes = chart("layer", "channels", (10.5, 2.8))
    full, kept = _widths(dense), _widths(pruned)
    for widths, label, colour in ((full, "dense", "lightgrey"), (kept, "pruned", "tab:blue")):
        axes.bar(
            range(len(full)), [widths.get(name, 0) for name in full], color=colour, label=label
        )
    layers = [name.split(".")[1] for name in full]
    # A layer of one convolution has no room for a label.
    starts = {layer: layers.index(layer) for layer in layers if layers.count(layer) > 1}
    axes.set_xticks(list(starts.values()), [*list(starts)[:-1], "head"], size=8)
    axes.margins(x=0.005)
    axes.legend(frameon=False)
    return embedded(axes)


def _widths(detector: Detector) -> dict[str, int]:
    """Detect's towers go by their scale, since dropping one renumbers the others."""
    scales, head = scale_names(detector.network), len(detector.network.model) - 1
    tower = re.compile(rf"(?<=^model\.{head}\.cv[23]\.)\d")
    widths = widths_of(detector.network)
    return {tower.sub(lambda level: scales[int(level[0])], name): widths[name] for name in widths}


def _samples(detector: Detector, threshold: float, dataset: Dataset) -> list[dict[str, Any]]:
    images = dataset.split("val")
    chosen = images[:: max(1, len(images) // SAMPLES)][:SAMPLES]
    found = detect(torch_predictor(detector), [read_image(s.path) for s in chosen], threshold)
    return [
        photo(
            sample,
            [Mark("found", f"{detector.classes[int(r[5])]} {r[4]:.2f}", r[:4]) for r in rows],
            f"{sample.name}: {sample.lighting}, {sample.occlusion} occlusion",
        )
        for sample, rows in zip(chosen, found, strict=True)
    ]

"""A sweep's report: which model to ship, and the evidence."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calfnet.data.dataset import Dataset
from calfnet.data.images import read_image
from calfnet.evaluation.margins import class_keys
from calfnet.evaluation.pages import Mark, chart, embedded, photo, render
from calfnet.evaluation.predictor import detect, torch_predictor
from calfnet.models.detector import Detector
from calfnet.models.weights import load_detector
from calfnet.pruning.charts import channels_chart
from calfnet.sweep.cache import StageCache
from calfnet.sweep.recipe import Goal
from calfnet.sweep.records import Sweep, Trial
from calfnet.sweep.selection import shortfall
from calfnet.sweep.study import importances

SAMPLES, LABELS = 6, 8
MARKS = {"fine-tuned": "o", "cut, not fine-tuned": "^", "stopped in fine-tuning": "x"}


def report_page(sweep: Sweep, dataset: Dataset, cache: StageCache) -> str:
    """With no qualifier, the nearest miss is examined."""
    dense, *pruned = sweep.finalists
    shown = sweep.best or min(pruned, key=lambda t: shortfall(t.metrics, sweep), default=None)
    details = {}
    if shown:
        detector = load_detector(cache.weights(shown.weights))
        details = {
            "parts": _parts(shown, dense, sweep.goal, dataset),
            "channels": embedded(
                channels_chart(load_detector(cache.weights(dense.weights)), {"pruned": detector})
            ),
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
    least = finalists[0].metrics["val_map50"] - goal.max_drop
    axes.axhline(least, color="grey", linestyle="--", linewidth=1, label="the least that qualifies")
    unkeyed = {"tab:green": "best", "tab:grey": "unpruned", "tab:blue": "pruned"}
    for trial in finalists:
        point = trial.metrics["latency_ms"], trial.metrics["val_map50"]
        colour = (
            "tab:green" if trial is best else "tab:grey" if trial.kind == "dense" else "tab:blue"
        )
        axes.plot(*point, "o", color=colour, label=unkeyed.pop(colour, None))
        text = f"sp {trial.settings['sp']:.3g}" * (trial.kind != "dense")
        axes.annotate(text, point, (0, 6), textcoords="offset points", ha="center", size=8)
    axes.margins(0.18)
    axes.set_xlim(left=0)
    axes.legend(frameon=False, fontsize=8)
    return embedded(axes)


def _searched(sweep: Sweep) -> str:
    axes = chart("sp", "validation mAP50")
    scored = [trial for trial in sweep.pruned if "val_map50" in trial.metrics]
    for label, marker in MARKS.items():
        if not (trials := [trial for trial in scored if _progress(trial) == label]):
            continue
        points = [(t.settings["sp"], t.metrics["val_map50"]) for t in trials]
        axes.plot(*np.reshape(points, (-1, 2)).T, marker, label=label)
        for trial, point in zip(trials[:LABELS], points, strict=False):
            text = f"sr {trial.settings['sr']:g}"
            axes.annotate(text, point, (0, 6), textcoords="offset points", ha="center", size=7)
    axes.margins(0.18)
    if scored:
        axes.legend(frameon=False, fontsize=8)
    return embedded(axes)


def _progress(trial: Trial) -> str:
    if "box_loss" not in trial.metrics:
        return "cut, not fine-tuned"
    return "fine-tuned" if trial.weights else "stopped in fine-tuning"


def _parts(trial: Trial, dense: Trial, goal: Goal, dataset: Dataset) -> list[dict[str, Any]]:
    images = dataset.split("val")
    parts = {"val_map50": ("all", len(images))}
    for label, name in enumerate(dataset.classes):
        count = sum(any(box.label == label for box in sample.boxes) for sample in images)
        parts[f"val_map50/class/{class_keys(dataset.classes)[name]}"] = (name, count)
    for key, value in dense.metrics.items():
        if key.startswith("val_images/"):
            parts[key.replace("images", "map50", 1)] = (
                ": ".join(key.split("/", 2)[1:]),
                int(value),
            )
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

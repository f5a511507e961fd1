"""A sweep's report: which model to ship, and the evidence."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from calfnet.data.dataset import Dataset
from calfnet.data.images import read_image
from calfnet.evaluation.pages import Mark, chart, embedded, photo, render
from calfnet.evaluation.predictor import detect, torch_predictor
from calfnet.models.detector import Detector
from calfnet.models.weights import widths_of
from calfnet.pruning.layers import scale_names
from calfnet.sweep.ranking import accuracy, shortfalls
from calfnet.sweep.recipe import Goal
from calfnet.sweep.result import Sweep
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.trial import Trial

SAMPLES = 6


def report_page(sweep: Sweep, dataset: Dataset, shelf: Shelf) -> str:
    """With no qualifier, the nearest miss is examined."""
    dense, *pruned = sweep.finalists
    shown = sweep.best or max(pruned, key=accuracy, default=None)
    details = {}
    if shown:
        detector = shelf.detector(shown.weights)
        details = {
            "parts": _parts(shown, dense, sweep.goal, dataset),
            "channels": _channels(shelf.detector(dense.weights), detector),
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
        grid=_grid(sweep.trials),
        **details,
    )


def _front(finalists: Sequence[Trial], best: Trial | None, goal: Goal) -> str:
    axes = chart("milliseconds a frame", "validation mAP50")
    least = 100 * (finalists[0].metrics["val_map50"] - goal.max_drop)
    axes.axhline(least, color="grey", linestyle="--", linewidth=1, label="the least that qualifies")
    for trial in finalists:
        point = trial.metrics["latency_ms"], 100 * trial.metrics["val_map50"]
        axes.plot(*point, "o", color="tab:green" if trial is best else "tab:blue")
        text = f"sp {trial.candidate.sp:.3g}" if trial.candidate else "dense"
        axes.annotate(text, point, (0, 6), textcoords="offset points", ha="center", size=8)
    axes.margins(0.18)
    axes.set_xlim(left=0)
    axes.legend(frameon=False, fontsize=8)
    return embedded(axes)


def _grid(trials: Sequence[Trial]) -> str:
    axes = chart("sp", "sr")
    points = [(trial.candidate, trial) for trial in trials if trial.candidate]
    speedups, rates = (sorted({point[axis] for point, _ in points}) for axis in (0, 1))
    scores = np.full((len(rates), len(speedups)), np.nan)
    for (sp, sr, *_), trial in points:
        if trial.output:
            cell = rates.index(sr), speedups.index(sp)
            scores[cell] = np.fmax(scores[cell], 100 * trial.metrics["val_map50"])
    if points:
        axes.imshow(scores, "Greens", aspect="auto", origin="lower", alpha=0.55)
    for row, column in np.argwhere(np.isfinite(scores)):
        axes.text(column, row, f"{scores[row, column]:.1f}", ha="center", va="center", size=9)
    axes.set_xticks(range(len(speedups)), [f"{sp:.3g}" for sp in speedups])
    axes.set_yticks(range(len(rates)), [f"{sr:g}" for sr in rates])
    return embedded(axes)


def _parts(trial: Trial, dense: Trial, goal: Goal, dataset: Dataset) -> list[dict[str, Any]]:
    images = dataset.split("val")
    parts = {"val_map50": ("all", len(images))}
    for label, name in enumerate(dataset.classes):
        count = sum(any(box.label == label for box in sample.boxes) for sample in images)
        parts[f"val_map50/class/{label}"] = (name, count)
    for key, value in dense.metrics.items():
        if key.startswith("val_images/"):
            parts[key.replace("images", "map50", 1)] = (key.partition("/")[2], int(value))
    misses = shortfalls(trial.metrics, dense.metrics, goal)
    return [
        {
            "name": name,
            "images": count,
            "dense": dense.metrics[key],
            "pruned": trial.metrics[key],
            "misses": key in misses,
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

"""The papers' columns for any model, and tables of them."""

import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from calfnet.data.dataset import Dataset, Sample, Split
from calfnet.data.letterbox import input_shape
from calfnet.deploy.latency import time_predictor
from calfnet.deploy.runtimes import facts_in, open_predictor, runtime_of
from calfnet.errors import CalfnetError
from calfnet.evaluation.accuracy import Matches, match, score, slices
from calfnet.evaluation.outside import match_results
from calfnet.evaluation.predictor import Predictor, torch_predictor
from calfnet.models.detector import Detector, size_of
from calfnet.models.provenance import Trained, unseen
from calfnet.models.record import TrainingRecord
from calfnet.models.weights import load_detector
from calfnet.spreadsheets import write_csv

TIMED_SECONDS = 0.5
# Key: heading, and decimals.
COLUMNS = {
    "params": ("parameters", 0),
    "gflops": ("GFLOPs", 1),
    "mb": ("MB", 1),
    "precision": ("P", 3),
    "recall": ("R", 3),
    "f1": ("F1", 3),
    "map50": ("mAP50", 3),
    "map50_95": ("mAP50-95", 3),
    "ms": ("ms", 1),
    "fps": ("frames/s", 0),
}
WITH_SPREAD = ("map50", "map50_95")

Measured = dict[str, float]


class Row(NamedTuple):
    """One model or method, with a measurement for each seed that finished."""

    name: str
    runs: list[Measured]
    failure: str = ""
    charts: Mapping[str, Any] = {}
    """By name, the axes of what was done to this model."""

    def means(self) -> Measured:
        """Each column's mean, and under `_sd` its standard deviation if there are several runs."""
        columns = {key: [run[key] for run in self.runs] for key in next(iter(self.runs), ())}
        spread = WITH_SPREAD if len(self.runs) > 1 else ()
        means = {key: statistics.fmean(values) for key, values in columns.items()}
        return means | {f"{key}_sd": statistics.stdev(columns[key]) for key in spread}


def unseen_by_files(dataset: Dataset, paths: Sequence[Path], split: Split = "val") -> Dataset:
    """As `unseen`, for weights, exports and COCO results files."""
    return unseen(dataset, *map(_trained, paths), split=split)


def _trained(path: Path) -> Trained:
    if path.suffix.lower() == ".json":
        return Trained((), TrainingRecord(complete=False))
    if runtime_of(path) == "torch":
        detector = load_detector(path)
        return Trained(detector.classes, detector.record)
    try:
        facts = facts_in(path)
    except CalfnetError:  # Another tool's export states only its classes.
        facts = {"classes": open_predictor(path).classes}
    return Trained(facts["classes"], TrainingRecord.from_json(facts.get("trained_on")))


def measure(detector: Detector, dataset: Dataset, samples: Sequence[Sample]) -> Measured:
    """All columns. MB is at two bytes a parameter, as the papers' files are."""
    size = size_of(detector)
    return {
        **size,
        "mb": size["params"] * 2 / 2**20,
        **_run(torch_predictor(detector), dataset, samples),
    }


def measure_file(path: Path, dataset: Dataset, samples: Sequence[Sample]) -> Measured:
    """The columns that weights, an export or a COCO results file allow."""
    if path.suffix.lower() == ".json":
        return _accuracy(match_results(path, dataset, samples), dataset)
    if runtime_of(path) == "torch":
        return measure(load_detector(path), dataset, samples)
    return _run(open_predictor(path), dataset, samples)


def _run(predictor: Predictor, dataset: Dataset, samples: Sequence[Sample]) -> Measured:
    accuracy = _accuracy(match(predictor, samples, dataset.classes), dataset)
    shape = input_shape((sample.size for sample in samples), predictor.imgsz)
    ms = time_predictor(predictor, shape, TIMED_SECONDS).median_ms
    return {**accuracy, "ms": ms, "fps": 1000 / ms}


def _accuracy(matches: Sequence[Matches], dataset: Dataset) -> Measured:
    scores = score(matches, dataset.classes)
    measured = {key: getattr(scores, key) for key in ("precision", "recall", *WITH_SPREAD)}
    parts = {"class/" + name: each for name, each in scores.classes.items()}
    measured |= {f"map50/{name}": each.map50 for name, each in parts.items()}
    measured |= {
        f"map50/{n}": score(part, dataset.classes).map50 for n, part in slices(matches).items()
    }
    return {**measured, "f1": statistics.harmonic_mean([scores.precision, scores.recall])}


def as_markdown(rows: Sequence[Row], split: str, synthetic: bool) -> str:
    def cell(means: Measured, key: str, decimals: int) -> str:
        parts = [means[name] for name in (key, f"{key}_sd") if name in means]
        return " ± ".join(f"{part:,.{decimals}f}" for part in parts) or "-"

    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", " ".join(text.split()))

    lines = [["model", "seeds", *(heading for heading, _ in COLUMNS.values())]]
    lines.append(["---", *["---:"] * (len(COLUMNS) + 1)])
    for row in rows:
        cells = (cell(row.means(), key, decimals) for key, (_, decimals) in COLUMNS.items())
        lines.append([plain(row.name), str(len(row.runs)), *cells])
    parts = _parts(rows)
    by_part = [["mAP50", *(plain(key.partition("/")[2].replace("/", " ")) for key in parts)]]
    by_part.append(["---", *["---:"] * len(parts)])
    by_part += [[plain(row.name), *(cell(row.means(), key, 3) for key in parts)] for row in rows]
    notes = [f"On the {split} split{' of synthetic data' * synthetic}; ± is a standard deviation."]
    notes += [
        f"A run of {plain(row.name)} failed: {plain(row.failure)}" for row in rows if row.failure
    ]
    tables = ("\n".join(f"| {' | '.join(line)} |" for line in each) for each in (lines, by_part))
    return "\n\n".join([*tables, "\n".join(notes)]) + "\n"


def _parts(rows: Sequence[Row]) -> list[str]:
    """The keys of the classes' and the slices' scores."""
    return list(dict.fromkeys(key for row in rows for key in row.means() if "/" in key))


def write_comparison(stem: Path, rows: Sequence[Row], split: str, synthetic: bool) -> None:
    """Write the tables twice, with .md and .csv after `stem`, and any charts as -NAME.png."""
    for name, axes in (chart for row in rows for chart in row.charts.items()):
        axes.figure.savefig(f"{stem}-{name}.png", metadata={"Software": "calfnet compare"})
    Path(f"{stem}.md").write_text(as_markdown(rows, split, synthetic), "utf-8")
    keys = [*COLUMNS, *(f"{key}_sd" for key in WITH_SPREAD), *_parts(rows)]
    lines = ([row.name, len(row.runs), *map(row.means().get, keys)] for row in rows)
    write_csv(Path(f"{stem}.csv"), [["model", "seeds", *keys], *lines])

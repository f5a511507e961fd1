"""One dataset, the models that have been trained on it, and how two of them are compared."""

import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.pen import benchmark_pen
from calfnet.data.dataset import Dataset, Split
from calfnet.data.loading import load_dataset
from calfnet.data.splitting.recordings import time_order
from calfnet.evaluation.accuracy import Matches, match, score
from calfnet.evaluation.bootstrap import gain_intervals, unit_of
from calfnet.evaluation.predictor import torch_predictor
from calfnet.models.detector import Detector, new_detector, size_of
from calfnet.models.weights import load_detector, save_detector
from calfnet.progress import say
from calfnet.pruning.prune import Pruner
from calfnet.training.fine_tuning import fine_tune
from calfnet.training.loop import train
from calfnet.training.settings import FINE_TUNING_RATE, Training

IMGSZ, DENSE_EPOCHS = 320, 40
BLOCKS = 20
# How far mAP50 and mAP50-95 may fall.
MARGINS = (0.01, 0.02)
HEADER = ["model", "GFLOPs", "params", "mAP50", "gain", "margin", "mAP50-95", "gain", "margin"]


@dataclass(frozen=True)
class Made:
    detector: Detector
    seconds: float
    cpu_seconds: float


@dataclass(frozen=True)
class Bench:
    """Each model is made once and kept in `folder`, so an interrupted pass goes on."""

    source: str
    dataset: Dataset
    folder: Path
    split: Split

    @classmethod
    def open(cls, data: str, work: Path, split: Split) -> "Bench":
        dataset = benchmark_pen() if data == "pen" else load_dataset(Path(data))
        return cls(data, dataset, work / Path(data).name, split)

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def made(self, name: str, make: Callable[[], Detector]) -> Made:
        """The model called `name`, and how long it took to make."""
        times = self.folder / f"{name}.json"
        if not self.path(name).exists():
            say(f"Making {name}")
            wall, cpu = time.perf_counter(), time.process_time()
            save_detector(make(), self.path(name))
            times.write_text(json.dumps([time.perf_counter() - wall, time.process_time() - cpu]))
        # A model that was put into the folder by hand has no times.
        taken = json.loads(times.read_text()) if times.exists() else [math.nan] * 2
        return Made(load_detector(self.path(name)), *taken)

    def dense(self, architecture: str = "yolov8n-p2") -> Detector:
        start = new_detector(architecture, self.dataset.classes, IMGSZ)
        settings = Training(epochs=DENSE_EPOCHS)
        return self.made(architecture, lambda: train(start, self.dataset, settings)).detector

    def pruner(self, parent: Detector, seed: int = 0) -> Pruner:
        return Pruner(parent, self.dataset.split("train"), seed)

    def tuned(self, detector: Detector, epochs: int, seed: int = 0) -> Detector:
        settings = Training(epochs=epochs, learning_rate=FINE_TUNING_RATE, seed=seed)
        return fine_tune(detector, self.dataset, settings)

    def matches(self, detector: Detector, split: Split | None = None) -> list[Matches]:
        samples = self.dataset.split(split or self.split)
        return match(torch_predictor(detector), samples, self.dataset.classes)

    def rows(self, models: dict[str, Detector]) -> list[list[object]]:
        """Under `HEADER`: each model, and its gain in points on the first with a 95% interval."""
        matches = {name: self.matches(detector) for name, detector in models.items()}
        reference = next(iter(matches.values()))
        return [
            [
                name,
                size["gflops"],
                size["params"],
                *gains(reference, matches[name], self.dataset.classes),
            ]
            for name, size in zip(models, map(size_of, models.values()), strict=True)
        ]


def gains(reference: list[Matches], matches: list[Matches], classes: Sequence[str]) -> list[object]:
    """mAP50 and mAP50-95, each with its gain on `reference` and whether that meets the margin."""
    before, after = (score(each, classes) for each in (reference, matches))
    if matches is reference:
        return [after.map50, None, None, after.map50_95, None, None]
    cells: list[object] = []
    intervals = gain_intervals(_in_blocks(reference), matches, classes)
    for key, (low, high), margin in zip(("map50", "map50_95"), intervals, MARGINS, strict=True):
        gain = getattr(after, key) - getattr(before, key)
        outcome = "met" if low >= -margin else "missed" if high < -margin else "inconclusive"
        told = f"{100 * gain:+.1f} ({100 * low:+.1f}, {100 * high:+.1f})"
        cells += [getattr(after, key), told, outcome]
    return cells


def _in_blocks(matches: list[Matches]) -> list[Matches]:
    """Where there are too few recordings to resample, blocks of time stand in for them."""
    if unit_of(matches) == "recordings":
        return matches
    samples = sorted(
        (each.sample for each in matches), key=lambda s: (s.recording, time_order(s.name))
    )
    blocks = {
        s: f"{s.recording} {place * BLOCKS // len(samples)}" for place, s in enumerate(samples)
    }
    return [m._replace(sample=replace(m.sample, recording=blocks[m.sample])) for m in matches]

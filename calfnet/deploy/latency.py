"""How long a model takes for one frame on this device. Timing an export needs no PyTorch."""

import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from calfnet.data.letterbox import Shape
from calfnet.deploy.runtimes import open_predictor, require_runtime, runtime_of
from calfnet.evaluation.predictor import Predictor, torch_predictor
from calfnet.progress import progress

if TYPE_CHECKING:
    from calfnet.models.detector import Detector

TURNS = 5
# In each turn.
WARM_UP_RUNS, FEWEST_RUNS = 2, 2
# An architecture is timed with as many classes as the calf paper has.
CLASSES = tuple("abcde")


@dataclass(frozen=True, kw_only=True)
class Latency:
    """From a frame of bytes to its candidates: video decoding, resizing and NMS come on top."""

    median_ms: float
    p90_ms: float
    runs: int


def time_in_turns(predictors: Sequence[Predictor], seconds: float) -> list[Latency]:
    """Run each on single frames for `seconds`, in turns, so that noise falls on all alike."""
    times: list[list[float]] = [[] for _ in predictors]
    for _ in range(TURNS):
        for predictor, own in zip(predictors, times, strict=True):
            own += run_times(predictor, seconds / TURNS, time.perf_counter)
    spreads = [np.percentile(own, [50, 90]) * 1000 for own in times]
    return [
        Latency(median_ms=float(median), p90_ms=float(p90), runs=len(own))
        for (median, p90), own in zip(spreads, times, strict=True)
    ]


def time_predictor(predictor: Predictor, shape: Shape | None = None, seconds: float = 2) -> Latency:
    """`shape` is for a model that has none fixed."""
    return time_in_turns([replace(predictor, shape=predictor.shape or shape)], seconds)[0]


def run_times(predictor: Predictor, seconds: float, clock: Callable[[], float]) -> list[float]:
    """The seconds of each run on a single frame, after a warm-up."""
    shape = predictor.shape or (predictor.imgsz, predictor.imgsz)
    frames = np.random.default_rng(0).integers(0, 256, (1, *shape, 3), np.uint8)
    times: list[float] = []
    while len(times) < WARM_UP_RUNS + FEWEST_RUNS or sum(times) < seconds:
        started = clock()
        # No score is over 1, so the time does not depend on what the weights find in noise.
        predictor.candidates(frames, 1.0)
        times.append(clock() - started)
    return times[WARM_UP_RUNS:]


def runtime_predictor(
    detector: "Detector",
    runtime: str,
    sizes: Iterable[Shape],
    threads: int | None = None,
    precision: str = "fp32",
) -> Predictor:
    """The detector in `runtime`, with the input that frames of `sizes` need.

    INT8 is calibrated on no real image, so it is for timing alone.
    """
    import torch

    from calfnet.deploy.export import ENDINGS, Export, export_shape, write_export

    require_runtime(runtime, precision)
    shape = export_shape(detector, sizes)
    if runtime == "torch":
        torch.set_num_threads(threads or torch.get_num_threads())
        return replace(torch_predictor(detector), shape=shape)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, f"model{ENDINGS[runtime]}")
        write_export(detector, Export(path=path, format=runtime, precision=precision, shape=shape))
        return open_predictor(path, threads)


def is_on_gpu(runtime: str) -> bool:
    from calfnet.hardware import best_device

    return runtime == "engine" or (runtime == "torch" and best_device().type == "cuda")


def device_name(runtime: str) -> str:
    """What `runtime` runs on here."""
    import torch
    from ultralytics.utils.cpu import CPUInfo

    on_gpu = is_on_gpu(runtime) and torch.cuda.is_available()
    return torch.cuda.get_device_name() if on_gpu else CPUInfo.name()


def time_models(
    models: Sequence[Path],
    runtime: str,
    precision: str,
    camera: Shape | None,
    threads: int,
    seconds: float,
) -> list[dict[str, Any]]:
    """Time exports as they are, and weights or architectures' names in `runtime`."""
    rows, predictors = [], []
    for model in progress(models, "exporting"):
        if is_export := model.exists() and runtime_of(model) != "torch":
            predictors.append(open_predictor(model, threads))
        else:
            sizes = [camera or (1, 1)]
            predictors.append(
                runtime_predictor(_detector(model), runtime, sizes, threads, precision)
            )
        height, width = predictors[-1].shape or (0, 0)
        rows.append(
            {"runtime": runtime_of(model) if is_export else runtime, "input": f"{width}x{height}"}
        )
    latencies = time_in_turns(predictors, seconds)
    return [row | asdict(latency) for row, latency in zip(rows, latencies, strict=True)]


def _detector(model: Path) -> "Detector":
    from calfnet.models.architectures import is_architecture
    from calfnet.models.detector import new_detector
    from calfnet.models.weights import load_detector

    return (
        new_detector(str(model), CLASSES) if is_architecture(str(model)) else load_detector(model)
    )

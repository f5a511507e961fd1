"""How long a model takes for one frame on this device."""

import math
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from ultralytics.utils.cpu import CPUInfo

from calfnet.data.letterbox import Shape, input_shape
from calfnet.deploy.export import ENDINGS, Export, write_export
from calfnet.deploy.runtimes import open_predictor, runtime_of
from calfnet.errors import CalfnetError
from calfnet.evaluation.predictor import Predictor, torch_predictor
from calfnet.models.architectures import is_architecture
from calfnet.models.detector import Detector, new_detector
from calfnet.models.weights import load_detector
from calfnet.progress import progress
from calfnet.pruning.settings import Cut

if TYPE_CHECKING:
    from calfnet.pruning.prune import Pruner

SP_STEP = 1.05
TURNS = 5
# In each turn.
WARM_UP_RUNS, FEWEST_RUNS = 2, 2
# An architecture is timed with as many classes as the calf paper has.
CLASSES = tuple("abcde")


@dataclass(frozen=True, kw_only=True)
class Latency:
    """Of the network alone: decoding, resizing and NMS come on top."""

    median_ms: float
    p90_ms: float
    runs: int


def time_in_turns(predictors: Sequence[Predictor], seconds: float) -> list[Latency]:
    """Run each on single frames for `seconds`, in turns, so that noise falls on all alike."""
    times: list[list[float]] = [[] for _ in predictors]
    for _ in range(TURNS):
        for predictor, own in zip(predictors, times, strict=True):
            own += _turn(predictor, seconds / TURNS)
    spreads = [np.percentile(own, [50, 90]) * 1000 for own in times]
    return [
        Latency(median_ms=float(median), p90_ms=float(p90), runs=len(own))
        for (median, p90), own in zip(spreads, times, strict=True)
    ]


def time_predictor(predictor: Predictor, shape: Shape | None = None, seconds: float = 2) -> Latency:
    """`shape` is for a model that has none fixed."""
    return time_in_turns([replace(predictor, shape=predictor.shape or shape)], seconds)[0]


def _turn(predictor: Predictor, seconds: float) -> list[float]:
    shape = predictor.shape or (predictor.imgsz, predictor.imgsz)
    image = torch.from_numpy(np.random.default_rng(0).random((1, 3, *shape), np.float32))
    times: list[float] = []
    while len(times) < WARM_UP_RUNS + FEWEST_RUNS or sum(times) < seconds:
        started = time.perf_counter()
        predictor.run(image).cpu()  # The copy waits for a GPU to finish.
        times.append(time.perf_counter() - started)
    return times[WARM_UP_RUNS:]


def runtime_predictor(
    detector: Detector, runtime: str, sizes: Iterable[Shape], threads: int | None = None
) -> Predictor:
    """The detector in `runtime` at float32, with the input that frames of `sizes` need."""
    shape = input_shape(sizes, detector.imgsz)
    if runtime == "torch":
        torch.set_num_threads(threads or torch.get_num_threads())
        return replace(torch_predictor(detector), shape=shape)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, f"model{ENDINGS[runtime]}")
        write_export(detector, Export(path=path, format=runtime, precision="fp32", shape=shape))
        return open_predictor(path, threads)


def cut_within(pruner: "Pruner", cut: Cut, milliseconds: float, runtime: str) -> Cut:
    """`cut`, deepened as little as it takes for the model to run that fast on this device."""
    sizes = {sample.size for sample in pruner.images}

    def latency(sp: float) -> float:
        detector = pruner.prune(replace(cut, sp=sp, refit=False))
        return time_predictor(runtime_predictor(detector, runtime, sizes), seconds=0.5).median_ms

    low, high = cut.sp, pruner.most_sp(cut)
    if latency(low) <= milliseconds:
        return cut
    if (least := latency(high)) > milliseconds:
        raise CalfnetError(
            f"{milliseconds:g} ms cannot be reached: the narrowest cut takes {least:.1f} ms in"
            f" {runtime} here. Drop a scale with --drop, or train at a smaller imgsz."
        )
    while high > SP_STEP * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if latency(middle) <= milliseconds else (middle, high)
    return replace(cut, sp=high)


def device_name(runtime: str) -> str:
    """What `runtime` runs on here."""
    on_gpu = runtime in ("engine", "torch") and torch.cuda.is_available()
    return torch.cuda.get_device_name() if on_gpu else CPUInfo.name()


def time_models(
    models: Sequence[Path], runtime: str, camera: Shape | None, threads: int, seconds: float
) -> list[dict[str, Any]]:
    """Time exports as they are, and weights or architectures' names in `runtime`."""
    rows, predictors = [], []
    for model in progress(models, "exporting"):
        named = is_architecture(str(model))
        if is_export := not named and runtime_of(model) != "torch":
            predictors.append(open_predictor(model, threads))
        else:
            detector = new_detector(str(model), CLASSES) if named else load_detector(model)
            predictors.append(runtime_predictor(detector, runtime, [camera or (1, 1)], threads))
        height, width = predictors[-1].shape or (0, 0)
        rows.append(
            {"runtime": runtime_of(model) if is_export else runtime, "input": f"{width}x{height}"}
        )
    latencies = time_in_turns(predictors, seconds)
    return [row | asdict(latency) for row, latency in zip(rows, latencies, strict=True)]

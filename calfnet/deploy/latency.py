"""How long a model takes for one frame on this device."""

import math
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from ultralytics.utils.cpu import CPUInfo

from calfnet.data.letterbox import Shape, input_shape
from calfnet.deploy.export import ENDINGS, PRECISIONS, Export, write_export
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
    image = torch.from_numpy(np.random.default_rng(0).random((1, 3, *shape), np.float32))
    times: list[float] = []
    while len(times) < WARM_UP_RUNS + FEWEST_RUNS or sum(times) < seconds:
        started = clock()
        predictor.run(image).cpu()  # The copy waits for a GPU to finish.
        times.append(clock() - started)
    return times[WARM_UP_RUNS:]


def check_precision(runtime: str, precision: str) -> None:
    if precision not in (offered := PRECISIONS.get(runtime, ("fp32",))):
        raise CalfnetError(f"{runtime} runs in {' or '.join(offered)}, not {precision}.")


def runtime_predictor(
    detector: Detector,
    runtime: str,
    sizes: Iterable[Shape],
    threads: int | None = None,
    precision: str = "fp32",
) -> Predictor:
    """The detector in `runtime`, with the input that frames of `sizes` need.

    INT8 is calibrated on no real image, so it is for timing alone.
    """
    check_precision(runtime, precision)
    shape = input_shape(sizes, detector.imgsz)
    if runtime == "torch":
        torch.set_num_threads(threads or torch.get_num_threads())
        return replace(torch_predictor(detector), shape=shape)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, f"model{ENDINGS[runtime]}")
        write_export(detector, Export(path=path, format=runtime, precision=precision, shape=shape))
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


def is_on_gpu(runtime: str) -> bool:
    return runtime in ("engine", "torch") and torch.cuda.is_available()


def device_name(runtime: str) -> str:
    """What `runtime` runs on here."""
    return torch.cuda.get_device_name() if is_on_gpu(runtime) else CPUInfo.name()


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
        named = is_architecture(str(model))
        if is_export := not named and runtime_of(model) != "torch":
            predictors.append(open_predictor(model, threads))
        else:
            detector = new_detector(str(model), CLASSES) if named else load_detector(model)
            sizes = [camera or (1, 1)]
            predictors.append(runtime_predictor(detector, runtime, sizes, threads, precision))
        height, width = predictors[-1].shape or (0, 0)
        rows.append(
            {"runtime": runtime_of(model) if is_export else runtime, "input": f"{width}x{height}"}
        )
    latencies = time_in_turns(predictors, seconds)
    return [row | asdict(latency) for row, latency in zip(rows, latencies, strict=True)]

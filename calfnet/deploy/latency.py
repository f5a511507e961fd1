"""How long a model takes for one frame on this device."""

import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calfnet.data.letterbox import Shape, input_shape
from calfnet.deploy.export import ENDINGS, Export, write_export
from calfnet.deploy.runtimes import open_predictor, runtime_of
from calfnet.evaluation.predictor import Predictor, torch_predictor
from calfnet.models.architectures import is_architecture
from calfnet.models.detector import new_detector
from calfnet.models.weights import load_detector

WARM_UP_RUNS = 5
FEWEST_RUNS = 10
# An architecture is timed with as many classes as the calf paper has.
CLASSES = tuple("abcde")


@dataclass(frozen=True, kw_only=True)
class Latency:
    """Of the network alone: decoding, resizing and NMS come on top."""

    median_ms: float
    p90_ms: float
    runs: int


def time_predictor(
    predictor: Predictor, shape: Shape | None = None, seconds: float = 2.0
) -> Latency:
    """Run single frames for `seconds`. `shape` is for a model that has none fixed."""
    shape = predictor.shape or shape or (predictor.imgsz, predictor.imgsz)
    image = torch.rand(1, 3, *shape, generator=torch.Generator().manual_seed(0))

    def timed() -> float:
        started = time.perf_counter()
        predictor.run(image).cpu()  # The copy waits for a GPU to finish.
        return time.perf_counter() - started

    for _ in range(WARM_UP_RUNS):
        timed()
    times = [timed() for _ in range(FEWEST_RUNS)]
    deadline = time.perf_counter() + seconds - sum(times)
    while time.perf_counter() < deadline:
        times.append(timed())
    median, p90 = np.percentile(times, [50, 90]) * 1000
    return Latency(median_ms=float(median), p90_ms=float(p90), runs=len(times))


def time_model(
    model: Path, runtime: str, camera: Shape | None, threads: int, seconds: float
) -> dict[str, Any]:
    """Time an export as it is, or weights or an architecture's name in `runtime`."""
    torch.set_num_threads(threads)
    named = is_architecture(str(model))
    with tempfile.TemporaryDirectory() as folder:
        if not named and runtime_of(model) != "torch":
            runtime, predictor = runtime_of(model), open_predictor(model)
            shape = predictor.shape or (0, 0)
        else:
            detector = new_detector(str(model), CLASSES) if named else load_detector(model)
            shape = input_shape([camera or (1, 1)], detector.imgsz)
            if runtime == "torch":
                predictor = torch_predictor(detector)
            else:
                path = Path(folder, f"model{ENDINGS[runtime]}")
                write_export(
                    detector, Export(path=path, format=runtime, precision="fp32", shape=shape)
                )
                predictor = open_predictor(path)
        latency = time_predictor(predictor, shape, seconds)
    return {"runtime": runtime, "input": f"{shape[1]}x{shape[0]}", **asdict(latency)}

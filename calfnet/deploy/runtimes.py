"""Opening a weights file or an export as a `Predictor`."""

import ast
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor
from ultralytics.nn.backends.base import BaseBackend
from ultralytics.utils import YAML

from calfnet.deploy.formats import engine_description, optional
from calfnet.errors import CalfnetError
from calfnet.evaluation.predictor import Predictor, torch_predictor
from calfnet.models.detector import facts_of
from calfnet.models.weights import load_detector

RunOne = Callable[[np.ndarray], np.ndarray]


def runtime_of(path: Path) -> str:
    """`onnx`, `openvino` or `engine` for an export, and `torch` for weights."""
    if path.is_dir() or path.suffix == ".xml":
        return "openvino"
    return {".onnx": "onnx", ".engine": "engine"}.get(path.suffix.lower(), "torch")


def open_predictor(path: str | Path, threads: int | None = None) -> Predictor:
    """Open any model. Exports run on `threads` of the CPU, by default as many as PyTorch has.

    PyTorch's own count belongs to the process, so for weights `threads` sets it for all.
    """
    runtime = runtime_of(path := Path(path))
    if runtime == "torch":
        if threads:
            torch.set_num_threads(threads)
        return torch_predictor(load_detector(path))
    if not path.exists():
        raise CalfnetError(f"{path}: no such file.")
    classes, shape = _described(path)
    try:
        run_one = OPENERS[runtime](path, threads or torch.get_num_threads())
        output = run_one(np.zeros((1, 3, *shape), np.float32))
    except CalfnetError:
        raise
    except Exception as error:  # The runtimes' errors share no other base.
        raise CalfnetError(f"{path} cannot run on one float32 image: {error}") from error
    if output.shape[:-1] != (1, 4 + len(classes)):
        raise CalfnetError(f"{path} is no plain detector: export its weights with calfnet.")

    def run(images: Tensor) -> Tensor:
        # In NumPy, as PyTorch's threads spin after a copy, on the cores that the runtime needs.
        outputs = [run_one(np.ascontiguousarray(image[None])) for image in images.numpy()]
        return torch.from_numpy(np.concatenate(outputs))

    return Predictor(run=run, classes=classes, imgsz=max(shape), shape=shape)


def facts_in(path: Path) -> dict[str, Any]:
    """The size, classes and origin of a weights file, or of the one that an export came from."""
    if runtime_of(path) == "torch" or not path.exists():
        return facts_of(load_detector(path))
    if source := _metadata(path).get("calfnet_source"):
        return json.loads(source)
    raise CalfnetError(f"{path} does not state its size. Give the weights that it came from.")


def _metadata(path: Path) -> dict[str, Any]:
    beside = engine_description(path)
    return YAML.load(beside) if beside.is_file() else BaseBackend.read_metadata(path)


def _described(path: Path) -> tuple[tuple[str, ...], tuple[int, int]]:
    metadata = _metadata(path)
    if not {"names", "imgsz"} <= metadata.keys():
        raise CalfnetError(
            f"{path} is no whole export: it names no classes. Make one with `calfnet export`."
        )
    names, (height, width) = (ast.literal_eval(str(metadata[key])) for key in ("names", "imgsz"))
    return tuple(names.values()), (height, width)


def _open_onnx(path: Path, threads: int) -> RunOne:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Idle threads would otherwise spin on the cores that decoding and NMS need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda image: session.run(None, {"images": image})[0]


def _open_openvino(path: Path, threads: int) -> RunOne:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # Left alone, it turns to bfloat16 where it can.
        "ENABLE_CPU_PINNING": False,
    }
    graph = next(path.glob("*.xml")) if path.is_dir() else path
    model = optional("openvino").Core().compile_model(graph, "CPU", settings)
    return lambda image: model(image)[0]


def _open_engine(path: Path, threads: int) -> RunOne:
    optional("tensorrt")
    from ultralytics.nn.backends.tensorrt import TensorRTBackend

    engine = TensorRTBackend(path, torch.device("cuda:0"))
    dtype = torch.float16 if engine.fp16 else torch.float32

    def run_one(image: np.ndarray) -> np.ndarray:
        (output,) = engine.forward(torch.from_numpy(image).to("cuda:0", dtype))
        return output.float().cpu().numpy()

    return run_one


OPENERS = {"onnx": _open_onnx, "openvino": _open_openvino, "engine": _open_engine}

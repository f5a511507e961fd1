"""Opening a weights file or an export as a `Predictor`. An export for a CPU needs no PyTorch."""

import ast
import functools
import importlib
import importlib.util
import json
import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnx
import onnxruntime
import yaml
from google.protobuf.message import DecodeError

from calfnet.data.letterbox import Shape
from calfnet.deploy.lean import RAW_OUTPUTS, anchors_of, decode, lean_onnx, lean_openvino
from calfnet.errors import CalfnetError, nearest
from calfnet.evaluation.predictor import Predictor, torch_predictor
from calfnet.evaluation.suppression import candidates_in

# For each runtime, the precisions that it has, and the optional packages that write each.
PRECISIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "onnx": {"fp32": (), "int8": ()},
    "openvino": {"fp32": ("openvino",), "int8": ("openvino",)},
    "ncnn": {"fp32": ("ncnn", "pnnx")},
    "engine": {"fp32": ("tensorrt",), "fp16": ("tensorrt",)},
    "torch": {"fp32": ()},
}
ON_THE_DEVICE = "export on the NVIDIA device itself, with TensorRT installed there"
# While a thread captures a CUDA graph, as opening an engine does, no other may use the GPU.
ENGINE_LOCK = threading.Lock()


class Graphs(NamedTuple):
    """An export in its runtime. Each function runs one image."""

    whole: Callable[[np.ndarray], np.ndarray]
    """From `images` to `output0`."""
    lean: Callable[[np.ndarray], Sequence[np.ndarray]]
    """From 1 x H x W x 3 bytes to the outputs that it was opened for."""


def require_runtime(runtime: str, precision: str = "fp32") -> None:
    """Refuse, before any work is done, a pair that does not exist or cannot be exported here."""
    if runtime not in PRECISIONS:
        raise CalfnetError(f"no runtime is named {runtime!r}{nearest(runtime, PRECISIONS)}")
    if precision not in (offered := PRECISIONS[runtime]):
        raise CalfnetError(f"{runtime} comes in {' or '.join(offered)}, not {precision}.")
    if missing := [name for name in offered[precision] if not importlib.util.find_spec(name)]:
        raise _not_installed(*missing)


def optional(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise _not_installed(name) from error


def _not_installed(*names: str) -> CalfnetError:
    remedy = ON_THE_DEVICE if "tensorrt" in names else f"run `pip install {' '.join(names)}`"
    if "tensorrt" not in names and not importlib.util.find_spec("torch"):
        remedy = f"run `scripts/install-monitor {sys.prefix} {names[0]}`"
    return CalfnetError(f"{names[0]} is not installed: {remedy}.")


def default_threads() -> int:
    """Every core, unless the user or Ray has said how many."""
    return int(os.environ["OMP_NUM_THREADS"].split(",")[0] or 1)


def runtime_of(path: Path) -> str:
    """`onnx`, `openvino`, `ncnn` or `engine` for an export, and `torch` for weights."""
    if path.is_dir():
        return "ncnn" if any(path.glob("*.param")) else "openvino"
    endings = {".onnx": "onnx", ".xml": "openvino", ".param": "ncnn", ".engine": "engine"}
    return endings.get(path.suffix.lower(), "torch")


def open_predictor(path: str | Path, threads: int | None = None) -> Predictor:
    """Open any model. Exports run on `threads` of the CPU, by default on all.

    PyTorch's own count belongs to the process, so for weights `threads` sets it for all.
    """
    runtime = runtime_of(path := Path(path))
    if not path.exists():
        raise CalfnetError(f"{path}: no such file. calfnet downloads no model: give a file's path.")
    if runtime == "torch":
        return _open_weights(path, threads)
    metadata = _metadata(path)
    if not {"names", "imgsz"} <= metadata.keys():
        raise CalfnetError(
            f"{path} is no whole export: it names no classes. Make one with `calfnet export`."
        )
    names, (height, width) = (ast.literal_eval(str(metadata[key])) for key in ("names", "imgsz"))
    classes, shape = tuple(names.values()), (height, width)
    # Only a graph that has `RAW_OUTPUTS` states its strides.
    strides = ast.literal_eval(str(metadata.get("calfnet_strides", [])))
    outputs = RAW_OUTPUTS if strides else ("output0",)
    try:
        graphs = OPENERS[runtime](path, threads or default_threads(), shape, outputs)
        last = graphs.lean(np.zeros((1, *shape, 3), np.uint8))[-1]
    except CalfnetError:
        raise
    except Exception as error:  # The runtimes' errors share no other base.
        raise CalfnetError(f"{path} cannot run on one float32 image: {error}") from error
    if last.shape[:-1] != (1, len(classes) + (0 if strides else 4)):
        raise CalfnetError(f"{path} is no plain detector: export its weights with calfnet.")
    anchors = anchors_of(shape, strides) if strides else None

    def lean(frame: np.ndarray, confidence: float) -> np.ndarray:
        found = graphs.lean(frame[None])
        if anchors is None:
            return candidates_in(found[0][0], confidence)
        return decode(found[0][0], found[1][0], anchors, confidence)

    def run(images: Any) -> Any:
        import torch

        # In NumPy, as PyTorch's threads spin after a copy, on the cores that the runtime needs.
        found = [graphs.whole(np.ascontiguousarray(image[None])) for image in images.numpy()]
        return torch.from_numpy(np.concatenate(found))

    return Predictor(run=run, lean=lean, classes=classes, imgsz=max(shape), shape=shape)


def facts_in(path: Path) -> dict[str, Any]:
    """The size, classes and origin of a weights file, or of the one that an export came from."""
    if not path.exists():
        raise CalfnetError(f"{path}: no such file. calfnet downloads no model: give a file's path.")
    if runtime_of(path) == "torch":
        from calfnet.models.detector import facts_of
        from calfnet.models.weights import load_detector

        return facts_of(load_detector(path))
    if source := _metadata(path).get("calfnet_source"):
        return json.loads(source)
    raise CalfnetError(f"{path} does not state its size. Give the weights that it came from.")


def engine_description(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.yaml")


def _metadata(path: Path) -> dict[str, Any]:
    """What an export says of itself, where Ultralytics keeps it. A damaged one says nothing."""
    runtime, file = runtime_of(path), engine_description(path)
    if runtime == "engine" and not file.is_file():
        from ultralytics.nn.backends.base import BaseBackend

        return BaseBackend.read_metadata(path)
    try:
        if runtime == "onnx":
            model = onnx.load_from_string(path.read_bytes())
            return {entry.key: entry.value for entry in model.metadata_props}
        if runtime != "engine":
            file = (path if path.is_dir() else path.parent) / "metadata.yaml"
        content = yaml.safe_load(file.read_bytes())
    except (FileNotFoundError, DecodeError, yaml.YAMLError):
        return {}
    return content if isinstance(content, dict) else {}


def _open_weights(path: Path, threads: int | None) -> Predictor:
    import torch

    from calfnet.models.weights import load_detector

    if threads:
        torch.set_num_threads(threads)
    return torch_predictor(load_detector(path))


def onnx_session(model: onnx.ModelProto, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Idle threads would otherwise spin on the cores that decoding and NMS need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    content = model.SerializeToString()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _open_onnx(path: Path, threads: int, shape: Shape, outputs: Sequence[str]) -> Graphs:
    model = onnx.load(path, format="protobuf")
    whole = functools.cache(lambda: onnx_session(model, threads))
    session = onnx_session(lean_onnx(model, shape, outputs), threads)
    channels = session.get_inputs()[0].shape[-1]

    def lean(frame: np.ndarray) -> list[np.ndarray]:
        if channels == 4:
            frame = cv2.cvtColor(frame[0], cv2.COLOR_RGB2RGBA)[None]
        return session.run(outputs, {"frame": frame})

    return Graphs(lambda image: whole().run(None, {"images": image})[0], lean)


def _open_openvino(path: Path, threads: int, shape: Shape, outputs: Sequence[str]) -> Graphs:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # Left alone, it turns to bfloat16 where it can.
        "ENABLE_CPU_PINNING": False,
    }
    openvino = optional("openvino")
    core = openvino.Core()
    core.set_property({"ENABLE_MMAP": False})  # The files may be gone before `whole` is compiled.
    model = core.read_model(next(path.glob("*.xml")) if path.is_dir() else path)
    whole = functools.cache(lambda: core.compile_model(model, "CPU", settings))
    compiled = core.compile_model(lean_openvino(openvino, model, outputs), "CPU", settings)
    request = compiled.create_infer_request()
    # The request's own buffers, which spare each call the checks and copies of a general one.
    source, results = request.input_tensors[0].data, [each.data for each in request.output_tensors]

    def lean(frame: np.ndarray) -> list[np.ndarray]:
        source[:] = frame
        request.infer(share_outputs=True)
        return results

    return Graphs(lambda image: whole()(image)[0], lean)


def _open_ncnn(path: Path, threads: int, shape: Shape, outputs: Sequence[str]) -> Graphs:
    ncnn = optional("ncnn")
    graph = next(path.glob("*.param")) if path.is_dir() else path
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    # Left alone, it turns to float16 where it can, which the export's check has not seen.
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    if net.load_param(str(graph)) or net.load_model(str(graph.with_suffix(".bin"))):
        raise CalfnetError(f"{path} is no whole export. Make one with `calfnet export`.")

    def whole(image: np.ndarray) -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input(net.input_names()[0], ncnn.Mat(image[0]))
            return np.array(extractor.extract(net.output_names()[0])[1])[None]

    return Graphs(whole, lambda frame: [whole(_as_floats(frame))])


def _open_engine(path: Path, threads: int, shape: Shape, outputs: Sequence[str]) -> Graphs:
    optional("tensorrt")
    import torch
    from ultralytics.nn.backends.tensorrt import TensorRTBackend

    with ENGINE_LOCK:
        engine = TensorRTBackend(path, torch.device("cuda:0"))
    dtype = torch.float16 if engine.fp16 else torch.float32

    def whole(image: np.ndarray) -> np.ndarray:
        with ENGINE_LOCK:
            (output,) = engine.forward(torch.from_numpy(image).to("cuda:0", dtype))
            return output.float().cpu().numpy()

    return Graphs(whole, lambda frame: [whole(_as_floats(frame))])


def _as_floats(frame: np.ndarray) -> np.ndarray:
    return cv2.dnn.blobFromImage(frame[0], 1 / 255)


OPENERS = {
    "onnx": _open_onnx,
    "openvino": _open_openvino,
    "ncnn": _open_ncnn,
    "engine": _open_engine,
}

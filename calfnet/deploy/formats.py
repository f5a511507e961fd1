"""Writing a detector as ONNX, OpenVINO or TensorRT, described as Ultralytics describes its own.

Each takes one image of a fixed shape, and gives what `Predictor.run` gives.
"""

import importlib
import io
import json
import logging
import tempfile
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from ultralytics.utils import YAML
from ultralytics.utils.export.engine import onnx2engine

from calfnet.data.decoded import Frames
from calfnet.data.letterbox import STRIDE, Shape
from calfnet.errors import CalfnetError
from calfnet.evaluation.predictor import as_input
from calfnet.files import replacing
from calfnet.models.detector import Detector, facts_of, fused

FORMAT_VERSION = 1
OPSET = 17  # the newest that TensorRT 8.5, on older Jetsons, reads
INSTALL = {
    "openvino": "run `pip install openvino`",
    "nncf": "run `pip install nncf`",
    "tensorrt": "export on the NVIDIA device itself, with TensorRT installed there",
}


def optional(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise CalfnetError(f"{name} is not installed: {INSTALL[name]}.") from error


def export_onnx(detector: Detector, path: Path, shape: Shape) -> None:
    """Write float32 ONNX for inputs of `shape`, which is height and width."""
    with replacing(path) as draft:
        draft.write_bytes(_onnx_of(detector, shape))


def export_openvino(
    detector: Detector, folder: Path, shape: Shape, calibration: Frames | None = None
) -> None:
    """Write OpenVINO's IR: float32, or INT8 with ranges measured on `calibration`."""
    openvino = optional("openvino")
    model = openvino.Core().read_model(_onnx_of(detector, shape), b"")
    if calibration is not None:
        nncf = optional("nncf")
        nncf.set_log_level(logging.ERROR)
        images = nncf.Dataset(
            range(len(calibration)), lambda index: as_input(calibration.read([index])).numpy()
        )
        # Pixels and probabilities share no scale, so all that follows the towers stays in float.
        decoding = rf"^/model\.{len(detector.network.model) - 1}/(?!cv[23]\.)"
        with redirect_stdout(io.StringIO()):
            model = nncf.quantize(
                model,
                images,
                preset=nncf.QuantizationPreset.MIXED,
                subset_size=len(calibration),
                ignored_scope=nncf.Scope(patterns=[decoding]),
            )
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
    YAML.save(folder / "metadata.yaml", _description(detector, shape))


def export_engine(detector: Detector, path: Path, shape: Shape, half: bool = False) -> None:
    """Build a plain TensorRT engine for this GPU, as DeepStream takes it, with YAML beside it."""
    optional("tensorrt")
    if not torch.cuda.is_available():
        raise CalfnetError(f"there is no CUDA device here: {INSTALL['tensorrt']}.")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model.onnx")
        export_onnx(detector, source, shape)
        onnx2engine(str(source), path, quantize=16 if half else None, shape=(1, 3, *shape))
    YAML.save(engine_description(path), _description(detector, shape))


def engine_description(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.yaml")


class _Distances(nn.Module):
    """Ultralytics' DFL without its softmax across channels, for which runtimes transpose twice."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins, self.weights = bins, torch.stack([torch.arange(bins), torch.ones(bins)])

    def forward(self, sides: Tensor) -> Tensor:
        logits = sides.view(1, 4, self.bins, -1)
        sums = self.weights @ (logits - logits.amax(2, keepdim=True)).exp()
        return sums[:, :, 0] / sums[:, :, 1]


def _onnx_of(detector: Detector, shape: Shape) -> bytes:
    detector.require_yolo("exported")
    network = fused(detector.network).float().requires_grad_(False)
    head = network.model[-1]
    head.export, head.format, head.shape = True, "onnx", None
    if head.reg_max > 1:
        head.dfl = _Distances(head.reg_max)
    images = torch.zeros(1, 3, *shape)
    network(images)  # This caches the anchors, which the trace then takes as constants.
    traced = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # Tracing takes a fraction of the time of the newer exporter, and no further package.
        torch.onnx.export(
            network,
            (images,),
            traced,  # type: ignore[arg-type]
            input_names=["images"],
            output_names=["output0"],
            opset_version=OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(traced.getvalue())
    description = _description(detector, shape)
    onnx.helper.set_model_props(model, {key: str(value) for key, value in description.items()})
    return model.SerializeToString()


def _description(detector: Detector, shape: Shape) -> dict[str, Any]:
    origin = ", trained on synthetic data" if detector.synthetic else ""
    return {
        "description": f"calfnet {detector.architecture}{origin}",
        "calfnet_format": FORMAT_VERSION,
        "calfnet_source": json.dumps(facts_of(detector)),
        "task": "detect",
        "stride": STRIDE,
        "batch": 1,
        "channels": 3,
        "imgsz": list(shape),
        "names": dict(enumerate(detector.classes)),
        "end2end": False,
    }

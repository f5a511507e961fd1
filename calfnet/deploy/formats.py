"""Writing a detector for each runtime, described as Ultralytics describes its own exports.

All but the checkpoint take one image of a fixed shape, and give what `Predictor.run` gives.
"""

import io
import json
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import ultralytics
from torch import Tensor, nn
from ultralytics.utils import YAML
from ultralytics.utils.export.engine import onnx2engine

from calfnet.data.letterbox import STRIDE, Shape
from calfnet.deploy.lean import RAW_OUTPUTS
from calfnet.deploy.quantisation import quantised
from calfnet.deploy.runtimes import ON_THE_DEVICE, engine_description, optional
from calfnet.deploy.stock import stock_network
from calfnet.errors import CalfnetError
from calfnet.evaluation.predictor import as_input
from calfnet.files import replacing
from calfnet.models.detector import Detector, facts_of, fused

FORMAT_VERSION = 2
OPSET = 17  # the newest that TensorRT 8.5, on older Jetsons, reads


def export_onnx(
    detector: Detector, path: Path, shape: Shape, calibration: Sequence[np.ndarray] = ()
) -> None:
    """Write ONNX for inputs of `shape`, which is height and width.

    It is float32, or INT8 with ranges measured on the letterboxed frames of `calibration`.
    """
    model = _onnx_of(detector, shape)
    if calibration:
        model = quantised(model, calibration, "onnx")
    description = _description(detector, shape) | _strides(detector)
    onnx.helper.set_model_props(model, {key: str(value) for key, value in description.items()})
    with replacing(path) as draft:
        draft.write_bytes(model.SerializeToString())


def export_openvino(
    detector: Detector, folder: Path, shape: Shape, calibration: Sequence[np.ndarray] = ()
) -> None:
    """The same as OpenVINO's IR."""
    openvino, source = optional("openvino"), _onnx_of(detector, shape)
    if calibration:
        source = quantised(source, calibration, "openvino")
    model = openvino.Core().read_model(source.SerializeToString(), b"")
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
    YAML.save(folder / "metadata.yaml", _description(detector, shape) | _strides(detector))


def export_engine(detector: Detector, path: Path, shape: Shape, half: bool = False) -> None:
    """Build a plain TensorRT engine for this GPU, as DeepStream takes it, with YAML beside it."""
    optional("tensorrt")
    if not torch.cuda.is_available():
        raise CalfnetError(f"there is no CUDA device here: {ON_THE_DEVICE}.")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model.onnx")
        export_onnx(detector, source, shape)
        onnx2engine(str(source), path, quantize=16 if half else None, shape=(1, 3, *shape))
    YAML.save(engine_description(path), _description(detector, shape))


def export_ncnn(detector: Detector, folder: Path, shape: Shape) -> None:
    """Write ncnn's two files in float32, through its converter, pnnx."""
    detector.require_yolo("exported")
    network = fused(detector.network).float().requires_grad_(False)
    head, images = network.model[-1], torch.zeros(1, 3, *shape)
    head.export, head.format, head.shape = True, "ncnn", None
    network(images)  # This caches the anchors.
    with tempfile.TemporaryDirectory() as work:
        Path(work, "model.onnx").write_bytes(_traced(network, images, ["output0"]))
        # The program itself, since its Python wrapper leaves files in the working folder.
        command = [optional("pnnx").EXEC_PATH, "model.onnx", "fp16=0"]
        command.append(f"inputshape=[1,3,{shape[0]},{shape[1]}]")
        done = subprocess.run(command, cwd=work, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise CalfnetError(f"pnnx cannot convert this model: {done.stderr[-300:].strip()}")
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("model.ncnn.param", "model.ncnn.bin"):
            shutil.copyfile(Path(work, name), folder / name)
    YAML.save(folder / "metadata.yaml", _description(detector, shape))


def export_checkpoint(detector: Detector, path: Path, frames: Sequence[np.ndarray]) -> None:
    """Write a `.pt` of Ultralytics' stock layers. `frames` are like those that it will train on."""
    network = stock_network(detector, as_input(torch.from_numpy(np.stack(frames))))
    network.args = {"task": "detect", "imgsz": detector.imgsz}
    checkpoint = {
        "calfnet_format": FORMAT_VERSION,
        "calfnet_source": json.dumps(facts_of(detector)),
        "model": network,
        "epoch": -1,
        "train_args": network.args,
        "version": ultralytics.__version__,
    }
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save(checkpoint, file)


class _Distances(nn.Module):
    """Ultralytics' DFL without its softmax across channels, for which runtimes transpose twice."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins, self.weights = bins, torch.stack([torch.arange(bins), torch.ones(bins)])

    def forward(self, sides: Tensor) -> Tensor:
        logits = sides.view(1, 4, self.bins, -1)
        sums = self.weights @ (logits - logits.amax(2, keepdim=True)).exp()
        return sums[:, :, 0] / sums[:, :, 1]


class _Traceable(nn.Module):
    """Gives `output0`, and the `RAW_OUTPUTS` that it is decoded from."""

    def __init__(self, detector: Detector, shape: Shape) -> None:
        super().__init__()
        detector.require_yolo("exported")
        self.network = fused(detector.network).float().requires_grad_(False)
        head = self.network.model[-1]
        head.shape = None
        if head.reg_max > 1:
            head.dfl = _Distances(head.reg_max)
        self.images = torch.zeros(1, 3, *shape)
        self.eval()(self.images)  # This caches the anchors, which a trace then takes as constants.

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        output, raw = self.network(images)
        return output, raw["boxes"], raw["scores"].sigmoid()


def _traced(network: nn.Module, images: Tensor, outputs: list[str]) -> bytes:
    with warnings.catch_warnings(action="ignore"):
        # Tracing takes a fraction of the time of the newer exporter, and no further package.
        torch.onnx.export(
            network,
            (images,),
            traced := io.BytesIO(),  # type: ignore[arg-type]
            input_names=["images"],
            output_names=outputs,
            opset_version=OPSET,
            dynamo=False,
        )
    return traced.getvalue()


def _onnx_of(detector: Detector, shape: Shape) -> onnx.ModelProto:
    network = _Traceable(detector, shape)
    model = onnx.load_from_string(_traced(network, network.images, ["output0", *RAW_OUTPUTS]))
    del model.graph.output[1:]  # They keep their names inside the graph.
    return model


def stride_of(detector: Detector) -> int:
    """What the sides of an export's input are multiples of."""
    return max(STRIDE, int(detector.network.stride.max()))


def _strides(detector: Detector) -> dict[str, list[int]]:
    return {"calfnet_strides": [int(stride) for stride in detector.network.stride]}


def _description(detector: Detector, shape: Shape) -> dict[str, Any]:
    origin = ", trained on synthetic data" if detector.synthetic else ""
    return {
        "description": f"calfnet {detector.architecture}{origin}",
        "calfnet_format": FORMAT_VERSION,
        "calfnet_source": json.dumps(facts_of(detector)),
        "task": "detect",
        "stride": stride_of(detector),
        "batch": 1,
        "channels": 3,
        "imgsz": list(shape),
        "names": dict(enumerate(detector.classes)),
        "end2end": False,
    }

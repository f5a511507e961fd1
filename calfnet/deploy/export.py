"""An export that is kept only if it behaves like its source."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from ultralytics.nn.tasks import DetectionModel

from calfnet.data.dataset import Dataset
from calfnet.data.decoded import Frames
from calfnet.data.letterbox import Shape, input_shape
from calfnet.deploy.formats import (
    FORMAT_VERSION,
    export_checkpoint,
    export_engine,
    export_ncnn,
    export_onnx,
    export_openvino,
    stride_of,
)
from calfnet.deploy.runtimes import open_predictor, require_runtime
from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.evaluation.accuracy import evaluate
from calfnet.evaluation.predictor import Predictor, torch_predictor
from calfnet.files import replacing
from calfnet.models.detector import Detector
from calfnet.models.provenance import unseen
from calfnet.models.weights import load_detector

MAX_DROP = 0.01
"""Of validation mAP50."""
CALIBRATION_IMAGES = 128
# Ultralytics knows a format by the end of its name.
ENDINGS = {
    "onnx": ".onnx",
    "openvino": "_openvino_model",
    "ncnn": "_ncnn_model",
    "engine": ".engine",
    "pt": ".pt",
}
FOLDER_FILES = {"model.xml", "model.bin", "model.ncnn.param", "model.ncnn.bin", "metadata.yaml"}
# The largest relative difference of an output. Engines compute in 10 bits of mantissa.
TOLERANCE, ENGINE_TOLERANCE = 0.01, 0.1


@dataclass(frozen=True, kw_only=True)
class Export:
    path: Path
    format: str
    precision: str
    shape: Shape
    difference: float | None = None
    """The largest relative difference from the source's outputs on a test pattern."""
    map50: float | None = None
    source_map50: float | None = None


def checked_export(
    detector: Detector,
    format: str,
    out: str | Path,
    *,
    precision: str = "fp32",
    dataset: Dataset | None = None,
    camera: Shape | None = None,
) -> Export:
    """Export for frames shaped like `camera`, else like the dataset's, else for any frames."""
    detector.require_yolo("exported")
    _require(format, precision)
    if precision == "int8" and dataset is None:
        raise CalfnetError("INT8 is calibrated on training images: name them with --data.")
    out = destination(Path(out), format)
    sizes = dataset.sizes if dataset else [(1, 1)]
    dataset = dataset and unseen(dataset, detector)
    shape = export_shape(detector, [camera] if camera else sizes)
    export = Export(path=out, format=format, precision=precision, shape=shape)
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, out.name)
        write_export(detector, replace(export, path=draft), dataset)
        exported = _as_stock(draft, detector, shape) if format == "pt" else open_predictor(draft)
        source = torch_predictor(detector, None if dataset else torch.device("cpu"))
        source = replace(source, shape=shape, imgsz=exported.imgsz)
        if dataset:
            export = _scored(export, exported, source, dataset)
        else:
            export = _compared(export, exported, source)
        try:
            for file in (path for path in Path(folder).rglob("*") if path.is_file()):
                with replacing(out.parent / file.relative_to(folder)) as copy:
                    shutil.copyfile(file, copy)
        except OSError as error:
            raise CalfnetError(f"cannot write {out}: {error.strerror}.") from error
    return export


def cached_onnx(weights: Path, camera: Shape) -> Path:
    """A checked export for frames shaped like `camera`, made once on this machine."""
    key = weights.read_bytes() + f"{FORMAT_VERSION} {camera}".encode()
    path = home() / "cache" / "exports" / f"{hashlib.sha256(key).hexdigest()[:24]}.onnx"
    if not path.exists():
        checked_export(load_detector(weights), "onnx", path, camera=camera)
    return path


def export_shape(detector: Detector, sizes: Iterable[Shape]) -> Shape:
    """The input of an export for frames of `sizes`."""
    stride, (height, width) = stride_of(detector), input_shape(sizes, detector.imgsz)
    return -(-height // stride) * stride, -(-width // stride) * stride


def _require(format: str, precision: str) -> None:
    if format not in ENDINGS:
        raise CalfnetError(f"no format is named {format!r}. The choices are {', '.join(ENDINGS)}.")
    require_runtime("torch" if format == "pt" else format, precision)


def _as_stock(path: Path, detector: Detector, shape: Shape) -> Predictor:
    """A checkpoint as Ultralytics' trainer has it: built anew from its YAML, and then filled."""
    saved = torch.load(path, weights_only=False)["model"]  # It is the draft that was just written.
    with torch.random.fork_rng(devices=[]):
        network = DetectionModel(saved.yaml, verbose=False)
    network.load(saved, verbose=False)
    return replace(torch_predictor(replace(detector, network=network)), shape=shape)


def destination(out: Path, format: str) -> Path:
    """Where an export goes that was asked for at `out`."""
    out = out.resolve()
    if not out.name.endswith(ENDINGS[format]):
        out = out / f"model{ENDINGS[format]}" if out.is_dir() else Path(f"{out}{ENDINGS[format]}")
    if out.is_dir() and {path.name for path in out.iterdir()} - FOLDER_FILES:
        raise CalfnetError(f"{out} holds files that calfnet did not export. Choose another --out.")
    return out


def write_export(detector: Detector, export: Export, dataset: Dataset | None = None) -> None:
    """Write the export that `export` describes, unchecked.

    INT8 without a dataset is calibrated on noise, and is good only for timing.
    """
    _require(export.format, export.precision)
    if export.format == "engine":
        export_engine(detector, export.path, export.shape, half=export.precision == "fp16")
    elif export.format == "ncnn":
        export_ncnn(detector, export.path, export.shape)
    elif export.format == "pt":
        trainable = dataset if dataset and dataset.split("train") else None
        export_checkpoint(detector, export.path, _frames(detector, export.shape, trainable, 16))
    else:
        frames = _frames(detector, export.shape, dataset) if export.precision == "int8" else []
        write = export_onnx if export.format == "onnx" else export_openvino
        write(detector, export.path, export.shape, frames)


def _frames(
    detector: Detector, shape: Shape, dataset: Dataset | None, count: int = CALIBRATION_IMAGES
) -> list[np.ndarray]:
    """Letterboxed training images, or else noise."""
    random = np.random.default_rng(0)
    if dataset is None:
        return [random.integers(0, 256, (*shape, 3), np.uint8)]
    if not (train := dataset.split("train")):
        raise CalfnetError("INT8 is calibrated on training images, and the data has none.")
    chosen = [train[index] for index in random.permutation(len(train))[:count]]
    return list(Frames(chosen, detector.imgsz, shape).read(range(len(chosen))).numpy())


def _scored(export: Export, exported: Predictor, source: Predictor, dataset: Dataset) -> Export:
    before, after = (
        evaluate(predictor, dataset.split("val"), dataset.classes).map50
        for predictor in (source, exported)
    )
    if not before - after <= MAX_DROP:
        raise CalfnetError(
            f"the {export.precision} {export.format} export scores {after:.3f} validation mAP50 "
            f"and its source {before:.3f}. A loss of over {MAX_DROP} is refused, so nothing was "
            "written. Try a wider precision."
        )
    return replace(export, map50=after, source_map50=before)


def _compared(export: Export, exported: Predictor, source: Predictor) -> Export:
    patches = torch.rand(1, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    pattern = torch.nn.functional.interpolate(patches, export.shape)
    expected, found = source.run(pattern), exported.run(pattern).cpu()
    scale = expected.abs() + 1e-3
    scale[:, :4] += 1  # a pixel, for boxes near the origin
    difference = float(((found - expected).abs() / scale).max())
    if not difference <= (ENGINE_TOLERANCE if export.format == "engine" else TOLERANCE):
        raise CalfnetError(
            f"the {export.format} export's outputs differ from its source's by up to "
            f"{difference:.1%}, so nothing was written. With --data, its accuracy decides."
        )
    return replace(export, difference=difference)

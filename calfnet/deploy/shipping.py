"""A detector as it would ship: in its target runtime, and as ONNX for the registry."""

from pathlib import Path

from calfnet.data.dataset import Dataset
from calfnet.deploy.export import ENDINGS, Export, checked_export, export_shape, write_export
from calfnet.deploy.latency import runtime_predictor
from calfnet.deploy.runtimes import open_predictor
from calfnet.evaluation.predictor import Predictor
from calfnet.models.detector import Detector


def ship(
    detector: Detector,
    runtime: str,
    precision: str,
    dataset: Dataset,
    folder: Path,
    threads: int | None = None,
) -> tuple[Predictor, bytes]:
    """The ONNX file is in INT8 only for ONNX Runtime. The caller scores an INT8 predictor."""
    shape, onnx = export_shape(detector, dataset.sizes), folder / "model.onnx"
    path = folder / f"model{ENDINGS.get(runtime, '')}"
    if precision == "int8":
        export = Export(path=path, format=runtime, precision=precision, shape=shape)
        write_export(detector, export, dataset)
    if not onnx.exists():
        checked_export(detector, "onnx", onnx, camera=shape)
    if path.exists():
        return open_predictor(path, threads), onnx.read_bytes()
    return runtime_predictor(detector, runtime, dataset.sizes, threads), onnx.read_bytes()

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import ModuleType

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import yaml
from ultralytics.nn.backends import tensorrt

from calfnet.deploy.export import ENDINGS, Export, write_export
from calfnet.deploy.formats import export_onnx, export_openvino
from calfnet.deploy.runtimes import open_predictor, require_runtime
from calfnet.errors import CalfnetError
from calfnet.evaluation.predictor import torch_predictor
from calfnet.models.detector import new_detector
from tests.networks import IMAGES, enlivened

SHAPE = (64, 96)
FRAMES = np.random.default_rng(1).integers(0, 256, (2, *SHAPE, 3), np.uint8)


def written(detector, folder, format="onnx", precision="fp32"):
    path = folder / f"{precision}{ENDINGS[format]}"
    write_export(detector, Export(path=path, format=format, precision=precision, shape=SHAPE))
    return path


@pytest.mark.parametrize("format", ["onnx", "openvino"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_lean_graph_gives_what_the_whole_one_gives(
    square_detector, tmp_path, format, precision
):
    predictor = open_predictor(written(square_detector, tmp_path, format, precision))
    whole = replace(predictor, lean=None)
    np.testing.assert_allclose(
        predictor.candidates(FRAMES, 0), whole.candidates(FRAMES, 0), atol=1e-3
    )
    assert predictor.candidates(FRAMES, 1)[0].shape == (0, 6)


@pytest.mark.parametrize("architecture", ["yolo26n", "yolov8n-faster-ema", "mounting"])
@pytest.mark.slow
def test_int8_stays_close_to_float_through_attention_and_depthwise_layers(architecture, tmp_path):
    detector = new_detector(architecture, ["calf"], 96)
    enlivened(detector.network)
    frames = (IMAGES * 255).byte().permute(0, 2, 3, 1).contiguous().numpy()
    expected = np.array(torch_predictor(detector).candidates(frames, -1))[..., :4]
    for write, path in [(export_onnx, tmp_path / "m.onnx"), (export_openvino, tmp_path / "m")]:
        write(detector, path, SHAPE, list(frames))
        found = np.array(open_predictor(path).candidates(frames, -1))[..., :4]
        # Of what tells one frame from another. Random weights magnify every rounding.
        signals = (each - expected.mean(0) for each in (found, expected))
        assert np.corrcoef(*map(np.ravel, signals))[0, 1] > 0.8


def test_int8_runs_every_convolution_in_integers_that_cannot_saturate(square_detector, tmp_path):
    path = written(square_detector, tmp_path, precision="int8")
    tensors = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    weights = [tensor for tensor in tensors if tensor.ndim == 4 and tensor.dtype == np.int8]
    assert 2 * 255 * max(int(np.abs(tensor).max()) for tensor in weights) < 2**15
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(path, options)
    kinds = [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node]
    assert (kinds.count("QLinearConv"), kinds.count("Conv")) == (len(weights), 0)


def test_an_export_that_names_no_raw_outputs_runs_whole(square_detector, tmp_path):
    """As those of format version 1, and Ultralytics' own."""
    path = written(square_detector, tmp_path)
    expected, model = open_predictor(path).candidates(FRAMES, 0), onnx.load(path)
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [f"/{name}" if name in ("sides", "scores") else name for name in names]
    described = {entry.key: entry.value for entry in model.metadata_props}
    del described["calfnet_strides"]
    onnx.helper.set_model_props(model, described | {"calfnet_format": "1"})
    onnx.save(model, path)
    np.testing.assert_allclose(open_predictor(path).candidates(FRAMES, 0), expected, atol=1e-3)


def test_a_runtime_that_is_unknown_or_absent_is_refused(monkeypatch):
    require_runtime("onnx", "int8")
    monkeypatch.setitem(sys.modules, "openvino", None)
    for pair, message in {
        ("onxx", "fp32"): "did you mean 'onnx'",
        ("torch", "int8"): "comes in fp32, not int8",
        ("openvino", "int8"): "pip install openvino",
    }.items():
        with pytest.raises(CalfnetError, match=message):
            require_runtime(*pair)


def test_no_thread_uses_the_gpu_while_another_opens_an_engine(tmp_path, monkeypatch):
    gpu, clashes = threading.Lock(), []

    def use_gpu():
        if gpu.acquire(blocking=False):
            time.sleep(0.01)
            gpu.release()
        else:
            clashes.append(threading.get_ident())

    class Backend:
        fp16 = False

        def __init__(self, *_):
            use_gpu()

        def forward(self, _):
            use_gpu()
            return [torch.zeros(1, 5, 126)]

    monkeypatch.setitem(sys.modules, "tensorrt", ModuleType("tensorrt"))
    monkeypatch.setattr(tensorrt, "TensorRTBackend", Backend)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_: tensor)
    (path := tmp_path / "m.engine").touch()
    (tmp_path / "m.engine.yaml").write_text(yaml.safe_dump({"names": {0: "a"}, "imgsz": [64, 96]}))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: open_predictor(path).candidates(FRAMES, 0.5), range(8)))
    assert (len(found), clashes) == (8, [])

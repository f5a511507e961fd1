import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from calfnet.data.images import read_image
from calfnet.deploy import export as exporting
from calfnet.deploy.export import checked_export
from calfnet.deploy.runtimes import open_predictor
from calfnet.errors import CalfnetError
from calfnet.evaluation.predictor import detect, torch_predictor
from calfnet.models.detector import new_detector
from calfnet.models.provenance import trained_on

KINDS = [("onnx", "fp32"), ("openvino", "fp32"), ("onnx", "int8"), ("openvino", "int8")]
KINDS += [("ncnn", "fp32")]
WITH_ULTRALYTICS_ALONE = """import json, sys
sys.modules["calfnet"] = sys.modules["openvino_telemetry"] = None
from ultralytics import YOLO
found = [YOLO(path)(sys.argv[1])[0] for path in sys.argv[2:]]
print(json.dumps([[list(one.names.values()), one.boxes.data.tolist()] for one in found]))
"""


@pytest.fixture(scope="module")
def exports(square_detector, squares, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return [
        checked_export(square_detector, format, folder / kind, precision=kind, dataset=squares)
        for format, kind in KINDS
    ]


def test_exports_take_the_shape_of_the_data_and_keep_its_accuracy(exports):
    assert {export.shape for export in exports} == {(64, 96)}
    assert all(export.map50 > 0.9 for export in exports)
    assert [export.map50 for export in exports[:2]] == pytest.approx(
        [exports[0].source_map50] * 2, abs=1e-3
    )


def test_int8_is_far_smaller_than_float(exports):
    wide, narrow = ((export.path / "model.bin").stat().st_size for export in exports[1:4:2])
    assert narrow < 0.4 * wide
    assert exports[2].path.stat().st_size < 0.5 * exports[0].path.stat().st_size


@pytest.mark.slow
def test_ultralytics_finds_the_same_named_boxes_without_calfnet(exports, square_detector, squares):
    image = squares.split("val")[0].path
    command = [sys.executable, "-c", WITH_ULTRALYTICS_ALONE, image, *(e.path for e in exports)]
    answers = json.loads(subprocess.check_output(command).splitlines()[-1])
    (expected,) = detect(torch_predictor(square_detector), [read_image(image)])
    assert [tuple(names) for names, _ in answers] == [squares.classes] * len(KINDS)
    for _, boxes in (*answers[:2], answers[4]):
        np.testing.assert_allclose(boxes[:2], expected[:2], atol=1)


@pytest.mark.parametrize("architecture", ["yolov8n-p2", "yolo26n"])
def test_without_data_the_outputs_are_compared_in_the_cameras_shape(architecture, tmp_path):
    detector = new_detector(architecture, ["calf"], 160)
    export = checked_export(detector, "onnx", tmp_path / "pen.onnx", camera=(1080, 1920))
    assert export.difference < 1e-3
    predictor = open_predictor(tmp_path / "pen.onnx")
    assert predictor.shape == (96, 160)
    assert len(predictor.run(torch.zeros(3, 3, 96, 160))) == 3


@pytest.mark.parametrize("message", ["validation mAP50", "outputs differ"])
def test_a_faulty_export_is_refused_and_the_old_one_stays(
    square_detector, squares, tmp_path, monkeypatch, message
):
    untrained = new_detector("yolov8n", squares.classes, 96)
    write = exporting.export_onnx
    monkeypatch.setattr(exporting, "export_onnx", lambda _, *rest: write(untrained, *rest))
    (tmp_path / "model.onnx").write_text("earlier")
    dataset = squares if "mAP" in message else None
    with pytest.raises(CalfnetError, match=message):
        checked_export(square_detector, "onnx", tmp_path / "model.onnx", dataset=dataset)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_int8_needs_training_images(square_detector, squares, tmp_path):
    for dataset in (None, replace(squares, samples=squares.split("val"))):
        with pytest.raises(CalfnetError, match="calibrated on training images"):
            checked_export(square_detector, "openvino", tmp_path, precision="int8", dataset=dataset)


def test_no_score_comes_from_images_that_the_model_trained_on(square_detector, squares, tmp_path):
    knowing = trained_on(square_detector, squares.split("val"))
    with pytest.raises(CalfnetError, match="trained on them"):
        checked_export(knowing, "onnx", tmp_path, dataset=squares)


def test_a_folder_of_other_files_is_left_alone(square_detector, tmp_path):
    (tmp_path / "my_openvino_model").mkdir()
    (tmp_path / "my_openvino_model" / "mine.xml").touch()
    with pytest.raises(CalfnetError, match="did not export"):
        checked_export(square_detector, "openvino", tmp_path / "my")


def test_an_engine_needs_tensorrt(square_detector, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(CalfnetError, match="on the NVIDIA device"):
        checked_export(square_detector, "engine", tmp_path / "model")


@pytest.mark.cuda
def test_an_engine_keeps_its_accuracy(square_detector, squares, tmp_path):
    pytest.importorskip("tensorrt")
    assert checked_export(square_detector, "engine", tmp_path / "m", dataset=squares).map50 > 0.9


def test_half_an_export_gets_a_message(exports, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(exports[0].path.read_bytes()[:5000])
    with pytest.raises(CalfnetError, match="no whole export"):
        open_predictor(tmp_path / "cut.onnx")

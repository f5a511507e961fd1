import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from benchmarks.baseline import write_yolo
from calfnet.deploy.export import checked_export
from calfnet.deploy.stock import stock_network
from calfnet.errors import CalfnetError
from calfnet.models.detector import new_detector
from calfnet.models.replacements import replace_modules
from calfnet.pruning.layers import without_blocks, without_scales
from calfnet.pruning.prune import Cut, Pruner
from tests.networks import IMAGES, enlivened, outputs

pytestmark = pytest.mark.slow

WITH_ULTRALYTICS_ALONE = """import json, sys
sys.modules["calfnet"] = None
from ultralytics import YOLO
from ultralytics.data import utils
utils.check_font = lambda *_: None  # It would download one.
path, data, folder = sys.argv[1:]
size = lambda model: sum(parameter.numel() for parameter in model.model.parameters())
quiet = {"data": data, "plots": False, "workers": 0, "project": folder, "batch": 16}
found = {"before": size(YOLO(path)), "scored": YOLO(path).val(**quiet).box.map50}
model = YOLO(path)
tuned = model.train(epochs=1, amp=False, optimizer="SGD", lr0=1e-3, warmup_epochs=0, **quiet)
found |= {"after": size(YOLO(model.trainer.last)), "tuned": tuned.box.map50}
exported = YOLO(YOLO(model.trainer.last).export(format="onnx", simplify=False))
print(json.dumps(found | {"exported": exported.val(**quiet).box.map50}))
"""
SKIPPED = ["model.2.m.0.cv2", "model.6.m.1", "model.22.cv2.0.1", "model.22.cv3.1.1"]


def cut(architecture, sp=3):
    """With widths that are no multiples of eight."""
    odd = Cut(sp=sp, method="lamp", scope="layer", refit=False, round=1)
    return Pruner(new_detector(architecture, ["calf", "cow"], 96)).prune(odd)


def with_activation(detector, kind):
    modules = detector.network.named_modules(remove_duplicate=False)
    names = [name for name, module in modules if isinstance(module, nn.SiLU)]
    replace_modules(detector.network, dict.fromkeys(names, kind))


def assert_same(detector):
    enlivened(detector.network)
    stock = stock_network(detector, IMAGES)
    assert not [m for m in stock.modules() if type(m).__module__.startswith("calfnet")]
    torch.testing.assert_close(outputs(stock), outputs(detector.network), atol=1e-3, rtol=1e-3)
    return stock


@pytest.mark.parametrize("architecture", ["yolov5n", "yolo11n", "yolo12n", "yolo26n"])
def test_a_cut_of_each_family_computes_the_same(architecture):
    assert_same(cut(architecture, 2))


def test_dropped_scales_and_blocks_are_left_out():
    stock = assert_same(without_blocks(without_scales(cut("yolov8n-p2"), ["P2", "P5"]), [2, 4]))
    assert stock.stride.tolist() == [8, 16]


@pytest.mark.parametrize("activation", ["SiLU", "ReLU"])
def test_skipped_layers_and_mixed_activations_compute_the_same_also_in_training(activation):
    detector = Pruner(new_detector("yolov8n", ["calf"], 96)).prune(
        Cut(sp=4, method="lamp", scope="layer", refit=False)
    )
    with_activation(detector, activation)
    others = {"model.1.act": "SiLU", "model.4.m.0.cv1.act": "ReLU", "model.5.act": "Identity"}
    replace_modules(detector.network, dict.fromkeys(SKIPPED, "Identity") | others)
    stock = assert_same(detector)
    with torch.no_grad():
        ours, theirs = (each.train()(IMAGES)["scores"] for each in (stock, detector.network))
    torch.testing.assert_close(ours, theirs, atol=0.1 * float(theirs.std()), rtol=0)


def test_a_block_that_ultralytics_lacks_is_refused_by_name():
    with pytest.raises(CalfnetError, match=r"model\.\d+ has FusedMBConv"):
        stock_network(new_detector("mounting", ["cow"], 96), IMAGES)


def test_ultralytics_scores_trains_and_exports_it_at_its_size(square_detector, squares, tmp_path):
    export = checked_export(square_detector, "pt", tmp_path / "small", dataset=squares)
    assert export.map50 == pytest.approx(export.source_map50, abs=1e-3)
    arguments = [export.path, write_yolo(squares, tmp_path / "data"), tmp_path / "runs"]
    command = [sys.executable, "-c", WITH_ULTRALYTICS_ALONE, *arguments]
    found = json.loads(subprocess.check_output(command, cwd=tmp_path).splitlines()[-1])
    dense = new_detector("yolov8n", squares.classes).network
    assert found["after"] == found["before"] < sum(p.numel() for p in dense.parameters()) / 3
    assert found["scored"] == pytest.approx(export.source_map50, abs=1e-3)
    assert min(found["tuned"], found["exported"]) > 0.9

import pytest
import torch

from calfnet.errors import CalfnetError
from calfnet.models.detector import new_detector, size_of
from calfnet.models.weights import load_detector, save_detector
from calfnet.pruning.elimination import weakest_blocks
from calfnet.pruning.layers import (
    droppable_blocks,
    scale_names,
    without_blocks,
    without_detours,
    without_scales,
)
from calfnet.pruning.prune import Cut, Pruner

IMAGE = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def outputs(detector):
    with torch.no_grad():
        return detector.network(IMAGE)[0]


def test_the_scales_that_stay_give_what_they_gave():
    detector = new_detector("yolov8n-p2", "ab", 64)
    middle = without_scales(detector, {"P2", "P5"})
    assert scale_names(middle.network) == ["P3", "P4"]
    torch.testing.assert_close(outputs(middle), outputs(detector)[..., 16**2 : -(2**2)])
    assert size_of(middle)["params"] < size_of(detector)["params"] - 800_000


def test_without_p2_no_layer_of_the_neck_works_at_its_stride():
    lighter = without_detours(without_scales(new_detector("yolov8n-p2", "ab", 64), {"P2"}))
    sides = []
    for layer in lighter.network.model[10:-1]:
        layer.register_forward_hook(lambda _, __, output: sides.append(output.shape[-1]))
    outputs(lighter)
    assert max(sides) == 64 // 8


@pytest.mark.parametrize("architecture", ["yolov8n-p2", "yolov8s", "yolo11n", "yolo26n"])
def test_a_model_without_blocks_and_a_scale_prunes_and_reloads(architecture, tmp_path):
    detector = new_detector(architecture, "ab", 64)
    lighter = without_blocks(detector, droppable_blocks(detector.network))
    lighter = without_detours(without_scales(lighter, scale_names(lighter.network)[:1]))
    pruned = Pruner(lighter).prune(Cut(sp=1.5, method="lamp", refit=False))
    save_detector(pruned, path := tmp_path / "lighter.safetensors")
    torch.testing.assert_close(outputs(load_detector(path)), outputs(pruned))
    for layer in droppable_blocks(detector.network)[:4]:
        assert len(pruned.network.model[layer].m) == len(detector.network.model[layer].m) - 1


def test_a_block_that_nothing_reads_goes_first(dense_file, pen):
    detector = load_detector(dense_file)
    idle = droppable_blocks(detector.network)[0]
    block = detector.network.model[idle]
    block.cv2.conv.weight.data[:, -block.m[-1].cv2.conv.out_channels :] = 0
    pruner = Pruner(detector, pen.split("train"))
    assert weakest_blocks(pruner.network, pruner.calibration)[0] == idle
    assert size_of(pruner.shallower("blocks"))["gflops"] < size_of(detector)["gflops"]


def test_the_last_scale_cannot_go():
    with pytest.raises(CalfnetError, match="one must stay"):
        without_scales(new_detector("yolov8n", "a"), {"P3", "P4", "P5"})

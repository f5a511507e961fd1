import pytest
import torch
from ultralytics.nn.modules import C2f

from calfnet.errors import CalfnetError
from calfnet.models.architectures import blueprint_of, build_network
from calfnet.models.blocks import SplitC2f
from calfnet.models.detector import new_detector, size_of
from calfnet.models.outputs import RawOutputs
from tests.networks import IMAGES, enlivened, same_weights


@pytest.mark.parametrize(
    ("name", "params", "gflops"),
    [("yolov8n", 3_006_623, 8.1), ("yolov8n-p2", 2_921_700, 12.2), ("yolo11n", 2_583_127, 6.4)],
)
def test_sizes_are_those_of_ultralytics_own_models(name, params, gflops):
    size = size_of(new_detector(name, "abcde"))
    assert (size["params"], round(size["gflops"], 1)) == (params, gflops)


@pytest.mark.parametrize(
    ("name", "classes", "paper", "tolerance"),
    [
        ("yolov8n-faster-ema", "abcde", {"params": 2.310e6, "gflops": 6.5}, 0.03),
        ("mounting-baseline", "a", {"params": 7.0e6}, 0.1),
        ("mounting-backbone", "a", {"params": 3.0e6}, 0.1),
        ("mounting-eca", "a", {"params": 3.0e6}, 0.1),
        ("mounting", "a", {"params": 2.0e6}, 0.1),
    ],
)
def test_the_papers_own_models_have_the_papers_sizes(name, classes, paper, tolerance):
    size = size_of(new_detector(name, classes))
    assert {key: size[key] for key in paper} == pytest.approx(paper, rel=tolerance)


def test_a_split_c2f_computes_what_c2f_does():
    block = C2f(3, 16, n=2, shortcut=True)
    block.i, block.f, block.cv1.bn.eps = 0, -1, 0.1
    enlivened(block)
    torch.testing.assert_close(SplitC2f(block)(IMAGES), block(IMAGES))


def test_raw_outputs_are_the_head_s_own():
    network = enlivened(new_detector("yolov8n-p2", "abc").network)
    expected = network(IMAGES)[1]
    for ours, key in zip(RawOutputs(network)(IMAGES), ("boxes", "scores"), strict=True):
        torch.testing.assert_close(ours, expected[key].transpose(1, 2).flatten(0, 1))


def test_the_seed_decides_the_weights():
    first, again, other = (new_detector("yolov8n", "a", seed=seed) for seed in (1, 1, 2))
    assert same_weights(first, again)
    assert not same_weights(first, other)


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(CalfnetError, match="did you mean 'yolov8n-p2'"):
        new_detector("yolov8n_p2", "a")


def test_a_blueprint_cannot_run_code(tmp_path):
    blueprint = blueprint_of("yolov8n")
    build_network({**blueprint, "activation": f"open({str(tmp_path / 'ran')!r}, 'w')"}, 1)
    assert not (tmp_path / "ran").exists()
    blueprint["backbone"][0][2] = "TorchVision"
    with pytest.raises(CalfnetError, match="does not know: TorchVision"):
        build_network(blueprint, 1)

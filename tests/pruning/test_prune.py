import functools
from dataclasses import replace

import pytest
import torch

from calfnet.data.decoded import Frames
from calfnet.deploy.formats import export_onnx
from calfnet.deploy.runtimes import open_predictor
from calfnet.errors import CalfnetError
from calfnet.evaluation.accuracy import evaluate
from calfnet.evaluation.predictor import as_input, torch_predictor
from calfnet.models.detector import new_detector, size_of
from calfnet.models.weights import load_detector, save_detector, widths_of
from calfnet.pruning import calibration
from calfnet.pruning.group_penalty import group_penalty
from calfnet.pruning.groups import channel_groups, whole_blocks
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import Cut
from calfnet.training.loop import train
from calfnet.training.settings import Training
from tests.networks import IMAGES, enlivened, outputs

# One of each kind of network. The others differ from these in width, depth or a swapped block.
PLAIN = ("yolov8n-p2", "yolov5n", "mounting")


@pytest.fixture(scope="module")
def pruner(dense, pen):
    return Pruner(dense, pen.split("train"))


def test_the_paper_s_cut_gives_the_paper_s_size():
    cut = Cut(sp=3, method="lamp", scope="layer", round=1, min_width=1, refit=False)
    size = size_of(Pruner(new_detector("yolov8n-p2", "abcde")).prune(cut))
    assert size == pytest.approx({"params": 949_000, "gflops": 4.0}, rel=0.03)


@pytest.mark.parametrize("method", ["lamp", "slim", "depgraph", "random", "reconstruction"])
@pytest.mark.parametrize("scope", ["layer", "global"])
@pytest.mark.parametrize("sp", [1.5, 6])
def test_a_cut_lands_just_past_sp_with_aligned_widths(pruner, dense, method, scope, sp):
    pruned = pruner.prune(Cut(sp=sp, method=method, scope=scope, refit=False))
    assert sp <= size_of(dense)["gflops"] / size_of(pruned)["gflops"] * 1.001 <= 1.03 * sp
    before, after = widths_of(dense.network), widths_of(pruned.network)
    changed = {name: width for name, width in after.items() if width != before[name]}
    assert all(width % 8 == 0 for width in changed.values())
    if scope == "layer":
        assert {"model.22.cv2.0.0.conv", "model.22.cv3.2.1.conv"} <= changed.keys()
    assert outputs(pruned.network).shape == outputs(dense.network).shape


@pytest.mark.parametrize("name", ["yolo11n", "mounting"])
def test_cutting_dead_channels_changes_no_output(name):
    parent = new_detector(name, "ab")
    for kernel in parent.network.parameters():
        if kernel.ndim == 3:  # ECA's neighbours change with a cut, so it is left only its centre.
            kernel.data[..., : kernel.shape[2] // 2] = kernel.data[
                ..., kernel.shape[2] // 2 + 1 :
            ] = 0
    network = enlivened(parent.network)
    for group in channel_groups(network):
        dead = torch.randperm(group.width)[: group.width // 2]
        has_norm = any(member.name.endswith(".bn") for member in group.members)
        for member in group.members:
            layer = network.get_submodule(member.name)
            positions = member.positions[torch.isin(member.channels, dead)]
            if not has_norm:
                layer.weight.data.transpose(0, int(member.is_input))[positions] = 0
            elif isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.data[positions] = layer.bias.data[positions] = 0
    pruned = Pruner(parent).prune(Cut(sp=2.5, method="slim", round=1, min_width=1, refit=False))
    torch.testing.assert_close(outputs(pruned.network), outputs(network), atol=1e-3, rtol=1e-3)


def test_the_refit_repairs_a_cut_and_reconstruction_chooses_best(pruner, dense, pen):
    unseen = pen.split("val") + pen.split("test")
    images = as_input(Frames(unseen, dense.imgsz).read(range(len(unseen))))

    def accuracy(detector):
        return evaluate(torch_predictor(detector), unseen, pen.classes).map50

    def error(detector):
        """In class scores. On so few images, mAP cannot tell two good cuts apart."""
        scores, wanted = (torch_predictor(each).run(images)[:, 4:] for each in (detector, dense))
        return (scores - wanted).square().sum()

    cut = functools.partial(Cut, sp=5, scope="layer")
    plain, refitted = (pruner.prune(cut(refit=refit)) for refit in (False, True))
    chosen = pruner.prune(cut(method="reconstruction", scope="global"))
    assert accuracy(plain) + 0.1 < accuracy(refitted)
    assert error(chosen) < error(refitted)
    assert accuracy(chosen) > 0.8 * accuracy(dense)


def test_a_refit_without_a_cut_changes_nothing(pruner, dense):
    same = pruner.prune(Cut(sp=1, method="lamp"))
    torch.testing.assert_close(outputs(same.network), outputs(dense.network), atol=0.1, rtol=0.01)


def test_an_sp_out_of_reach_names_the_limit(pruner):
    with pytest.raises(CalfnetError, match=r"sp 500 cannot be reached.*reaches sp \d+"):
        pruner.prune(Cut(sp=500, method="lamp"))


def test_the_group_penalty_shrinks_weak_channels_most_and_bears_equal_ones(narrow):
    network = narrow.copy().network
    norm = network.model[0].bn
    norm.weight.data[0], norm.weight.data[1] = 0.1, 10
    for parameter in network.model[3].parameters():
        parameter.data.fill_(1)
    group_penalty(network, most=0.01)(0.5)
    expected = torch.tensor([0.1, 10]) * torch.tensor([-0.16, -0.01]).exp()
    torch.testing.assert_close(norm.weight.data[:2], expected)
    assert all(parameter.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("name", [*PLAIN, "yolo11n", "yolo12n", "yolo26n", "yolov8n-faster-ema"])
@pytest.mark.slow
def test_each_family_trains_prunes_reloads_prunes_again_and_exports(
    name, pen, tmp_path, monkeypatch
):
    monkeypatch.setattr(calibration, "POSITIONS", 1000)
    monkeypatch.setattr(calibration, "PIXELS", 0)
    few = replace(pen, samples=pen.split("train")[:16] + pen.split("val")[:1])
    detector = new_detector(name, pen.classes, 64)
    for _ in range(2):
        parent = train(detector, few, Training(epochs=1, batch=8))
        pruned = Pruner(parent, few.split("train")).prune(Cut(sp=1.5, method="lamp"))
        assert size_of(parent)["gflops"] / size_of(pruned)["gflops"] == pytest.approx(1.5, rel=0.03)
        save_detector(pruned, tmp_path / "weights")
        detector = load_detector(tmp_path / "weights")
    assert bool(whole_blocks(detector.network)) == (name not in PLAIN)
    export_onnx(detector, tmp_path / "model.onnx", (64, 96))
    exported = open_predictor(tmp_path / "model.onnx").run(IMAGES)
    torch.testing.assert_close(exported, outputs(pruned.network), atol=0.05, rtol=1e-2)

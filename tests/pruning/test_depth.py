from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from calfnet.data.decoded import Frames
from calfnet.deploy.latency import runtime_predictor
from calfnet.errors import CalfnetError
from calfnet.evaluation.predictor import as_input, torch_predictor
from calfnet.models.detector import new_detector, size_of
from calfnet.models.replacements import replace_modules
from calfnet.models.weights import load_detector, save_detector
from calfnet.pruning import calibration
from calfnet.pruning.activation import set_activation, with_activation
from calfnet.pruning.budget import narrowest
from calfnet.pruning.costs import Plan
from calfnet.pruning.depth import form_errors
from calfnet.pruning.layers import scale_names, without_scales
from calfnet.pruning.prune import Pruner, outline
from calfnet.pruning.settings import Cut
from calfnet.pruning.surgery import cut_down
from calfnet.pruning.workload import workload_of
from tests.networks import IMAGES, outputs


@pytest.fixture(scope="module")
def pruner(dense, pen, profile):
    return Pruner(dense, pen.split("train"), profile=profile)


@pytest.fixture(autouse=True)
def few_calibration_images(monkeypatch):
    monkeypatch.setattr(calibration, "PIXELS", 0)
    monkeypatch.setattr(calibration, "POSITIONS", 3000)


def score_error(detector, parent, pen):
    """Of the best score of each class, on images that the refit has not seen."""

    unseen = pen.split("val") + pen.split("test")
    images = as_input(Frames(unseen, parent.imgsz).read(range(len(unseen))))
    found, wanted = (
        torch_predictor(each).run(images)[:, 4:].amax(2) for each in (detector, parent)
    )
    return (found - wanted).square().sum() / wanted.square().sum()


@pytest.mark.parametrize("name", ["yolov8n-p2", "yolov5n", "yolo26n", "mounting"])
def test_every_form_builds_reloads_and_costs_what_was_foreseen(name, profile, tmp_path):
    parent = new_detector(name, "ab", 64)
    set_activation(parent.network, "relu")
    pruner = Pruner(parent, profile=profile)
    units, costs = [unit for unit in pruner.units if unit.forms], pruner.costs
    any_order = [torch.zeros(group.width) for group in pruner.groups]
    for depth in range(max(len(unit.forms) for unit in units)):
        forms = {unit: unit.forms[depth % len(unit.forms)] for unit in units}
        dropped = frozenset(scale_names(parent.network)[depth : depth + 1])
        plan = Plan(narrowest(costs, 24, 8), forms, dropped)
        detector, *_ = cut_down(parent, pruner.groups, costs, plan, any_order)
        built = workload_of(detector.network)
        assert built.flops(built.channels, (640, 640)).sum() == pytest.approx(costs.flops(plan))
        assert not built.has_silu.any()
        save_detector(detector, tmp_path / "weights")
        reloaded = load_detector(tmp_path / "weights")
        torch.testing.assert_close(outputs(reloaded.network), outputs(detector.network))


def test_latency_falls_with_sp_down_to_what_the_outline_promised(pruner, dense, profile):
    most = outline(dense, "none", profile).most_sp(Cut(sp=1))
    assert most > 2 * outline(dense, "none").most_sp(Cut(sp=1))
    times = []
    for sp in np.geomspace(1.5, most, 6).clip(max=most):
        pruned = pruner.prune(Cut(sp=sp, refit=False))
        assert size_of(dense)["gflops"] / size_of(pruned)["gflops"] >= sp * 0.999
        times.append(profile.predict(pruned, pruner.shape))
    assert (np.diff(times) < 0).all()
    assert len(workload_of(pruned.network).names) < len(pruner.costs.rows) / 2


@pytest.mark.parametrize("method", ["reconstruction", "lamp"])
def test_a_latency_budget_gives_a_cut_just_within_it(pruner, dense, profile, method):
    budget = profile.predict(dense, pruner.shape) / 2
    cut = Cut(sp=1, method=method, max_ms=budget, refit=False)
    assert 0.9 * budget < profile.predict(pruner.prune(cut), pruner.shape) <= budget
    with pytest.raises(CalfnetError, match=r"0.01 ms cannot be reached.*takes 0\.\d+ ms"):
        pruner.check(replace(cut, max_ms=0.01))


def test_a_linear_block_becomes_one_convolution_with_no_loss(dense, pen, profile, monkeypatch):
    parent = dense.copy()
    # Its last convolution now reads only the bypass, which has no activation.
    replace_modules(parent.network, {"model.18.cv0.act": "Identity"})
    parent.network.model[18].cv2.conv.weight.data[:, 64:] = 0
    pruner = Pruner(parent, pen.split("train"), profile=profile)
    units = {unit.name: unit for unit in pruner.units}
    bare = {name: units[name].forms[-1] for name in ("model.18", "model.15")}
    errors = form_errors(pruner.units, pruner.calibration)
    assert errors[bare["model.18"]] < errors[bare["model.15"]] / 100

    # Without the finest scale, the other towers move too.
    plan = Plan(pruner.costs.full, {units["model.18"]: bare["model.18"]}, frozenset({"P3"}))
    monkeypatch.setattr(pruner, "plan", lambda cut: plan)
    plain, refitted = (pruner.prune(Cut(sp=1, refit=refit)) for refit in (False, True))
    wanted = without_scales(parent, {"P3"})
    assert score_error(refitted, wanted, pen) < score_error(plain, wanted, pen) / 100


def test_the_papers_methods_ignore_the_profile(pruner, dense):
    cut = Cut(sp=4, method="lamp", refit=False)
    assert size_of(pruner.prune(cut)) == size_of(Pruner(dense).prune(cut))


def test_p2_reaches_2_gflops_in_sixteens(profile):
    parent = new_detector("yolov8n-p2", "abc")
    cut = Cut(sp=size_of(parent)["gflops"] / 2, round=16, min_width=16)
    assert outline(parent, "none").most_sp(cut) < 1.01 * cut.sp
    assert outline(parent, "none", profile).most_sp(cut) > 3 * cut.sp


def test_a_refused_sp_never_reads_as_below_the_limit(narrow):
    pruner = Pruner(narrow)
    sp = pruner.most_sp(Cut(sp=1)) + 1e-3
    with pytest.raises(CalfnetError) as refusal:
        pruner.check(Cut(sp=sp))
    assert float(str(refusal.value).split()[-1].rstrip(".")) < float(str(refusal.value).split()[1])


def test_relu_is_refitted_and_survives_saving_pruning_and_export(dense, pen, tmp_path):
    changed, plain = with_activation(dense, "relu", pen.split("train")), dense.copy()
    set_activation(plain.network, "relu")
    assert score_error(changed, dense, pen) < score_error(plain, dense, pen) / 4
    assert workload_of(dense.network).has_silu.any()
    save_detector(changed, tmp_path / "weights")
    pruned = Pruner(load_detector(tmp_path / "weights")).prune(
        Cut(sp=3, method="lamp", refit=False)
    )
    assert not any(isinstance(module, nn.SiLU) for module in pruned.network.modules())
    exported = runtime_predictor(pruned, "onnx", [IMAGES.shape[2:]])
    torch.testing.assert_close(exported.run(IMAGES), outputs(pruned.network), atol=0.05, rtol=1e-2)

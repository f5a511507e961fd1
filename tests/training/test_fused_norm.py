import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from ultralytics.nn.modules import Conv

from calfnet.training.fused_norm import FusedConv, fuse_norms


def pair(width, activation=nn.SiLU):
    """PyTorch's BatchNorm and activation in float64, and ours."""
    torch.manual_seed(width)
    plain = Conv(width, width, act=activation())
    plain.bn.weight.data.normal_()
    plain.bn.bias.data.normal_()
    fused = copy.deepcopy(plain)
    fuse_norms(fused)
    assert type(fused) is FusedConv
    plain.conv = fused.conv = torch.nn.Identity()
    return plain.double(), fused


def results(unit, maps, probe):
    maps = maps.clone().requires_grad_()
    output = unit(maps)
    gradients = torch.autograd.grad(output, [maps, unit.bn.weight, unit.bn.bias], probe)
    return [output, *gradients, unit.bn.running_mean, unit.bn.running_var]


def assert_agree(units, maps, tolerance):
    probe = torch.randn_like(maps)
    expected = results(units[0], maps.double(), probe.double())
    for ours, theirs in zip(results(units[1], maps, probe), expected, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("width", [1, 8, 13, 48, 255, 1024])
@pytest.mark.parametrize("size", [(1, 1, 3), (3, 7, 5), (4, 32, 40)])
def test_values_gradients_and_statistics_are_pytorch_s(dtype, tolerance, width, size):
    units = pair(width)
    maps = 2 * torch.randn(*size, width).permute(0, 3, 1, 2) + 1
    assert_agree(units, maps.to(dtype), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Identity])
def test_relu_and_no_activation_are_pytorch_s_too(dtype, tolerance, activation):
    units = pair(13, activation)
    for unit in units:  # A channel that the sparsity penalty has emptied sits on ReLU's corner.
        unit.bn.weight.data[0] = unit.bn.bias.data[0] = 0
    assert_agree(units, torch.randn(3, 13, 17, 9).to(dtype), tolerance)


def test_other_activations_are_left_to_pytorch():
    fuse_norms(unit := Conv(8, 8, act=nn.LeakyReLU()))
    assert type(unit) is Conv


def test_maps_with_their_channels_first_give_the_same():
    assert_agree(pair(13), torch.randn(2, 13, 9, 11), 2e-5)


def test_a_mean_far_larger_than_the_spread_costs_no_precision():
    assert_agree(pair(8), torch.randn(16, 8, 64, 64) + 1000, 1e-3)


def test_a_constant_channel_and_saturated_ones_are_right():
    units = pair(8)
    for unit in units:
        unit.bn.weight.data[:4] = torch.tensor([0, 10, 100, -1000])
    maps = torch.randn(4, 8, 16, 16)
    maps[:, 7] = 3
    assert_agree(units, maps, 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("activation", [nn.SiLU, nn.ReLU])
def test_divergence_is_not_hidden(dtype, value, activation):
    maps = torch.randn(2, 8, 8, 8, dtype=dtype)
    maps[1, 3, 2, 2] = value
    is_lost = pair(8, activation)[1](maps).isnan().any((0, 2, 3))
    assert is_lost.tolist() == [channel == 3 for channel in range(8)]


@pytest.mark.parametrize("threads", [1, 5])
def test_a_process_keeps_the_threads_that_it_was_given(threads, pytestconfig):
    code = f"""
import torch
from tests.training.test_fused_norm import assert_agree, pair
torch.set_num_threads({threads})
assert_agree(pair(13), torch.randn(2, 13, 30, 30), 2e-5)
assert torch.get_num_threads() == {threads}
"""
    subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, check=True)

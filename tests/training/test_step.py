import copy
import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from calfnet.data.decoded import Frames
from calfnet.hardware import best_device
from calfnet.models.detector import new_detector
from calfnet.models.outputs import RawOutputs
from calfnet.pruning.group_penalty import group_sparsity
from calfnet.training.graphs import checked
from calfnet.training.muon import Muon
from calfnet.training.settings import Training
from calfnet.training.sparsity import Sparsity
from calfnet.training.trainer import Trainer
from calfnet.training.upsampling import defer_upsampling
from tests.networks import IMAGES, enlivened


def test_deferred_upsampling_gives_the_same_outputs_and_gradients():
    plain = enlivened(new_detector("yolov8n-p2", "ab").network).double()
    deferred = copy.deepcopy(plain)
    defer_upsampling(deferred)
    assert not any(isinstance(layer, torch.nn.Upsample) for layer in deferred.model)
    results = []
    for network in (plain, deferred):
        sides, logits = RawOutputs(network)(IMAGES.double())
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        results.append([sides, logits, *torch.autograd.grad(sides.sum() + logits.sum(), trained)])
    torch.testing.assert_close(*results)


def test_muon_steps_along_the_orthogonalised_gradient_in_proportion_to_the_kernel():
    torch.manual_seed(0)
    kernel, gradient = torch.randn(2, 8, 16, 3, 3)
    steps = []
    for size in (1, 10):
        weight = (size * kernel).contiguous(memory_format=torch.channels_last).requires_grad_()
        weight.grad = gradient * torch.arange(1.0, 9)[:, None, None, None]
        Muon([weight], 0.1, 0.9, 0, torch.float32).step()
        steps.append((size * kernel - weight.detach()).flatten(1))
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    assert torch.cosine_similarity(steps[0].flatten(), (left @ right).flatten(), 0) > 0.97
    torch.testing.assert_close(steps[1], 10 * steps[0], atol=1e-4, rtol=1e-3)


def test_kernels_that_share_a_padded_stack_take_the_steps_of_their_own(monkeypatch):
    def stepped():
        torch.manual_seed(0)
        kernels = [torch.randn(shape) for shape in [(8, 16, 3, 3), (20, 5, 1, 1), (3, 4, 3, 3)]]
        kernels = [kernel.contiguous(memory_format=torch.channels_last) for kernel in kernels]
        optimiser = Muon(kernels, 0.1, 0.9, 0.01, torch.float32)
        for _ in range(3):
            for kernel in kernels:
                kernel.grad = torch.randn_like(kernel)
            optimiser.step()
        return kernels

    alone = stepped()
    monkeypatch.setattr("calfnet.training.muon._kind", lambda kernel: "as on a GPU")
    torch.testing.assert_close(stepped(), alone)


def test_the_paper_s_penalty_moves_a_scale_as_sgd_would(narrow, pen):
    settings = Training(epochs=2, optimizer="sgd", learning_rate=0.01, rescale_penalty=False)
    frames, cpu = Frames(pen.split("train"), 96), torch.device("cpu")
    trainer = Trainer(narrow, frames, settings, cpu, Sparsity(0.001))
    scale = torch.ones(1, dtype=torch.float64, requires_grad=True)
    sgd = torch.optim.SGD([scale], 0.01, settings.momentum, nesterov=True)
    for _ in range(200):
        before, scale.grad = scale.item(), 0.001 * scale.detach().sign()
        sgd.step()
    assert trainer.pulls == pytest.approx([(before - scale.item()) * r for r in trainer.rates])


class Waits(TorchDispatchMode):
    """Records the operations for which a host must wait on its GPU."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        sized = "output_size" in (kwargs or {})
        indexed = operation is torch.ops.aten.index.Tensor
        if indexed:
            sized = all(index is None or index.dtype != torch.bool for index in args[1])
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if tags & set(operation.tags) and not sized:
            self.seen.add(str(operation))
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("sparsity", [Sparsity, group_sparsity])
def test_a_step_never_asks_the_device_for_a_value(narrow, pen, sparsity):
    frames = Frames(pen.split("train")[:16], 96)
    trainer = Trainer(narrow, frames, Training(), torch.device("cpu"), sparsity(0.001))
    with Waits() as waits:
        trainer.run_epoch(0)
    assert not waits.seen
    with Waits() as waits:
        IMAGES[IMAGES > 0.5].sum().item()
    assert len(waits.seen) == 2


def test_an_overflow_in_float16_lowers_the_loss_scale_and_harms_no_weight(narrow, pen):
    frames, settings = Frames(pen.split("train")[:4], 64), Training(batch=2, precision="float16")
    trainer = Trainer(narrow, frames, settings, best_device())
    stem = trainer.network.model[0].conv.weight
    stem.register_hook(lambda gradient: gradient * torch.inf)
    trainer.run_epoch(0)
    assert trainer.scaler.get_scale() == 2**14
    before, after = narrow.network.parameters(), trainer.network.cpu().parameters()
    torch.testing.assert_close(list(after), list(before))


def no_autocast():
    return torch.autocast("cpu", enabled=False)


def stale(module, captured):
    return lambda images: module(captured)


def broken(module, captured):
    raise RuntimeError("capture failed")


@pytest.mark.parametrize(
    ("accelerate", "is_kept"),
    [(lambda module, _: torch.nn.Sequential(module), True), (stale, False), (broken, False)],
)
def test_an_accelerated_step_is_used_only_if_it_agrees(narrow, accelerate, is_kept):
    module = RawOutputs(narrow.copy().network).train()
    before = copy.deepcopy(module.state_dict())
    assert (checked(module, accelerate, IMAGES, no_autocast) is not module) == is_kept
    torch.testing.assert_close(module.state_dict(), before)


@pytest.mark.parametrize("sparsity", [None, Sparsity(0.001)])
def test_a_finished_run_is_freed_without_waiting_for_the_cycle_collector(narrow, pen, sparsity):
    def remains():
        frames = Frames(pen.split("train")[:2], 64)
        trainer = Trainer(narrow, frames, Training(batch=2), torch.device("cpu"), sparsity)
        trainer.run_epoch(0)
        return list(map(weakref.ref, (trainer, frames, *trainer.network.parameters())))

    remains()  # A process's first optimiser imports modules, which hold on to its callers.
    gc.disable()
    try:
        assert not [each for each in remains() if each() is not None]
    finally:
        gc.enable()

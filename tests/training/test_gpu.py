"""The step that a GPU takes: on a real one, and as far as a machine without one can follow it."""

import gc
import os
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from calfnet.data.decoded import Frames, one_ahead
from calfnet.hardware import fastest_dtype
from calfnet.models.outputs import RawOutputs
from calfnet.pruning.group_penalty import group_sparsity
from calfnet.training.augment import augment
from calfnet.training.graphs import checked, cuda_graphed
from calfnet.training.loss import DetectionLoss
from calfnet.training.settings import Augmentation, Training
from calfnet.training.trainer import Trainer
from calfnet.training.upsampling import defer_upsampling
from tests.networks import IMAGES

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
# Long enough for CUDA graphs. SGD at a low rate keeps two runs from drifting apart.
LONG_RUN = Training(epochs=300, batch=8, optimizer="sgd", learning_rate=1e-3)


def first_epoch(detector, pen, device, settings=LONG_RUN, sparsity=None):
    """The trainer, its losses, and how far it has moved the weights."""
    trainer = Trainer(detector, Frames(pen.split("train")[:24], 96), settings, device, sparsity)
    losses = trainer.run_epoch(0)
    pairs = zip(trainer.network.parameters(), detector.network.parameters(), strict=True)
    moves = [(after.cpu() - before).detach().flatten() for after, before in pairs]
    return trainer, losses, torch.cat(moves)


def test_pytorch_s_batch_norm_takes_the_steps_of_the_cpu_s_fused_one(narrow, pen, monkeypatch):
    settings = replace(LONG_RUN, precision="float32")
    _, fused_losses, fused_moves = first_epoch(narrow, pen, CPU, settings)
    monkeypatch.setattr("calfnet.training.fused_norm.fuse_norms", lambda network: None)
    _, losses, moves = first_epoch(narrow, pen, CPU, settings)
    assert losses == pytest.approx(fused_losses, rel=1e-3)
    assert (moves - fused_moves).norm() < 0.01 * moves.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_batch_stays_on_the_gpu_from_its_frames_to_its_losses(narrow, dtype, monkeypatch):
    """Fake tensors follow CUDA's rules for devices and for autocast, and hold no values."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    defer_upsampling(network := narrow.copy().network.train())
    outputs, device, boxes = RawOutputs(network), torch.device("cuda", 0), [[0, 5, 5, 60, 60]]
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        state = {k: v.new_empty(v.shape, device=device) for k, v in outputs.state_dict().items()}
        frames = torch.empty(8, 64, 64, 3, dtype=torch.uint8, device=device)
        rng = np.random.default_rng(0)
        images, targets = augment(frames, [np.array(boxes, float)] * 8, 2, Augmentation(), rng)
        with torch.autocast("cuda", dtype, cache_enabled=False):
            sides, logits = torch.func.functional_call(outputs, state, (images,))
        losses = DetectionLoss([8, 16, 32], (64, 64), 2, device)(sides, logits, targets)
    assert len(targets)
    assert (sides.dtype, logits.dtype) == (dtype, dtype)
    assert (losses.device, losses.dtype) == (device, torch.float32)


def test_the_next_batch_is_fetched_while_this_one_is_used():
    fetched = [threading.Event() for _ in range(3)]
    batches = one_ahead(lambda row: fetched[row].set() or row, range(3))
    assert next(batches) == 0
    assert fetched[1].wait(30) and not fetched[2].is_set()
    assert list(batches) == [1, 2]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("change", "sparsity"),
    [({}, None), ({"precision": "float16"}, None), ({"accumulate": 2}, group_sparsity(1e-5))],
)
def test_a_real_run_is_graphed_and_takes_the_plain_run_s_steps(
    narrow, pen, change, sparsity, monkeypatch
):
    settings = replace(LONG_RUN, **change)
    trainer, losses, moves = first_epoch(narrow, pen, CUDA, settings, sparsity)
    assert not isinstance(trainer.losses.outputs, RawOutputs), "the graph was refused"
    monkeypatch.setattr("calfnet.training.trainer.GRAPH_STEPS", float("inf"))
    _, plain_losses, plain_moves = first_epoch(narrow, pen, CUDA, settings, sparsity)
    assert losses == pytest.approx(plain_losses, rel=0.02)
    assert (moves - plain_moves).norm() <= 0.2 * plain_moves.norm()


@pytest.mark.cuda
def test_a_gpu_takes_the_cpu_s_steps(narrow, pen, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = replace(LONG_RUN, precision="float32")
    ours, theirs = (first_epoch(narrow, pen, device, settings) for device in (CUDA, CPU))
    assert ours[1] == pytest.approx(theirs[1], rel=1e-2)
    assert (ours[2] - theirs[2]).norm() < 0.05 * theirs[2].norm()


@pytest.mark.cuda
def test_a_failed_capture_leaves_a_gpu_that_trains(narrow, pen):
    class Waiting(torch.nn.Conv2d):
        def forward(self, images):
            return (super().forward(images) * images.max().item(),)  # No capture allows this.

    def autocast():
        return torch.autocast("cuda", fastest_dtype(CUDA), cache_enabled=False)

    module, stream = Waiting(3, 8, 1).cuda(), torch.cuda.current_stream()
    assert checked(module, cuda_graphed, IMAGES.cuda(), autocast) is module
    assert torch.cuda.current_stream() == stream and gc.isenabled()
    trainer, losses, _ = first_epoch(narrow, pen, CUDA, Training(epochs=300, batch=8))
    assert np.isfinite(losses).all()
    assert not isinstance(trainer.losses.outputs, RawOutputs)


@pytest.mark.cuda
def test_streamed_and_resident_frames_are_those_in_the_file(pen):
    frames, rows = Frames(pen.split("train"), 96), np.array([[70, 3, 3], [0, 1, 2], [9, 70, 8]])
    expected = frames.read(rows.ravel()).cuda()
    assert torch.equal(torch.cat(list(frames.batches(rows, CUDA))), expected)
    frames.keep_on(CUDA)
    assert frames.read([0]).is_cuda
    assert torch.equal(torch.cat(list(frames.batches(rows, CUDA))), expected)


@pytest.mark.slow
def test_the_check_of_a_gpu_runs_without_ray_or_mlflow(tmp_path, pytestconfig):
    for name in ("ray", "mlflow"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--rehearse"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    targets = [target.strip(" |") for _, _, target in rows[1:]]
    assert targets == ["all pass", "2x", "2x", "4x", "", "flat", "flat", "under 9"]

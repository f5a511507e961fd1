"""Two workers compute what one process does, if its BatchNorm takes each half of a batch apart."""

import socket
from dataclasses import replace

import pytest
import torch
from torch import distributed, multiprocessing, nn

from calfnet.data.decoded import Frames
from calfnet.training.process_group import from_rank_zero
from calfnet.training.settings import Augmentation, Training
from calfnet.training.trainer import Trainer

pytestmark = pytest.mark.slow

# SGD's step is the gradient itself, where Muon and Adam would hide a wrong scale.
PLAIN = Training(epochs=1, batch=8, optimizer="sgd", learning_rate=1e-3, precision="float32")
RUNS = {
    "mosaic": replace(PLAIN, augmentation=Augmentation(degrees=10)),
    "an odd batch, accumulated": replace(PLAIN, batch=5, accumulate=2),
    "few objects": replace(PLAIN, batch=4, augmentation=Augmentation(mosaic=False)),
}


def trainer_for(name, detector, samples):
    if name == "few objects":  # One worker often has none.
        samples = [*samples[:3], *(replace(each, boxes=()) for each in samples[3:])]
    trainer = Trainer(detector, Frames(samples, 64), RUNS[name], torch.device("cpu"))
    trainer.clip = 1e9  # Clipping too would hide a wrong scale.
    return trainer


def worker(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    results = {"decision": from_rank_zero(f"rank {rank}'s")}
    for name in RUNS:
        trainer = trainer_for(name, *torch.load(folder / "inputs", weights_only=False))
        results[name] = trainer.run_epoch(0), trainer.state()
    torch.save(results, folder / str(rank))
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def inputs(narrow, pen):
    return replace(narrow, imgsz=64), pen.split("train")[:16]


@pytest.fixture(scope="module")
def workers(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    torch.save(inputs, folder / "inputs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
        multiprocessing.spawn(worker, (folder,), nprocs=2)
    return [torch.load(folder / str(rank)) for rank in range(2)]


class InHalves(nn.Module):
    """Each half starts from the same running statistics, which end as the mean of the two."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, images):
        running = [each for each in self.outputs.buffers() if each.is_floating_point()]
        start, results, ends = [each.clone() for each in running], [], []
        for half in (images[: len(images) // 2], images[len(images) // 2 :]):
            torch._foreach_copy_(running, start)
            results.append(self.outputs(half))
            ends.append([each.clone() for each in running])
        torch._foreach_copy_(running, torch._foreach_lerp(*ends, 0.5))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]


@pytest.mark.parametrize("name", RUNS)
def test_two_workers_take_the_steps_of_one_process(inputs, workers, name):
    alone = trainer_for(name, *inputs)
    alone.losses.outputs = InHalves(alone.losses.outputs)
    losses = alone.run_epoch(0)
    their_losses, theirs = workers[0][name]
    assert their_losses == pytest.approx(losses, rel=1e-3)
    start = inputs[0].network.state_dict()
    for part in ("network", "average"):
        for statistics in (True, False):
            keys = [key for key in start if (".running_" in key) == statistics]
            ours, other = (
                torch.cat([(state[part][key] - start[key]).flatten() for key in keys])
                for state in (alone.state(), theirs)
            )
            assert (ours - other).norm() < 0.005 * ours.norm()


def test_workers_end_with_one_state_and_one_decision(workers):
    assert [each["decision"] for each in workers] == ["rank 0's"] * 2
    for name in RUNS:
        for part in ("network", "average"):
            torch.testing.assert_close(*(each[name][1][part] for each in workers), rtol=0, atol=0)

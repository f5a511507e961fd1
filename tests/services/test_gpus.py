"""A Ray cluster that offers two GPUs, whether or not this machine has any."""

import os
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import ray
import torch
from torch import distributed

from calfnet import hardware
from calfnet.errors import CalfnetError
from calfnet.services import gpus
from calfnet.services.cluster import start_local_ray
from calfnet.services.data_parallel import run_data_parallel
from calfnet.services.tasks import map_on_ray
from tests.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def card(monkeypatch):
    """PyTorch's view of a machine with one card, which is a T4 until a test changes it."""
    card = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    answers = {
        "init": None,
        "is_available": True,
        "device_count": 1,
        "get_device_properties": card,
        "get_arch_list": ["sm_75", "sm_90a", "sm_100", "compute_120"],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(gpus, "this_place", lambda: "here")
    monkeypatch.setattr(hardware, "_gpu_allowed", True)
    return card


def test_a_worker_uses_a_gpu_only_if_ray_gave_it_one(card, monkeypatch):
    for given, device in (([], "cpu"), (["0"], "cuda")):
        monkeypatch.setattr(ray, "get_gpu_ids", given.copy)
        gpus.use_given_device()
        assert hardware.best_device().type == device
    with hardware.on_cpu():
        assert hardware.best_device().type == "cpu"
    assert hardware.best_device().type == "cuda"


def test_a_card_that_is_missing_or_too_old_is_refused(card, monkeypatch):
    assert gpus.node_gpus(1) == ["Tesla T4"]
    with pytest.raises(CalfnetError, match=r"offers 2 GPUs .* sees only 1"):
        gpus.node_gpus(2)
    card.name, card.minor = "V100", 0
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: ["0"])
    with pytest.raises(CalfnetError, match=r"node here: .* V100 has .* 7\.0, .* needs 7\.5"):
        gpus.use_given_device()


def test_a_mac_s_gpu_is_passed_over(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert gpus.node_gpus(1) == []


@pytest.fixture(scope="module")
def cluster():
    start_local_ray(num_cpus=2, num_gpus=2)
    yield
    ray.shutdown()


@pytest.mark.skipif(torch.cuda.device_count() > 1 or sys.platform != "linux", reason="has them")
def test_gpus_that_pytorch_cannot_use_are_refused_unless_they_are_called_logical(
    cluster, monkeypatch
):
    with pytest.raises(CalfnetError, match=r"offers 2 GPUs that PyTorch cannot use: .*gpus=0"):
        gpus.usable_gpus()
    monkeypatch.setenv("CALFNET_LOGICAL_GPUS", "1")
    assert gpus.usable_gpus()


def test_tasks_that_need_no_gpu_get_none_and_share_their_processes(cluster):
    def work(_):
        return os.getpid(), (*ray.get_gpu_ids(), os.environ["CUDA_VISIBLE_DEVICES"])

    processes, seen = zip(*map_on_ray(work, range(6)), strict=True)
    assert set(seen) == {("",)}
    assert len(set(processes)) <= 2


@pytest.fixture
def run_on_two(cluster, monkeypatch):
    monkeypatch.setenv("CALFNET_LOGICAL_GPUS", "1")
    yield lambda work, report: run_data_parallel(work, 2, 1, report)
    until(lambda: ray.available_resources().get("GPU") == 2)


def test_workers_exchange_on_loopback_and_give_their_gpus_back_on_ctrl_c(run_on_two):
    def work(report):
        distributed.all_reduce(total := torch.tensor(1 + distributed.get_rank()))
        sockets = psutil.Process().net_connections()
        listening = {each.laddr.ip for each in sockets if each.status == "LISTEN"}
        report({"rank": distributed.get_rank(), "total": total.item(), "listening": listening})
        time.sleep(600)

    def report(metrics):
        assert (metrics["rank"], metrics["total"]) == (0, 3)
        assert metrics["listening"] <= {"127.0.0.1", "::ffff:127.0.0.1"}
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_on_two(work, report)


def test_a_run_that_ends_has_passed_on_all_of_its_reports(run_on_two):
    def work(report):
        for epoch in range(50):
            report({"epoch": epoch})

    run_on_two(work, (reports := []).append)
    assert reports == [{"epoch": epoch} for epoch in range(50)]


def test_a_worker_s_error_follows_the_reports_before_it(run_on_two):
    def work(report):
        report({"epoch": 1})
        distributed.barrier()
        if distributed.get_rank():
            raise CalfnetError("training diverged")
        distributed.barrier()

    with pytest.raises(CalfnetError, match=r"^training diverged$"):
        run_on_two(work, (reports := []).append)
    assert reports == [{"epoch": 1}]

"""One training run on several GPUs, through Ray Train's TorchTrainer."""

import logging
import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import ray
import torch
from ray import train
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import distributed

from calfnet.errors import CalfnetError
from calfnet.hardware import allow_gpu, best_device
from calfnet.services.gpus import gpus_are_logical, use_given_device
from calfnet.services.nodes import beside_driver

Report = Callable[[dict[str, Any]], None]

JOIN_WAIT = timedelta(minutes=3)
# Workers wait this long for each other later on, which covers a slow node's download of the data.
STEP_WAIT = timedelta(minutes=20)
ABORT_SECONDS = 30


def run_data_parallel(
    work: Callable[[Report], None], workers: int, cpus: int, report: Report
) -> None:
    """Call `work` on each of `workers` GPUs, inside PyTorch's default process group.

    What rank 0 passes to the function that `work` is given reaches `report`, in this thread. A
    `CalfnetError` that `work` raises is raised here, and so is one for workers that were lost.
    """
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    logical = gpus_are_logical()
    reports = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    # `fit` takes over Ctrl-C and answers it by exiting, so it gets a process of its own.
    run = beside_driver(_fit, max_calls=1, max_retries=0).remote(
        partial(_train, work, cpus, logical, reports), workers, cpus, logical
    )
    ended = False
    try:
        while not ended:
            ended = bool(ray.wait([run], timeout=0.2)[0])
            for metrics in reports.get_nowait_batch(reports.size()):
                report(metrics)
        failure = ray.get(run)
    except ray.exceptions.RayError as error:
        failure = _failure(error, workers)
    finally:
        if not ended:
            ray.cancel(run, recursive=False)  # A Ctrl-C to `fit`, which then frees the GPUs.
            ray.wait([run], timeout=ABORT_SECONDS)
        reports.shutdown(force=True)
    if failure:
        raise failure


class _Backend(Backend):
    """Leaves the process group to `_join`."""

    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs to reach them.


@dataclass
class _Config(TorchConfig):
    logical: bool = False

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend

    @property
    def train_func_context(self) -> Any:
        """Ray's selects the worker's CUDA device, which a logical GPU is not."""
        return nullcontext if self.logical else super().train_func_context


def _fit(loop: Callable[[], None], workers: int, cpus: int, logical: bool) -> CalfnetError | None:
    """Checkpoints and retries are the caller's, so Ray Train keeps and repeats nothing."""
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        trainer = TorchTrainer(
            lambda: loop(),
            torch_config=_Config(logical=logical),
            scaling_config=train.ScalingConfig(
                num_workers=workers, use_gpu=True, resources_per_worker={"CPU": cpus, "GPU": 1}
            ),
            run_config=train.RunConfig(
                storage_path=folder,
                failure_config=train.FailureConfig(
                    controller_failure_limit=0, max_preemption_failures=0
                ),
                logging_config=train.LoggingConfig(log_level="CRITICAL"),
            ),
        )
        try:
            trainer.fit()
        except train.TrainingFailedError as error:
            return _failure(error, workers)
    return None


def _failure(error: Exception, workers: int) -> CalfnetError:
    causes = list(getattr(error, "worker_failures", {}).values())
    # One worker's fault breaks the others' exchanges, so a message of calfnet's own comes first.
    for cause in causes:
        if isinstance(cause, CalfnetError):
            return cause
    cause = causes[0] if causes else getattr(error, "controller_failure", error)
    return CalfnetError(
        f"training on {workers} GPUs failed ({type(cause).__name__}): {str(cause).strip()}"
    )


def _train(work: Callable[[Report], None], threads: int, logical: bool, reports: Queue) -> None:
    logging.getLogger().setLevel(logging.WARNING)  # Ray Train sets every library to INFO.
    torch.set_num_threads(threads)
    if logical:
        allow_gpu(False)
    else:
        use_given_device()
    _join()
    work(reports.put if distributed.get_rank() == 0 else lambda metrics: None)
    distributed.destroy_process_group()


def _join() -> None:
    """Form the process group on the address where this node's Ray listens.

    Ray's own PyTorch backend would listen on every address of the machine, with no credentials.
    """
    context, host = train.get_context(), ray.util.get_node_ip_address()
    rank, size = context.get_world_rank(), context.get_world_size()
    for interface, addresses in psutil.net_if_addrs().items():
        if host in (each.address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    # A failed exchange raises an error, where it would hang.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    listener = socket.create_server((host, 0)) if rank == 0 else None
    first_host, port = broadcast_from_rank_zero(listener and listener.getsockname())
    store = distributed.TCPStore(
        first_host,
        port,
        size,
        is_master=rank == 0,
        timeout=JOIN_WAIT,
        master_listen_fd=listener.detach() if listener else None,
    )
    backend = distributed.get_default_backend_for_device(best_device())
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=STEP_WAIT
    )

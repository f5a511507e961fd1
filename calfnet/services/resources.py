"""The GPUs and cores of a Ray cluster, and each trial's share of them."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
import torch
from ray.autoscaler.v2.utils import is_autoscaler_v2

from calfnet.data.dataset import Dataset
from calfnet.data.decoded import Frames
from calfnet.errors import CalfnetError
from calfnet.hardware import best_device
from calfnet.models.detector import Detector
from calfnet.progress import say
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import Cut
from calfnet.services.cluster import ask_autoscaler
from calfnet.services.gpus import gpus_are_logical, usable_gpus, use_given_device
from calfnet.services.nodes import node_name, on_node
from calfnet.training.settings import Training
from calfnet.training.trainer import Trainer

MOST_TRIALS_A_GPU = 8
# Room for a CUDA context, and for what a short measurement does not reach.
CONTEXT_BYTES, HEADROOM = 2**30, 1.3
# On a CPU, a nano model gains little from more threads than this when other trials are waiting.
THREADS_A_TRIAL = 4


@dataclass(frozen=True)
class Share:
    cpus: int
    gpus: float


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The nodes that can run trials: those with GPUs, if GPUs are used."""

    nodes: tuple[Share, ...]
    gpus: float | None = None
    cpus: int | None = None
    """What the user asked for each trial, if anything."""
    trials_a_gpu: int = 1

    def share(self, trials: float) -> Share:
        """What each of `trials` trials gets. They spread over the GPUs before they share one."""
        at_once = math.ceil(min(trials, 1e6) / len(self.nodes))
        cpus, node_gpus = min(n.cpus for n in self.nodes), min(n.gpus for n in self.nodes)
        if not node_gpus:
            least = 1 if cpus < 2 * THREADS_A_TRIAL else THREADS_A_TRIAL
            return Share(self.cpus or max(least, cpus // at_once), 0)
        packed = min(self.trials_a_gpu, math.ceil(at_once / node_gpus), max(1, cpus // node_gpus))
        gpus = self.gpus or math.floor(1000 / packed) / 1000
        return Share(self.cpus or max(1, int(cpus * gpus / node_gpus)), gpus)

    def slots(self, share: Share) -> int:
        """How many trials with that share run at once."""
        return sum(
            int(
                min(
                    node.cpus // share.cpus,
                    node.gpus / share.gpus + 1e-6 if share.gpus else math.inf,
                )
            )
            for node in self.nodes
        )

    def capacity(self, share: Share) -> int:
        """The slots of the nodes that it has now, and as many again for an autoscaler to add."""
        slots = 1
        with suppress(CalfnetError):  # All nodes may be gone for the moment.
            now = survey(ray.nodes(), self.gpus if share.gpus else 0, self.cpus)
            slots = max(1, now.slots(share))
        return slots * (2 if is_autoscaler_v2() else 1)

    def packed(self, load: Callable[[], tuple[Detector, Dataset]], training: Training) -> "Cluster":
        """With as many trials to a GPU as the memory that `load`'s model takes allows."""
        if self.gpus is not None or not self.nodes[0].gpus or gpus_are_logical():
            return self
        try:
            count = ray.get(ray.remote(num_gpus=1)(_trials_that_fit).remote(load, training))
        except ray.exceptions.RayError as error:
            say(f"A trial's GPU memory could not be measured, so each gets a whole GPU: {error}")
            return self
        return replace(self, trials_a_gpu=count)

    def train_in_parallel(
        self, work: Callable[[Any], None], most: int, report: Callable[[Any], None]
    ) -> bool:
        """Run `work` on up to `most` free GPUs. False with under two, or after two failures."""
        from calfnet.services.data_parallel import run_data_parallel

        def wrapped(send: Callable[[dict[str, Any]], None]) -> None:
            work(lambda message: send({"message": message}))

        workers = int(
            min(most, ray.available_resources().get("GPU", 0) if self.nodes[0].gpus else 0)
        )
        for _ in range(2 if workers > 1 else 0):
            say(f"Training on {workers} GPUs.")
            try:
                run_data_parallel(
                    wrapped, workers, self.share(workers).cpus, lambda sent: report(sent["message"])
                )
                return True
            except CalfnetError as error:
                say(f"{workers} GPUs gave up: {error}")
        return False


def survey(nodes: list[dict[str, Any]], gpus: float | None, cpus: int | None) -> Cluster:
    """Check a request against `ray.nodes()`: Ray would wait for ever for what is not there."""
    alive = [node["Resources"] for node in nodes if node["Alive"]]
    shares = [Share(int(each["CPU"]), each.get("GPU", 0)) for each in alive if each.get("CPU")]
    if not shares:
        raise CalfnetError("no node of the Ray cluster offers a CPU. Start a worker first.")
    most = max(node.gpus for node in shares)
    if gpus and gpus > min(most, 1):
        limit = "a trial uses one GPU at most" if most else "the Ray cluster has no GPU"
        raise CalfnetError(f"resources.gpus is {gpus:g}, but {limit}.")
    if most and gpus != 0:
        shares = [node for node in shares if node.gpus]
    else:
        shares = [Share(node.cpus, 0) for node in shares]
    if cpus and cpus > (largest := max(node.cpus for node in shares)):
        raise CalfnetError(f"resources.cpus is {cpus}, but no node has more than {largest}.")
    return Cluster(nodes=tuple(shares), gpus=gpus, cpus=cpus)


def ready_cluster(gpus: float | None, cpus: int | None) -> Cluster:
    """Survey the cluster, once an autoscaler has started the first worker that it lacks."""
    for resource in ("CPU",) if gpus == 0 else ("GPU", "CPU"):
        if ray.cluster_resources().get(resource) or ask_autoscaler(resource):
            break
    return survey(ray.nodes(), gpus if gpus == 0 or usable_gpus() or gpus else 0, cpus)


def require_on_workers(check: Callable[[], None]) -> None:
    """Run a check on each node that takes trials, and name the first where it fails."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    for node, answer in [(n, on_node(n["NodeID"], lambda: check()).remote()) for n in nodes]:
        try:
            ray.get(answer)
        except CalfnetError as error:
            name = node_name(node["NodeManagerAddress"], node["NodeID"])
            raise CalfnetError(f"node {name}: {getattr(error, 'cause', error)}") from error


def trials_a_gpu(peak_bytes: int, total_bytes: int) -> int:
    return max(
        1, min(MOST_TRIALS_A_GPU, int(total_bytes / (HEADROOM * peak_bytes + CONTEXT_BYTES)))
    )


def _trials_that_fit(load: Callable[[], tuple[Detector, Dataset]], training: Training) -> int:
    """Measure a cut and an epoch of the uncut model, which is more than any one trial holds."""
    use_given_device()
    detector, dataset = load()
    pruner = Pruner(detector, images := dataset.split("train"))
    pruner.prune(Cut(sp=1))
    training = replace(training, epochs=max(1, training.epochs))
    Trainer(detector, Frames(images, detector.imgsz), training, best_device()).run_epoch(0)
    return trials_a_gpu(torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1])

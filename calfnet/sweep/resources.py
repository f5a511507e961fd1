"""What each trial asks Ray for."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
import torch

from calfnet.data.decoded import Frames
from calfnet.errors import CalfnetError
from calfnet.hardware import best_device
from calfnet.progress import say
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import Cut
from calfnet.services.cluster import ask_autoscaler
from calfnet.store.datasets import stage_dataset
from calfnet.store.objects import Store
from calfnet.sweep.recipe import Resources
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.stages import Stage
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
    asked: Resources
    trials_a_gpu: int = 1

    def share(self, trials: int) -> Share:
        """What each of `trials` trials gets. They spread over the GPUs before they share one."""
        at_once = math.ceil(trials / len(self.nodes))
        cpus, node_gpus = min(n.cpus for n in self.nodes), min(n.gpus for n in self.nodes)
        if not node_gpus:
            least = 1 if cpus < 2 * THREADS_A_TRIAL else THREADS_A_TRIAL
            return Share(self.asked.cpus or max(least, cpus // at_once), 0)
        packed = min(self.trials_a_gpu, math.ceil(at_once / node_gpus), max(1, cpus // node_gpus))
        gpus = self.asked.gpus or math.floor(1000 / packed) / 1000
        return Share(self.asked.cpus or max(1, int(cpus * gpus / node_gpus)), gpus)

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


def survey(nodes: list[dict[str, Any]], asked: Resources) -> Cluster:
    """Check a request against `ray.nodes()`: Ray would wait for ever for what is not there."""
    alive = [node["Resources"] for node in nodes if node["Alive"]]
    shares = [Share(int(each["CPU"]), each.get("GPU", 0)) for each in alive if each.get("CPU")]
    if not shares:
        raise CalfnetError("no node of the Ray cluster offers a CPU. Start a worker first.")
    most = max(node.gpus for node in shares)
    if asked.gpus and asked.gpus > min(most, 1):
        limit = "a trial uses one GPU at most" if most else "the Ray cluster has no GPU"
        raise CalfnetError(f"resources.gpus is {asked.gpus:g}, but {limit}.")
    if most and asked.gpus != 0:
        shares = [node for node in shares if node.gpus]
    else:
        shares = [Share(node.cpus, 0) for node in shares]
    if asked.cpus and asked.cpus > (largest := max(node.cpus for node in shares)):
        raise CalfnetError(f"resources.cpus is {asked.cpus}, but no node has more than {largest}.")
    return Cluster(nodes=tuple(shares), asked=asked)


def ready_cluster(asked: Resources) -> Cluster:
    """Survey the cluster, once an autoscaler has started the first worker that it lacks."""
    for resource in ("CPU",) if asked.gpus == 0 else ("GPU", "CPU"):
        if ray.cluster_resources().get(resource) or ask_autoscaler(resource):
            break
    return survey(ray.nodes(), asked)


def refreshed(cluster: Cluster) -> Cluster:
    """With the nodes that it has now, unless those are gone for the moment."""
    with suppress(CalfnetError):
        nodes = survey(ray.nodes(), cluster.asked).nodes
        if nodes[0].gpus or not cluster.nodes[0].gpus:
            return replace(cluster, nodes=nodes)
    return cluster


def packed(cluster: Cluster, stage: Stage, store: Store) -> Cluster:
    """The cluster, with as many trials to a GPU as their measured memory allows."""
    if cluster.asked.gpus is not None or not cluster.nodes[0].gpus:
        return cluster
    try:
        count = ray.get(ray.remote(num_gpus=1)(_trials_that_fit).remote(stage, store))
    except ray.exceptions.RayError as error:
        say(f"A trial's GPU memory could not be measured, so each gets a whole GPU: {error}")
        return cluster
    return replace(cluster, trials_a_gpu=count)


def trials_a_gpu(peak_bytes: int, total_bytes: int) -> int:
    return max(
        1, min(MOST_TRIALS_A_GPU, int(total_bytes / (HEADROOM * peak_bytes + CONTEXT_BYTES)))
    )


def _trials_that_fit(stage: Stage, store: Store) -> int:
    """Measure a cut and an epoch of the uncut model, which is more than any one trial holds."""
    device = best_device()
    if device.type != "cuda":
        return 1
    detector = Shelf(store).detector(stage.parent)
    images = stage_dataset(store, stage.dataset).split("train")
    pruner = Pruner(detector, images)
    pruner.prune(stage.cut or Cut(sp=1))
    training = replace(stage.training, epochs=max(1, stage.training.epochs))
    Trainer(detector, Frames(images, detector.imgsz), training, device).run_epoch(0)
    return trials_a_gpu(torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1])

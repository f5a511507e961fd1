"""Matching the GPUs that Ray offers with those that PyTorch can use."""

import os
import sys

import ray

from calfnet.errors import CalfnetError
from calfnet.services.nodes import node_name, on_node, this_place

LOGICAL_VARIABLE = "CALFNET_LOGICAL_GPUS"
# A node's first import of PyTorch may come from a cold disk.
PROBE_SECONDS = 300
# A task that asks for no GPU sees them all, even where Ray is set to hide them.
SEE_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


def gpus_are_logical() -> bool:
    """Whether Ray's GPUs are only counters, to rehearse scheduling while the CPU computes."""
    return os.environ.get(LOGICAL_VARIABLE) == "1"


def usable_gpus() -> bool:
    """Whether trials should ask for GPUs. Refuses a node whose GPUs PyTorch cannot use."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    if not nodes or gpus_are_logical():
        return bool(nodes)
    probes = {}
    for node in nodes:
        name = node_name(node["NodeManagerAddress"], node["NodeID"])
        probe = on_node(node["NodeID"], node_gpus, max_calls=1, runtime_env=SEE_ALL_GPUS)
        probes[name] = probe.remote(node["Resources"]["GPU"])
    found = []
    for name, answer in probes.items():
        try:
            found += ray.get(answer, timeout=PROBE_SECONDS)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            raise CalfnetError(
                f"node {name}: {cause} To train on CPUs instead, set resources.gpus=0."
            ) from error
    return bool(found)


def node_gpus(offered: float) -> list[str]:
    """The names of the GPUs that trials can use on this node, where Ray offers `offered`."""
    # Ray counts the GPU of an Apple Silicon Mac, which has no CUDA.
    if not offered or sys.platform == "darwin":
        return []
    if gpus_are_logical():
        return ["logical"] * int(offered)
    from calfnet.hardware import checked_gpus

    try:
        return checked_gpus(offered)
    except CalfnetError as error:
        raise CalfnetError(
            f"Ray offers {offered:g} GPU{'s' * (offered != 1)} that PyTorch cannot use: {error}"
        ) from error


def use_given_device() -> None:
    """In a Ray worker, make `best_device` the GPU that Ray gave it, or else the CPU.

    Ray leaves every GPU visible to a worker that asked for none.
    """
    from calfnet.hardware import allow_gpu

    try:
        allow_gpu(bool(node_gpus(len(ray.get_gpu_ids()))) and not gpus_are_logical())
    except CalfnetError as error:
        raise CalfnetError(f"node {this_place()}: {error}") from error

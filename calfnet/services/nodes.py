"""The nodes of the Ray cluster that this process has joined."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def on_node(node_id: str, work: Any, **options: Any) -> Any:
    """A remote function or class for one node. It takes no resources, so a busy node runs it."""
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=there, **options)(work)


def beside_driver(work: Any, **options: Any) -> Any:
    """For what must outlive any worker."""
    return on_node(ray.get_runtime_context().get_node_id(), work, **options)


def node_name(address: str, node_id: str) -> str:
    return f"{address} ({node_id[-6:]})"


def this_place() -> str:
    """This worker's node, and the GPUs that Ray gave it."""
    node = node_name(ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id())
    return " ".join([node, *(f"GPU {index}" for index in ray.get_gpu_ids())])

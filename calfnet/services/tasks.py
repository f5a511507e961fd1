"""Work on videos and images as Ray tasks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import ray

from calfnet.errors import CalfnetError
from calfnet.services.cluster import ask_autoscaler, connect_ray
from calfnet.services.gpus import use_given_device

# Tasks for each core that are submitted before their results are needed.
AHEAD = 16
GPU_SHARE = 0.25  # Decoding is the slow part, so several videos share a GPU.
# Ray leaves every GPU visible to a task that asked for none.
NO_GPU = {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}


def map_on_ray(
    work: Callable[[Any], Any], items: Iterable[Any], gpu: bool = False
) -> Iterator[Any]:
    """Like `map`, with every item at work at once as far as the cluster has room.

    Set `gpu` only for work that can use one: Ray starts a new process for each such task.
    """
    if (first := next(items := iter(items), None)) is None:
        return
    connect_ray()

    def on_gpu(item: Any) -> Any:
        use_given_device()
        return work(item)

    if gpu and (ray.cluster_resources().get("GPU") or ask_autoscaler("GPU")):
        task = ray.remote(num_cpus=1, num_gpus=GPU_SHARE)(on_gpu)
    else:
        task = ray.remote(num_cpus=1, runtime_env=NO_GPU)(lambda item: work(item))
    waiting, room = deque[Any](), AHEAD * ray.cluster_resources().get("CPU", 1)
    try:
        for item in chain([first], items):
            waiting.append(task.remote(item))
            if len(waiting) > room:
                yield ray.get(waiting.popleft())
        yield from map(ray.get, waiting)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, CalfnetError):
            raise error.cause from None
        raise

"""Work on videos as Ray tasks, one for each video."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

from calfnet.errors import CalfnetError
from calfnet.services.cluster import connect_ray

GPU_SHARE = 0.25  # Decoding is the slow part, so several videos share a GPU.


def map_on_ray(work: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """Like `map`, with every item at work at once as far as the cluster has room."""
    if not items:
        return
    connect_ray()
    gpus = GPU_SHARE if ray.cluster_resources().get("GPU") else 0
    task = ray.remote(num_cpus=1, num_gpus=gpus)(work)
    waiting = [task.remote(item) for item in items][::-1]
    try:
        while waiting:
            yield ray.get(waiting.pop())
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, CalfnetError):
            raise error.cause from None
        raise

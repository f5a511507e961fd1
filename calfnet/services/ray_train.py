"""A run of Ray Train that leaves checkpoints, retries and clean-up to its caller."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

from ray import train
from ray.train.v2._internal.callbacks.placement_group_callback import (
    PlacementGroupCleanerCallback,
)
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without a dashboard, Train's cleaner fails, and its process outlives the job."""
        callbacks = super()._create_default_callbacks()
        return [each for each in callbacks if not isinstance(each, PlacementGroupCleanerCallback)]


def fit(work: Callable[[], None], workers: int, cpus: int) -> None:
    """Call `work` on each of `workers` GPUs. This takes over the process's Ctrl-C."""
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        _Trainer(
            work,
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
        ).fit()

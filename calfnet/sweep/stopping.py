"""Stopping weak trials early."""

import math
from collections import defaultdict
from typing import Any

from ray.tune.schedulers import ASHAScheduler, FIFOScheduler


class AshaByCost(FIFOScheduler):
    """One ASHA for each half-octave of sp, or the smallest models would always be stopped.

    Trials are compared a quarter and half of the way through, never straight after the cut.
    """

    def __init__(self) -> None:
        super().__init__()
        self.bands: dict[int, ASHAScheduler] = defaultdict(
            lambda: ASHAScheduler("done_share", "score", "max", 0.99, 0.25, reduction_factor=2)
        )

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._band(trial).on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        # Tune flattens a result before a scheduler sees it.
        epoch, score = result.get("calfnet/epoch", 0), result.get("calfnet/val_map50")
        epochs = trial.config["stage"]().training.epochs
        if score is None or not 0 < epoch <= 0.75 * epochs:
            return self.CONTINUE
        standing = {"done_share": epoch / epochs, "score": score}
        return self._band(trial).on_trial_result(tune_controller, trial, standing)

    def _band(self, trial: Any) -> ASHAScheduler:
        return self.bands[round(2 * math.log2(trial.config["stage"]().cut.sp))]

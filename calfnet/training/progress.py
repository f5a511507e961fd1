"""A training run's progress, in words."""

from collections.abc import Mapping
from datetime import timedelta


def epoch_line(latest: Mapping[str, float], epochs: int) -> str:
    """One line from the latest value of each metric."""
    parts = [f"epoch {latest['epoch']:g}/{epochs}"]
    if "val_map50" in latest:
        parts.append(f"validation mAP50 {latest['val_map50']:.3f}")
    if "epoch_seconds" in latest:
        loss = latest["box_loss"] + latest["class_loss"] + latest["dfl_loss"]
        left = timedelta(seconds=round((epochs - latest["epoch"]) * latest["epoch_seconds"]))
        parts += [f"loss {loss:.2f}", f"{left} left"]
    return ", ".join(parts)

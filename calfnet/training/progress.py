"""A training run's progress, in words."""

from collections.abc import Mapping
from datetime import timedelta


def epoch_line(metrics: Mapping[str, float], epochs: int = 0) -> str:
    """What is known of one epoch, in a run of `epochs` if that is known."""
    parts = [f"epoch {metrics['epoch']:g}" + f"/{epochs}" * bool(epochs)]
    if "val_map50" in metrics:
        parts.append(f"validation mAP50 {metrics['val_map50']:.3f}")
    if "cut_fitness" in metrics:
        parts.append(f"a cut from it scores {metrics['cut_fitness']:.3f}")
    if "epoch_seconds" in metrics:
        parts.append(
            f"loss {metrics['box_loss'] + metrics['class_loss'] + metrics['dfl_loss']:.2f}"
        )
        left = timedelta(seconds=round((epochs - metrics["epoch"]) * metrics["epoch_seconds"]))
        parts += [f"{left} left"] * bool(epochs)
    return ", ".join(parts)

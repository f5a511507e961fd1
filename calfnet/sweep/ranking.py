"""What "best" means. Only the validation split has a say."""

from collections.abc import Sequence

from calfnet.sweep.recipe import Margins
from calfnet.sweep.trial import Trial
from calfnet.training.loop import Metrics


def shortfalls(model: Metrics, dense: Metrics, margins: Margins) -> dict[str, float]:
    """By how much each of a model's mAP50 scores misses its margin. A qualifier has none."""
    allowed = {"val_map50": margins.max_drop}
    for name in dense:
        kind, _, part = name.partition("/")
        if kind == "val_map50" and part.startswith("class/"):
            allowed[name] = margins.max_class_drop
        elif kind == "val_images" and dense[name] >= margins.min_slice_images:
            allowed[f"val_map50/{part}"] = margins.max_slice_drop
    misses = {name: dense[name] - margin - model[name] for name, margin in allowed.items()}
    return {name: miss for name, miss in misses.items() if miss > 0}


def best_of(trials: Sequence[Trial], dense: Metrics, margins: Margins) -> Trial | None:
    """The finished trial with the fewest GFLOPs among those that qualify.

    Cuts to the same sp differ in GFLOPs by rounding alone, so accuracy decides among them.
    """
    qualified = [t for t in trials if t.output and not shortfalls(t.metrics, dense, margins)]
    if not qualified:
        return None
    least = min(trial.metrics["gflops"] for trial in qualified)
    return max((t for t in qualified if t.metrics["gflops"] <= 1.01 * least), key=_accuracy)


def front(trials: Sequence[Trial]) -> list[Trial]:
    """The finished trials that no cheaper one matches in accuracy, cheapest first."""
    kept: list[Trial] = []
    for trial in sorted((t for t in trials if t.output), key=lambda t: t.metrics["gflops"]):
        if not kept or _accuracy(trial) > _accuracy(kept[-1]):
            kept.append(trial)
    return kept


def verdict(
    trials: Sequence[Trial], dense: Metrics, margins: Margins, classes: Sequence[str]
) -> str:
    """One plain statement of which model won, or why none did."""
    rule = (
        f"within {100 * margins.max_drop:g} of the dense model's validation mAP50 of"
        f" {100 * dense['val_map50']:.1f} points, with no class more than"
        f" {100 * margins.max_class_drop:g} and no slice more than"
        f" {100 * margins.max_slice_drop:g} behind"
    )
    if best := best_of(trials, dense, margins):
        return f"Best: {best.name}, with the fewest GFLOPs {rule}."
    if not front(trials):
        return "No model qualifies: no pruning trial finished."
    closest = front(trials)[-1]
    misses = shortfalls(closest.metrics, dense, margins)
    name = max(misses, key=misses.__getitem__)
    _, kind, part = [*name.split("/", 2), "", ""][:3]
    where = f"for {classes[int(part)]}" if kind == "class" else f"with {kind} {part}"
    return (
        f"No model qualifies: none is {rule}. The most accurate, {closest.name}, scores"
        f" {100 * closest.metrics[name]:.1f} against {100 * dense[name]:.1f}"
        f" {where if kind else 'overall'}. Try a lower search.sp or more finetune.epochs."
    )


def _accuracy(trial: Trial) -> float:
    return trial.metrics["val_map50"]

"""What "best" means. Only the validation split has a say."""

from collections.abc import Sequence

from calfnet.sweep.recipe import Goal
from calfnet.sweep.trial import Trial
from calfnet.training.loop import Metrics, fitness

# Costs this close count as equal: GFLOPs differ by rounding alone, and times by noise.
TIES = {"gflops": 1.01, "latency_ms": 1.03}


def accuracy(trial: Trial) -> float:
    return fitness(trial.metrics)


def shortfalls(model: Metrics, dense: Metrics, goal: Goal) -> dict[str, float]:
    """By how much each of a model's scores misses its margin. A qualifier has none."""
    allowed = {"val_map50": goal.max_drop, "val_map50_95": 2 * goal.max_drop}
    for name in dense:
        kind, _, part = name.partition("/")
        if kind == "val_map50" and part.startswith("class/"):
            allowed[name] = goal.max_class_drop
        elif kind == "val_images" and dense[name] >= goal.min_slice_images:
            allowed[f"val_map50/{part}"] = goal.max_slice_drop
    misses = {name: dense[name] - margin - model[name] for name, margin in allowed.items()}
    return {name: miss for name, miss in misses.items() if miss > 0}


def ranked(trials: Sequence[Trial], goal: Goal) -> list[Trial]:
    """The finished trials whose cost is known."""
    return [trial for trial in trials if trial.output and goal.cost in trial.metrics]


def affordable(trials: Sequence[Trial], goal: Goal) -> list[Trial]:
    """Those of `ranked` within the latency budget. No cut is planned beyond the GFLOPs'."""
    limit = goal.max_latency_ms or float("inf")
    return [trial for trial in ranked(trials, goal) if trial.metrics.get("latency_ms", 0) <= limit]


def best_of(trials: Sequence[Trial], dense: Metrics, goal: Goal) -> Trial | None:
    """The cheapest finished trial that qualifies, and among equals the most accurate."""
    qualified = [t for t in affordable(trials, goal) if not shortfalls(t.metrics, dense, goal)]
    if not qualified:
        return None
    limit = TIES[goal.cost] * min(trial.metrics[goal.cost] for trial in qualified)
    return max((trial for trial in qualified if trial.metrics[goal.cost] <= limit), key=accuracy)


def front(trials: Sequence[Trial], *costs: str) -> list[Trial]:
    """The finished trials that none matches in accuracy and all `costs`, least accurate first."""
    kept: list[Trial] = []
    for trial in sorted((t for t in trials if t.output), key=accuracy, reverse=True):
        if not any(all(k.metrics[cost] <= trial.metrics[cost] for cost in costs) for k in kept):
            kept.append(trial)
    return kept[::-1]


def verdict(trials: Sequence[Trial], dense: Metrics, goal: Goal, classes: Sequence[str]) -> str:
    """One plain statement of which model won, or why none did."""
    rule = (
        f"within {100 * goal.max_drop:g} of the dense model's validation mAP50 of"
        f" {100 * dense['val_map50']:.1f} points and {200 * goal.max_drop:g} of its"
        f" mAP50-95, with no class more than {100 * goal.max_class_drop:g} and no slice more than"
        f" {100 * goal.max_slice_drop:g} behind"
    )
    if best := best_of(trials, dense, goal):
        merit = "the fastest" if goal.objective == "latency" else "with the fewest GFLOPs"
        return f"Best: {best.name}, {merit} {rule}."
    if not ranked(trials, goal):
        return "No model qualifies: no pruning trial finished."
    if not affordable(trials, goal):
        least = min(trial.metrics["latency_ms"] for trial in ranked(trials, goal))
        return (
            f"No model qualifies: the fastest takes {least:.1f} ms, and the budget is"
            f" {goal.max_latency_ms:g}. Try a higher search.sp, search.drop or search.imgsz."
        )
    closest = max(affordable(trials, goal), key=accuracy)
    misses = shortfalls(closest.metrics, dense, goal)
    name = max(misses, key=misses.__getitem__)
    _, kind, part = [*name.split("/", 2), "", ""][:3]
    where = f"for {classes[int(part)]}" if kind == "class" else f"with {kind} {part}"
    where = {"val_map50": "overall", "val_map50_95": "in mAP50-95"}.get(name, where)
    return (
        f"No model qualifies: none is {rule}. The most accurate, {closest.name}, scores"
        f" {100 * closest.metrics[name]:.1f} against {100 * dense[name]:.1f} {where}."
        " Try a lower search.sp or more finetune.epochs."
    )

"""What "best" means. Only the validation split has a say."""

import math
from collections.abc import Mapping, Sequence

from calfnet.evaluation.margins import in_words
from calfnet.sweep.records import Sweep, Trial

# Costs this close count as equal: GFLOPs differ by rounding alone, and times by noise.
TIES = {"gflops": 1.01, "latency_ms": 1.03, "predicted_ms": 1.03}


def accuracy(trial: Trial) -> float:
    return trial.metrics["val_map50"] + trial.metrics["val_map50_95"]


def shortfall(metrics: Mapping[str, float], sweep: Sweep) -> float:
    """The most by which a model misses a margin. A qualifier's is 0."""
    return max(sweep.goal.shortfalls(metrics, sweep.dense.metrics).values(), default=0)


def affordable(trials: Sequence[Trial], sweep: Sweep, cost: str) -> list[Trial]:
    """The finished trials within the latency budget. No cut is made beyond that of GFLOPs."""
    limit, timed = sweep.goal.max_latency_ms or math.inf, cost != "predicted_ms"
    finished = [trial for trial in trials if trial.weights and cost in trial.metrics]
    return [trial for trial in finished if _milliseconds(trial, timed) <= limit]


def best_of(trials: Sequence[Trial], sweep: Sweep, cost: str) -> Trial | None:
    """The cheapest finished trial that qualifies, and among equals the most accurate."""
    qualified = [t for t in affordable(trials, sweep, cost) if not shortfall(t.metrics, sweep)]
    limit = TIES[cost] * min((trial.metrics[cost] for trial in qualified), default=0)
    return max((t for t in qualified if t.metrics[cost] <= limit), key=accuracy, default=None)


def pareto_front(trials: Sequence[Trial], *costs: str) -> list[Trial]:
    """The finished trials that none matches in accuracy and all `costs`, least accurate first."""
    kept: list[Trial] = []
    for trial in sorted((t for t in trials if t.weights), key=accuracy, reverse=True):
        if not any(all(k.metrics[cost] <= trial.metrics[cost] for cost in costs) for k in kept):
            kept.append(trial)
    return kept[::-1]


def verdict(sweep: Sweep) -> str:
    """One plain statement of which model won, or why none did."""
    dense, finalists, cost = sweep.dense.metrics, sweep.finalists[1:], sweep.cost
    if best := sweep.best:
        ratio = dense[cost] / best.metrics[cost]
        merit = (
            f"has {ratio:.1f} times fewer GFLOPs than"
            if cost == "gflops"
            else f"is {'predicted to be ' * (cost == 'predicted_ms')}{ratio:.1f} times as fast as"
        )
        return (
            f"Best: {best.name}, which {merit} the unpruned model and keeps its accuracy"
            f" (validation {in_words('val_map50', best.metrics, dense)})."
        )
    if not finalists:
        return "No model qualifies: no pruning trial finished within the time and the budgets."
    if not (within := affordable(finalists, sweep, cost)):
        least = min(_milliseconds(trial, cost != "predicted_ms") for trial in finalists)
        return (
            f"No model qualifies: the fastest takes {least:.1f} ms, and the budget is"
            f" {sweep.goal.max_latency_ms:g}. Try a higher search.sp, search.drop or search.imgsz."
        )
    closest = min(within, key=lambda trial: shortfall(trial.metrics, sweep))
    name, *_ = sweep.goal.shortfalls(closest.metrics, dense)
    return (
        f"No model qualifies: none keeps the unpruned model's accuracy. The nearest,"
        f" {closest.name}, has {in_words(name, closest.metrics, dense)}. Try a lower search.sp or"
        " more finetune.epochs."
    )


def _milliseconds(trial: Trial, timed: bool) -> float:
    predicted = trial.metrics.get("predicted_ms", 0)
    return trial.metrics.get("latency_ms", predicted) if timed else predicted

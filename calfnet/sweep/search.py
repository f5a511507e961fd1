"""The search: what Optuna may draw next, what it is told, and when a trial is stopped."""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optuna
from optuna.samplers import BaseSampler, TPESampler
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch

from calfnet.sweep.recipe import FEWEST_TRIALS, TRIALS_A_SLOT, Range, Recipe
from calfnet.sweep.records import Point, Sweep, Trial
from calfnet.sweep.selection import TIES, accuracy, best_of, shortfall
from calfnet.sweep.space import SP_STEP, Space, between, parent_settings
from calfnet.sweep.study import cost_name, objective, open_study

# Those that end at their refit cost little, so this many may be drawn for each that is fine-tuned.
DRAWS_A_TRIAL = 3
PROPOSALS, RANDOM_TRIALS = 10, 2
# With no trial on one side of the edge, it is sought within this factor of sp. A miss is expected
# to shrink by this much as the log of sp falls by 1.
WIDEST_GAP, LOSS_A_LOG_SP = 2.5, 0.05
# Scores are noisy, so sp may go this far past a narrow miss.
PAST_A_MISS = 1.25
# No parent makes up for a miss this far, and no miss shrinks faster than this with the log of sp.
FAR_MISS, STEEPEST_LOSS = 0.05, 0.4
# How often a search with nothing to draw looks whether the cluster has grown.
RECHECK_SECONDS = 5
# A refitted cut with less than this share of the dense accuracy is no better than a new network.
WRECKED = 0.1
# Scores that are this close may differ by chance.
NOISE = 0.01
# Once a full round has given a qualifier, a search that fills less of the cluster draws no more.
# Its last few draws would follow one another, while most of the workers waited.
LEAST_BUSY = 0.75
CANNOT_QUALIFY = "it cannot qualify"


class PruningSearch(OptunaSearch):
    """Draws a trial whenever a worker is free, from all results so far."""

    def __init__(
        self,
        sweep: Sweep,
        space: Space,
        recipe: Recipe,
        slots: Callable[[], int],
        storage: optuna.storages.BaseStorage,
        sampler: BaseSampler | None = None,
    ) -> None:
        self.sweep, self.space, self.recipe, self.slots = sweep, space, recipe, slots
        self.rng, self.names = random.Random(seed := recipe.finetune.seed), dict[str, str]()
        self.gentlest = {name: between(each[0], 0.5, name) for name, each in space.options.items()}
        middle = space.options["sp"][len(space.options["sp"]) // 2]
        self.gentlest["sp"] = between(middle, 0.6, "sp")
        self.opening = [] if sweep.pruned else self._opening_points()
        self.capacity, self.is_ending = slots(), False
        self.looked: tuple[float, list[Any]] = (0, [])
        sampler = sampler or TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
        self.sampler = _Narrowed(sampler, space, self._first_open)
        open_study(sweep, storage)
        super().__init__(
            self._define, "objective", "min", None, self.sampler, sweep.name, storage=storage
        )

    def suggest(self, trial_id: str) -> Any:
        states = [trial.state for trial in self.sweep.trials]
        if self.looked[1] == states and time.monotonic() < self.looked[0] + RECHECK_SECONDS:
            return None
        self.capacity = self.slots()
        running = sum(trial.state == "running" for trial in self.sweep.pruned)
        if running >= self.capacity or not (point := self.open_point()):
            self.looked = time.monotonic(), states
            if running < int(LEAST_BUSY * self.capacity) and len(self.finished) >= self.capacity:
                self.is_ending |= self.narrows and self._has_qualifier()
            return None if running else Searcher.FINISHED
        self.sampler.fallback, self.sampler.is_fixed = point, self.is_fixed
        super().suggest(trial_id)
        point, self.opening = self.sampler.point, self.opening[1:]
        parent = self.sweep.begin(self.space.parent(point), "sparse", parent_settings(point))
        self.names[trial_id] = self.sweep.begin(
            self.space.name(point), "pruned", point, parent.name
        ).name
        return point | {"name": self.names[trial_id], "parent_weights": parent.weights}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        trial, event = self._trial(trial_id), result["event"]
        for scores in (e for e in event.epochs if event.trial == trial.name and "val_map50" in e):
            if scores["epoch"] not in dict(trial.curve):
                value = objective(
                    {**trial.metrics, **scores} if scores["epoch"] else scores, self.sweep
                )
                super().on_trial_result(
                    trial_id, {"objective": value, "training_iteration": int(scores["epoch"])}
                )

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Optuna would take a stopped trial's last score for a final one."""
        trial = self._trial(trial_id)
        value = {"objective": objective(trial.metrics, self.sweep)} if trial.weights else None
        super().on_trial_complete(trial_id, value, error or trial.state == "failed")

    def save(self, checkpoint_path: str) -> None:
        """A sweep resumes from its record in the store, and not from Tune's snapshot."""
        open(checkpoint_path, "wb").close()  # noqa: PTH123

    def __reduce__(self) -> tuple[type, tuple]:
        return str, ()

    def _define(self, trial: Any) -> None:
        """The sampler has chosen the whole point. Optuna records each value as it is asked for."""
        trial.relative_params  # noqa: B018
        for name in self.space.params(self.sampler.point):
            known = vars(self.space.distributions[name])
            if "choices" in known:
                trial.suggest_categorical(name, known["choices"])
            else:
                suggest = (
                    trial.suggest_int if isinstance(known["low"], int) else trial.suggest_float
                )
                suggest(name, known["low"], known["high"], log=known["log"])
        trial.set_user_attr("name", self.space.name(self.sampler.point))

    def _trial(self, trial_id: str) -> Trial:
        return next(trial for trial in self.sweep.trials if trial.name == self.names[trial_id])

    @property
    def limit(self) -> int:
        return self.recipe.search.trials or max(FEWEST_TRIALS, TRIALS_A_SLOT * self.capacity)

    @property
    def narrows(self) -> bool:
        """Not for lists that are run whole."""
        return self.recipe.search.early_stopping and self.space.size > self.limit

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.sweep.pruned if trial.weights]

    def _has_qualifier(self) -> bool:
        return any(not shortfall(trial.metrics, self.sweep) for trial in self.finished)

    def _opening_points(self) -> list[Point]:
        """The most reduced shape, with and without sparsity. Short of time, the gentlest first."""
        options = self.space.options
        reduced = self.gentlest | {name: options[name][-1] for name in ("drop", "activation")}
        boldest = [reduced | {"sr": between(option, 0.5, "sr")} for option in options["sr"][:2]]
        return [*[self.gentlest] * bool(self.recipe.max_minutes), *boldest]

    def open_point(self) -> Point | None:
        """An unfinished trial's point, an opening one, or else one that Optuna may improve on."""
        self.is_fixed = True
        for trial in (trial for trial in self.sweep.pruned if trial.state == "waiting"):
            parent = self.sweep.trial(self.space.parent(trial.settings))
            if not parent or parent.state in ("waiting", "finished"):
                return trial.settings
        trials = self.sweep.pruned
        costly = sum(trial.state == "running" or "box_loss" in trial.metrics for trial in trials)
        # While none qualifies, one worker keeps to the gentlest parent, and the search gets longer.
        is_lost = bool(self.finished) and not self._has_qualifier()
        limit = self.limit * (2 if is_lost and not self.recipe.search.trials else 1)
        if self.is_ending or costly >= limit or len(trials) >= DRAWS_A_TRIAL * self.limit:
            return None
        is_covered = self.space.parent(self.gentlest) in [
            t.parent for t in trials if t.state == "running"
        ]
        safe = [self.gentlest] * (is_lost and len(self.finished) > 1 and not is_covered)
        if point := self._first_open([*self.opening, *safe]):
            return point
        self.is_fixed = False
        return self._first_open(self.space.points(self.rng))

    def _first_open(self, points: Iterable[Point]) -> Point | None:
        """Those that are open in the middle of the gap go before those at its sides."""
        feasible, again = itertools.tee(filter(None, map(self._feasible, points)))
        middle = (each | {"sp": self._near_edge(each, 0.35, 1)} for each in feasible)
        sides = (each | {"sp": self._near_edge(each, 0, PAST_A_MISS)} for each in again)
        return next(filter(self._is_open, itertools.chain(middle, sides)), None)

    def _feasible(self, point: Point) -> Point | None:
        """The nearest point that has a parent and is in reach."""
        if point["method"] != "reconstruction" and "same" in self.space.options["activation"]:
            point = point | {"activation": "same"}  # The papers' methods change no activation.
        near = self._with_parent(point)
        return near and near | {"sp": min(point["sp"], self.space.top_sp(near))}

    def _near_edge(self, point: Point, inset: float, beyond: float) -> float:
        """Its sp, kept to the gap between the trials that qualify and that miss.

        Accuracy falls as sp rises, so that is where the winner is. Trials from the same parent say
        most about it, and else those of the same shape, and else all.
        """
        space, finished = self.space, self.finished
        kin = [trial for trial in finished if space.shape(trial.settings) == space.shape(point)]
        kin = [trial for trial in kin if trial.parent == space.parent(point)] or kin or finished
        misses = {trial.settings["sp"]: shortfall(trial.metrics, self.sweep) for trial in kin}
        if not (misses and self.narrows):
            return point["sp"]
        low = max((sp for sp in misses if not misses[sp]), default=0)
        high = min((sp for sp in misses if sp > low), default=WIDEST_GAP * low)
        low = low or high / min(WIDEST_GAP**3, 1.3 * math.exp(2 * misses[high] / LOSS_A_LOG_SP))
        least, most = (low * (high / low) ** share for share in (inset, 1 - inset))
        return space.nearest_sp(point, min(max(point["sp"], least), most * beyond))

    def _is_open(self, point: Point) -> bool:
        if not point["sp"] or self.sweep.trial(self.space.name(point)):
            return False
        return self.space.size <= self.limit or self._may_win(point)

    def _with_parent(self, point: Point) -> Point | None:
        name, options = self.space.parent(point), self.space.options
        parents = [trial for trial in self.sweep.trials if trial.kind == "sparse"]
        # A parent for each worker, and then a few that Optuna chooses while results come in.
        results = sum(bool(trial.weights) for trial in self.sweep.pruned)
        trained = sum(self.space.trains_parent(parent.settings) for parent in parents)
        has_room = trained < max(2, self.capacity) + min(results, self.limit // 2) // 4
        is_listed = not any(
            isinstance(o, Range) for k in parent_settings(point) for o in options[k]
        )
        known = self.sweep.trial(name)
        if (
            known.state in ("waiting", "finished")
            if known
            else has_room or is_listed or not self.space.trains_parent(point)
        ):
            return point
        finished = {
            t.name: point | parent_settings(t.settings)
            for t in [self.sweep.dense, *parents]
            if t.weights
        }
        ready = [
            p for n, p in finished.items() if self.space.holds(p) and self.space.parent(p) == n
        ]
        return min(ready, key=lambda other: _distance(point, other), default=None)

    def _may_win(self, point: Point) -> bool:
        """Not if it is all but a repeat, no faster than the best, or deeper than a clear miss."""
        space, sweep, cost = self.space, self.sweep, cost_name(self.sweep.goal)
        stops, best = self.recipe.search.early_stopping, best_of(sweep.pruned, sweep, cost)
        for trial in sweep.pruned:
            other, ratio = trial.settings, point["sp"] / trial.settings["sp"]
            if space.shape(other) != space.shape(point):
                continue
            is_slow = _over_budget(trial, sweep) or (
                best and trial.metrics.get(cost, 0) * TIES[cost] >= best.metrics[cost]
            )
            if stops and is_slow and ratio < SP_STEP:
                return False
            is_same = all(other[key] == point[key] for key in point if key != "sp")
            if is_same and 1 / SP_STEP < ratio < SP_STEP:
                return False
            is_miss = _is_clear_miss(trial, sweep) or trial.reason.startswith(CANNOT_QUALIFY)
            if stops and is_same and is_miss and ratio > 1:
                return False
            # A far miss also rules out somewhat gentler cuts, and those after more sparsity.
            miss = shortfall(trial.metrics, sweep) if trial.weights else 0
            is_kin = is_same or (
                miss > FAR_MISS
                and other == point | {k: other[k] for k in ("sp", "sr")}
                and other["sr"] < point["sr"]
            )
            if stops and is_kin and miss > NOISE and math.log(ratio) > -miss / STEEPEST_LOSS:
                return False
        return True


class _Narrowed(BaseSampler):
    """Gives the first of a sampler's proposals that is still open."""

    point: Point
    fallback: Point
    is_fixed = False

    def __init__(self, sampler: BaseSampler, space: Space, first_open: Callable[..., Any]) -> None:
        self.sampler, self.space, self.first_open = sampler, space, first_open

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, Any]:
        return self.space.distributions

    def sample_relative(self, study: Any, trial: Any, search_space: Any) -> dict[str, Any]:
        def proposal(_: int) -> Point:
            draw, open_ = self.sample_independent, search_space.items()
            return self.space.point(
                {n: draw(study, trial, n, d) for n, d in open_ if not d.single()}
            )

        proposals = map(proposal, range(0 if self.is_fixed else PROPOSALS))
        self.point = self.first_open(proposals) or self.fallback
        return self.space.params(self.point)

    def sample_independent(self, study: Any, trial: Any, name: str, distribution: Any) -> Any:
        return self.sampler.sample_independent(study, trial, name, distribution)


def reason_to_stop(trial: Trial, sweep: Sweep, recipe: Recipe) -> str:
    """Why a running trial cannot be the winner, or nothing if it still can."""
    cost = cost_name(sweep.goal)
    if not (recipe.search.early_stopping and trial.curve):
        return ""
    if (epoch := trial.curve[-1][0]) >= recipe.training("finetune", trial.settings).epochs:
        return ""
    if _over_budget(trial, sweep):
        return f"its predicted {trial.metrics['predicted_ms']:.2f} ms is over the budget"
    best, own = best_of(sweep.pruned, sweep, cost), trial.metrics[cost]
    if best and TIES[cost] * best.metrics[cost] < own:
        return f"{best.name} qualifies and is faster"
    is_wrecked = accuracy(trial) < WRECKED * accuracy(sweep.dense) and shortfall(
        trial.metrics, sweep
    )
    if is_wrecked and recipe.search.screens:
        return f"{CANNOT_QUALIFY}: it has under {WRECKED:.0%} of the dense model's accuracy"
    for other in sweep.pruned if epoch or recipe.search.screens else ():
        lead = dict(other.curve).get(epoch, -math.inf) - max(dict(trial.curve).values())
        if lead >= 0 and other.metrics[cost] >= own and _is_clear_miss(other, sweep):
            return f"{CANNOT_QUALIFY}: {other.name} was ahead at epoch {epoch}, and still missed"
        if lead > NOISE and other.metrics[cost] <= own and other.state == "running":
            return f"{other.name} is faster, and was ahead at epoch {epoch}"
    return ""


def _is_clear_miss(trial: Trial, sweep: Sweep) -> bool:
    return bool(trial.weights) and shortfall(trial.metrics, sweep) > NOISE


def _over_budget(trial: Trial, sweep: Sweep) -> bool:
    """By more than a prediction can be wrong."""
    return trial.metrics.get("predicted_ms", 0) > 1.1 * (sweep.goal.max_latency_ms or math.inf)


def _distance(first: Mapping[str, Any], second: Mapping[str, Any]) -> float:
    """Each setting that differs counts 1, and two positive numbers less, by their ratio."""
    pairs = [(value, second[key]) for key, value in first.items() if value != second[key]]
    return sum(1 - min(p) / max(p) if isinstance(p[0], float) else 1 for p in pairs)

"""Optuna's choice of the next candidate to fine-tune."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from calfnet.sweep.ranking import accuracy, best_of, shortfalls
from calfnet.sweep.recipe import Candidate, Goal
from calfnet.sweep.trial import Trial
from calfnet.training.loop import Metrics

# The objective is the log of the speed, less this for each unit that a model misses a margin by.
SHORTFALL_WEIGHT = 50
# Fine-tuning is expected to win back this much of what a screened candidate lacks.
RECOVERABLE = 0.03
RANDOM_TRIALS = 4
DRAWS = 10


class Chooser:
    """Proposes candidates from their screening and the trials so far, and none of them twice.

    The study is rebuilt from those for each proposal, so a resumed sweep has its history.
    """

    def __init__(
        self, screened: Mapping[Candidate, Trial | None], goal: Goal, dense: Metrics, seed: int
    ) -> None:
        """`screened` holds all candidates, each with its timed screening if it had one."""
        self.candidates, self.goal, self.dense, self.seed = sorted(screened), goal, dense, seed
        self.screened = {candidate: trial for candidate, trial in screened.items() if trial}
        # Numbers are searched by their place in order, so that neighbours inform each other.
        columns = zip(Candidate._fields, zip(*self.candidates, strict=True), strict=False)
        self.values: dict[str, list[Any]] = {name: sorted(set(each)) for name, each in columns}
        self.space: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(range(len(values)))
            if isinstance(values[0], str)
            else IntDistribution(0, len(values) - 1)
            for name, values in self.values.items()
        }
        optuna.logging.set_verbosity(optuna.logging.WARNING)

    def proposals(
        self, trials: list[Trial], count: int, make: Callable[[Candidate], Trial]
    ) -> Iterator[Trial]:
        """Yield `trials`, then add and yield new ones, each chosen when it is asked for."""
        yield from list(trials)
        while len(trials) < count and (untried := self._worth_trying(trials)):
            trials.append(make(self._next(trials, untried)))
            yield trials[-1]

    def _worth_trying(self, trials: Sequence[Trial]) -> list[Candidate]:
        """A screened candidate must beat a qualifier's cost, and a failure's screening."""
        tried = {trial.candidate: trial for trial in trials if trial.candidate}
        untried = [candidate for candidate in self.candidates if candidate not in tried]
        if not self.screened:
            return untried
        for candidate, trial in tried.items():
            if not (trial.output and candidate in self.screened):
                continue
            if not (miss := self._miss(trial)):
                untried = [c for c in untried if self._cost(c) < self._cost(candidate)]
            elif miss > self.goal.max_drop:
                floor = accuracy(self.screened[candidate])
                untried = [c for c in untried if accuracy(self.screened[c]) > floor]
        return untried

    def _next(self, trials: Sequence[Trial], untried: Sequence[Candidate]) -> Candidate:
        if not trials:
            # The safest cut comes first, so that a short search has its likeliest qualifier.
            screens = list(self.screened.values())
            safest = best_of(screens, self.dense, self.goal) or max(
                screens, key=accuracy, default=None
            )
            return (safest and safest.candidate) or untried[0]
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIALS, seed=self.seed + len(trials)
        )
        study = optuna.create_study(sampler=sampler, direction="maximize")
        ended = {t.candidate: t for t in trials if t.candidate and t.state != "waiting"}
        study.add_trials(self._as_optuna(*pair) for pair in (self.screened | ended).items())
        for _ in range(DRAWS):
            point = study.ask(self.space).params
            wanted = Candidate(**{name: self.values[name][index] for name, index in point.items()})
            if wanted in untried:
                return wanted
        return min(untried, key=lambda candidate: abs(math.log(candidate.sp / wanted.sp)))

    def _as_optuna(self, candidate: Candidate, trial: Trial) -> optuna.trial.FrozenTrial:
        params = {name: self.values[name].index(each) for name, each in candidate._asdict().items()}
        if not trial.output:
            return create_trial(state=TrialState.PRUNED, params=params, distributions=self.space)
        miss = max(0, self._miss(trial) - RECOVERABLE * (trial.stage.kind == "screened"))
        value = -math.log(self._cost(candidate)) - SHORTFALL_WEIGHT * miss
        return create_trial(value=value, params=params, distributions=self.space)

    def _miss(self, trial: Trial) -> float:
        return max(shortfalls(trial.metrics, self.dense, self.goal).values(), default=0)

    def _cost(self, candidate: Candidate) -> float:
        screen = self.screened.get(candidate)
        return screen.metrics[self.goal.cost] if screen else 1 / candidate.sp

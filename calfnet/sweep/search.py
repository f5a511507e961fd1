"""Optuna's choice of the next candidate."""

import math
from collections.abc import Callable, Iterator, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from calfnet.sweep.ranking import shortfalls
from calfnet.sweep.recipe import Candidate, Margins
from calfnet.sweep.trial import Trial
from calfnet.training.loop import Metrics

# The objective is log(sp), less this for each unit of mAP50 that a model misses a margin by.
SHORTFALL_WEIGHT = 50
RANDOM_TRIALS = 4
DRAWS = 10


class Chooser:
    """Proposes candidates from the trials so far, and never the same one twice.

    The study is rebuilt from those trials for each proposal, so a resumed sweep has its history.
    """

    def __init__(
        self, candidates: Sequence[Candidate], margins: Margins, dense: Metrics, seed: int
    ) -> None:
        self.candidates, self.margins, self.dense, self.seed = candidates, margins, dense, seed
        # sp and sr are searched by their place in order, so that neighbours inform each other.
        self.sp, self.sr, methods = (
            sorted(set(values)) for values in zip(*candidates, strict=True)
        )
        self.space: dict[str, BaseDistribution] = {
            "sp": IntDistribution(0, len(self.sp) - 1),
            "sr": IntDistribution(0, len(self.sr) - 1),
            "method": CategoricalDistribution(methods),
        }
        optuna.logging.set_verbosity(optuna.logging.WARNING)

    def proposals(
        self, trials: list[Trial], count: int, make: Callable[[Candidate], Trial]
    ) -> Iterator[Trial]:
        """Yield `trials`, then add and yield new ones, each chosen when it is asked for."""
        yield from list(trials)
        while len(trials) < count:
            trials.append(make(self._next(trials)))
            yield trials[-1]

    def _next(self, trials: Sequence[Trial]) -> Candidate:
        tried = [trial.candidate for trial in trials]
        if not tried:
            # The gentlest cut comes first, so that a short search has its likeliest qualifier.
            return self.candidates[0]
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIALS, seed=self.seed + len(trials)
        )
        study = optuna.create_study(sampler=sampler, direction="maximize")
        study.add_trials(self._as_optuna(trial) for trial in trials if trial.state != "waiting")
        untried = [candidate for candidate in self.candidates if candidate not in tried]
        for _ in range(DRAWS):
            point = study.ask(self.space).params
            wanted = Candidate(self.sp[point["sp"]], self.sr[point["sr"]], point["method"])
            if wanted in untried:
                return wanted
        return min(untried, key=lambda candidate: abs(math.log(candidate.sp / wanted.sp)))

    def _as_optuna(self, trial: Trial) -> optuna.trial.FrozenTrial:
        assert trial.candidate
        sp, sr, method = trial.candidate
        params = {"sp": self.sp.index(sp), "sr": self.sr.index(sr), "method": method}
        if not trial.output:
            return create_trial(state=TrialState.PRUNED, params=params, distributions=self.space)
        miss = max(shortfalls(trial.metrics, self.dense, self.margins).values(), default=0)
        value = math.log(sp) - SHORTFALL_WEIGHT * miss
        return create_trial(value=value, params=params, distributions=self.space)

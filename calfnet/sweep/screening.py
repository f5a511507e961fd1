"""Sparsity training, and scoring many candidates by their cut and refit alone."""

import statistics
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from calfnet.sweep.plan import Plan
from calfnet.sweep.ranking import accuracy
from calfnet.sweep.recipe import DENSE, Candidate, Parent, Recipe
from calfnet.sweep.trial import Trial
from calfnet.sweep.workshop import Workshop

# Longer sparsity training is tried for as long as it adds this much to `accuracy`.
LEAST_GAIN = 0.003
# Below this share of the dense model's accuracy, deeper cuts of the same kind are not tried.
HOPELESS = 0.5


class Screening:
    """The parents of a sweep's candidates, and each candidate's score with no gradient step."""

    def __init__(self, shop: Workshop, recipe: Recipe, plan: Plan, dense: Trial) -> None:
        self.shop, self.recipe, self.plan, self.dense = shop, recipe, plan, dense
        self.parents: dict[Parent, Trial] = {}
        """For each, the length of training that screened best."""
        self.screened: dict[Candidate, Trial] = {}
        self.trials: list[Trial] = []

    def grow(self, parents: Collection[Parent]) -> None:
        """Train and screen `parents`, ever longer for as long as their penalty helps."""
        for epochs in self.recipe.sparse_lengths:
            trained = {parent: self._parent(parent, epochs) for parent in sorted(parents)}
            new = [trial for trial in trained.values() if trial is not self.dense]
            self.shop.run(new, len(new))
            self.trials += new
            trained = {parent: trial for parent, trial in trained.items() if trial.output}
            screened = self._screen(trained, epochs) if self.recipe.search.screens else {}

            helped = [each for each, trial in trained.items() if self._keep(each, trial, screened)]
            parents = [parent for parent in helped if parent.sr]

    def _keep(self, parent: Parent, trial: Trial, screened: Mapping[Candidate, Trial]) -> bool:
        """Keep a parent unless a shorter run did better, and say whether its epochs helped.

        Its first run is compared with the parent that has no penalty, which `grow` keeps first.
        """
        own = {c: each for c, each in screened.items() if c.parent == parent}
        is_first = parent not in self.parents
        before = {c: self.screened.get(c._replace(sr=0) if is_first else c) for c in own}
        gains = [accuracy(own[c]) - accuracy(earlier) for c, earlier in before.items() if earlier]
        gain = statistics.fmean(gains or [LEAST_GAIN])
        if is_first or gain > 0:
            self.parents[parent] = trial
            self.screened = {c: t for c, t in self.screened.items() if c.parent != parent} | own
        return gain >= LEAST_GAIN

    def _parent(self, parent: Parent, epochs: int) -> Trial:
        if parent == DENSE:
            return self.dense
        stage = self.dense.next_stage(
            replace(self.recipe.sparse, epochs=epochs), **parent._asdict()
        )
        return Trial(name=parent.name + self._suffix(epochs), stage=stage)

    def _suffix(self, epochs: int) -> str:
        return f"-e{epochs}" * (epochs > self.recipe.sparse_lengths[0])

    def _screen(self, parents: Mapping[Parent, Trial], epochs: int) -> dict[Candidate, Trial]:
        # In this order, a worker's next cut has the parent that it has already calibrated.
        candidates = sorted((c for c in self.plan if c.parent in parents), key=lambda c: c[::-1])
        trials: dict[Candidate, Trial] = {}

        def draws() -> Iterator[Trial]:
            floor = HOPELESS * accuracy(self.dense)
            for candidate in candidates:
                gentler = (t for c, t in trials.items() if c[1:] == candidate[1:] and t.output)
                if all(accuracy(trial) >= floor for trial in gentler):
                    stage = parents[candidate.parent].next_stage(
                        self.recipe.finetune, cut=self.plan[candidate]
                    )
                    name = f"screen-{candidate.name}{self._suffix(epochs)}"
                    trials[candidate] = Trial(name=name, stage=stage.screen(), candidate=candidate)
                    yield trials[candidate]

        self.shop.run(draws(), len(candidates))
        self.trials += trials.values()
        return {candidate: trial for candidate, trial in trials.items() if trial.output}

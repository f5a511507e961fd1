"""The sweep: dense training, sparsity training, screening, fine-tuning, and the finalists."""

import time
from collections.abc import Mapping
from dataclasses import asdict, replace

from calfnet.data.dataset import Dataset
from calfnet.errors import CalfnetError
from calfnet.models.architectures import is_architecture
from calfnet.models.weights import weights_digest
from calfnet.store.starting import starting_model
from calfnet.sweep.finalists import conclude
from calfnet.sweep.plan import Plan, plan_cuts
from calfnet.sweep.recipe import DENSE, Candidate, Parent, Recipe
from calfnet.sweep.resources import packed
from calfnet.sweep.result import Sweep
from calfnet.sweep.screening import Screening
from calfnet.sweep.search import Chooser
from calfnet.sweep.stages import Stage
from calfnet.sweep.timing import shortlist
from calfnet.sweep.trial import Trial
from calfnet.sweep.workshop import Workshop, dataset_of, open_workshop


def run_sweep(recipe: Recipe) -> Sweep:
    """Run a recipe, or go on with it: no stage that the store holds is computed again."""
    began, dataset = time.monotonic(), dataset_of(recipe)
    start = starting_model(
        recipe.model, recipe.weights, dataset.classes, recipe.imgsz, recipe.dense.seed
    )
    plan = plan_cuts(start, recipe.search, recipe.best)
    if not is_architecture(recipe.model):
        recipe = replace(recipe, dense=replace(recipe.dense, epochs=0))
    settings = {
        key: asdict(recipe)[key] for key in ("dense", "sparse", "finetune", "search", "best")
    }
    origin = {"model": start.architecture, "imgsz": start.imgsz, "start": weights_digest(start)}
    shop = open_workshop("sweep", recipe, dataset, origin | settings)

    with shop.journal.closing():
        first = Stage(dataset=dataset.version, parent=shop.shelf.add(start), training=recipe.dense)
        dense = _train_dense(shop, first, recipe, plan)
        screening, tuned = Screening(shop, recipe, plan, dense), list[Trial]()
        shop.deadline = began + 60 * recipe.max_minutes if recipe.max_minutes else None
        for parents, count in _rounds(recipe, plan):
            screening.grow(parents)
            _finetune(shop, screening, tuned, count, dataset)
        if not (screening.screened or tuned or shop.deadline):
            raise CalfnetError(f"no candidate could be cut: {screening.trials[0].reason}")
        return conclude([dense, *screening.trials, *tuned], recipe.best, dataset, shop.journal)


def _train_dense(shop: Workshop, stage: Stage, recipe: Recipe, plan: Plan) -> Trial:
    dense = Trial(name="dense", stage=stage)
    shop.run([dense], 1)
    if not dense.output:
        raise CalfnetError(f"dense training failed: {dense.reason}")
    gentlest = dense.next_stage(recipe.finetune, cut=plan[min(plan)])
    shop.cluster = packed(shop.cluster, gentlest, shop.shelf.store)
    return dense


def _rounds(recipe: Recipe, plan: Plan) -> list[tuple[set[Parent], int]]:
    """Parents, and the fine-tunes so far. Short of time, what needs no training goes first."""
    parents, count = {candidate.parent for candidate in plan}, recipe.search.trials
    if recipe.max_minutes and parents > {DENSE}:
        return [({DENSE}, max(1, count // 4)), (parents - {DENSE}, count)]
    return [(parents, count)]


def _finetune(
    shop: Workshop, screening: Screening, trials: list[Trial], count: int, dataset: Dataset
) -> None:
    """Add to `trials` until there are `count`, or no candidate is left that could win."""
    recipe, journal = screening.recipe, shop.journal
    reachable = [candidate for candidate in screening.plan if candidate.parent in screening.parents]
    options: Mapping[Candidate, Trial | None] = dict.fromkeys(reachable)
    if recipe.search.screens:
        options = shortlist(screening.screened, recipe.best, dataset, journal)

    def trial_of(candidate: Candidate) -> Trial:
        parent = screening.parents[candidate.parent]
        stage = parent.next_stage(recipe.finetune, cut=screening.plan[candidate])
        return journal.recall(Trial(name=candidate.name, stage=stage, candidate=candidate))

    if options and (recipe.finetune.epochs or not recipe.search.screens):
        earlier = [c for c in journal.earlier_candidates() if c in options]
        earlier = [c for c in earlier if all(trial.candidate != c for trial in trials)]
        trials += map(trial_of, earlier[: max(0, count - len(trials))])
        chooser = Chooser(options, recipe.best, screening.dense.metrics, recipe.finetune.seed)
        proposals = chooser.proposals(trials, count, trial_of)
        shop.run(proposals, min(count, len(options)), recipe.search.early_stopping)
    for trial in trials:
        screen = screening.screened.get(trial.candidate) if trial.candidate else None
        if trial.output and screen and "latency_ms" in screen.metrics:
            journal.log_final(trial, {"latency_ms": screen.metrics["latency_ms"]})

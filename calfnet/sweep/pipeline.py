"""The sweep: dense training, sparsity training, pruning and fine-tuning, and the finalists."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from calfnet.errors import CalfnetError
from calfnet.models.architectures import is_architecture
from calfnet.models.weights import weights_digest
from calfnet.pruning.prune import Pruner
from calfnet.store.starting import starting_model
from calfnet.sweep.finalists import measure_finalists
from calfnet.sweep.ranking import best_of, front, verdict
from calfnet.sweep.recipe import Candidate, Parent, Recipe
from calfnet.sweep.report import report_page
from calfnet.sweep.resources import packed
from calfnet.sweep.search import Chooser
from calfnet.sweep.stages import Stage
from calfnet.sweep.trial import Trial
from calfnet.sweep.workshop import Workshop, dataset_of, open_workshop


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A sweep that has ended."""

    name: str
    run_id: str
    url: str | None
    synthetic: bool
    trials: list[Trial]
    best: Trial | None
    weights: Path | None
    """The best model's file on this machine."""
    verdict: str


def run_sweep(recipe: Recipe) -> Sweep:
    """Run a recipe, or go on with it: no stage that the store holds is computed again."""
    dataset = dataset_of(recipe)
    start = starting_model(
        recipe.model, recipe.weights, dataset.classes, recipe.imgsz, recipe.dense.seed
    )
    Pruner(start).check(recipe.search.cut(recipe.search.candidates()[-1]))
    if not is_architecture(recipe.model):
        recipe = replace(recipe, dense=replace(recipe.dense, epochs=0))
    settings = {
        key: asdict(recipe)[key] for key in ("dense", "sparse", "finetune", "search", "best")
    }
    origin = {"model": start.architecture, "imgsz": start.imgsz, "start": weights_digest(start)}
    shop = open_workshop("sweep", recipe, dataset, origin | settings)

    with shop.journal.closing():
        first = Stage(dataset=dataset.version, parent=shop.shelf.add(start), training=recipe.dense)
        dense = _train_dense(shop, first, recipe)
        sparse = _train_sparse(shop, dense, recipe)
        pruned = _prune_and_finetune(shop, dense, sparse, recipe)

        trials = [dense, *sparse.values(), *pruned]
        best = best_of(pruned, dense.metrics, recipe.best)
        statement = verdict(pruned, dense.metrics, recipe.best, dataset.classes)
        finalists = [dense, *front(pruned), *filter(None, [best])]
        measure_finalists(finalists, dataset, shop.shelf, shop.journal)
        shop.journal.attach(
            "report.html", report_page(shop.name, trials, recipe.best, dataset, shop.shelf)
        )
        shop.journal.conclude(dense, best, statement)
    return Sweep(
        name=shop.name,
        run_id=shop.journal.run.id,
        url=shop.url,
        synthetic=dataset.synthetic,
        trials=trials,
        best=best,
        weights=shop.shelf.path(best.weights) if best else None,
        verdict=statement,
    )


def _train_dense(shop: Workshop, stage: Stage, recipe: Recipe) -> Trial:
    dense = Trial(name="dense", stage=stage)
    shop.run([dense], 1)
    if not dense.output:
        raise CalfnetError(f"dense training failed: {dense.reason}")
    cut = recipe.search.cut(recipe.search.candidates()[0])
    shop.cluster = packed(
        shop.cluster, dense.next_stage(recipe.finetune, cut=cut), shop.shelf.store
    )
    return dense


def _train_sparse(shop: Workshop, dense: Trial, recipe: Recipe) -> dict[Parent, Trial]:
    sparse = {
        parent: Trial(name=parent.name, stage=dense.next_stage(recipe.sparse, **parent._asdict()))
        for parent in recipe.search.sparse_parents()
    }
    shop.run(sparse.values(), len(sparse))
    return sparse


def _prune_and_finetune(
    shop: Workshop, dense: Trial, sparse: dict[Parent, Trial], recipe: Recipe
) -> list[Trial]:
    search, parents = recipe.search, {Parent(0, False): dense, **sparse}
    candidates = [each for each in search.candidates() if parents[each.parent].output]
    if not candidates:
        raise CalfnetError(f"all sparsity training failed: {next(iter(sparse.values())).reason}")

    def trial_of(candidate: Candidate) -> Trial:
        stage = parents[candidate.parent].next_stage(recipe.finetune, cut=search.cut(candidate))
        return shop.journal.recall(Trial(name=candidate.name, stage=stage, candidate=candidate))

    trials = [trial_of(each) for each in shop.journal.earlier_candidates() if each in candidates]
    count = min(search.trials, len(candidates))
    chooser = Chooser(candidates, recipe.best, dense.metrics, recipe.finetune.seed)
    shop.run(chooser.proposals(trials, count, trial_of), count, search.early_stopping)
    return trials

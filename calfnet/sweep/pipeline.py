"""The sweep: dense training, sparsity training, pruning and fine-tuning, and the finalists."""

import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from calfnet.data.dataset import Dataset
from calfnet.data.pen_dataset import pen_dataset
from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.models.architectures import is_architecture
from calfnet.models.detector import Detector
from calfnet.progress import say
from calfnet.pruning.prune import Pruner
from calfnet.services.cluster import connect_ray
from calfnet.store.datasets import import_dataset, resolve_dataset
from calfnet.store.objects import open_store
from calfnet.store.starting import starting_model
from calfnet.store.tracking import connect_tracking
from calfnet.sweep.finalists import measure_finalists
from calfnet.sweep.journal import Journal
from calfnet.sweep.ranking import best_of, front, verdict
from calfnet.sweep.recipe import DEMO_DATA, Candidate, Parent, Recipe
from calfnet.sweep.resources import Cluster, checked_cluster, packed
from calfnet.sweep.search import Chooser
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.stages import STAGE_VERSION, Stage, digest_of
from calfnet.sweep.trial import Trial
from calfnet.sweep.tuning import run_trials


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
    dataset, start = _inputs(recipe)
    store, tracker = open_store(), connect_tracking()
    store.check()
    connect_ray()
    cluster = checked_cluster(recipe.resources, store, tracker)

    shelf = Shelf(store)
    training = recipe.dense if is_architecture(recipe.model) else replace(recipe.dense, epochs=0)
    first = Stage(
        dataset=import_dataset(store, dataset), parent=shelf.add(start), training=training
    )
    settings = {key: asdict(recipe)[key] for key in ("sparse", "finetune", "search", "best")}
    task = _task(recipe)
    key = digest_of([STAGE_VERSION, recipe.name, task, first.key, settings])
    name = recipe.name or f"{task}{'-synthetic' * dataset.synthetic}-{key[:6]}"
    origin = {"model": start.architecture, "imgsz": start.imgsz, "dataset": first.dataset}
    tags = {
        "calfnet.task": f"calfnet-{task}",
        "calfnet.dataset": first.dataset,
        "calfnet.synthetic": dataset.synthetic,
        "calfnet.classes": ", ".join(f"{i} {label}" for i, label in enumerate(dataset.classes)),
    }
    params = {**origin, "dense": asdict(training), **settings, "max_drop": recipe.best.max_drop}
    journal = Journal(tracker, shelf, key, name, params, tags)
    url = tracker.run_url(journal.run)
    say(f"Sweep {name}: objects in {store.uri}, runs in {url or tracker.uri}")

    with journal.closing():
        dense, sparse, pruned = _search(recipe, first, cluster, shelf, journal)
        best = best_of(pruned, dense.metrics, recipe.best)
        statement = verdict(pruned, dense.metrics, recipe.best, dataset.classes)
        measure_finalists([dense, *front(pruned), *filter(None, [best])], dataset, shelf, journal)
        journal.conclude(dense, best, statement)
    return Sweep(
        name=name,
        run_id=journal.run.id,
        url=url,
        synthetic=dataset.synthetic,
        trials=[dense, *sparse, *pruned],
        best=best,
        weights=shelf.path(best.weights) if best else None,
        verdict=statement,
    )


def _search(
    recipe: Recipe, first: Stage, cluster: Cluster, shelf: Shelf, journal: Journal
) -> tuple[Trial, list[Trial], list[Trial]]:
    """The paper's three stages, in order."""
    search, store = recipe.search, shelf.store

    dense = Trial(name="dense", stage=first)
    run_trials([dense], 1, cluster, store, journal)
    if not dense.output:
        raise CalfnetError(f"dense training failed: {dense.reason}")
    after = replace(first, parent=dense.weights)
    cluster = packed(cluster, after, search.cut(search.candidates()[0]), store)

    sparse = {
        parent: Trial(
            name=parent.name, stage=replace(after, training=recipe.sparse, **parent._asdict())
        )
        for parent in search.sparse_parents()
    }
    run_trials(sparse.values(), len(sparse), cluster, store, journal)

    parents = {Parent(0, False): dense, **sparse}
    candidates = [each for each in search.candidates() if parents[each.parent].output]
    if not candidates:
        raise CalfnetError(f"all sparsity training failed: {next(iter(sparse.values())).reason}")

    def trial_of(candidate: Candidate) -> Trial:
        parent, cut = parents[candidate.parent].weights, search.cut(candidate)
        stage = replace(first, parent=parent, training=recipe.finetune, cut=cut)
        return journal.recall(Trial(name=candidate.name, stage=stage, candidate=candidate))

    pruned = [trial_of(each) for each in journal.earlier_candidates() if each in candidates]
    count = min(search.trials, len(candidates))
    chooser = Chooser(candidates, recipe.best, dense.metrics, recipe.finetune.seed)
    proposals = chooser.proposals(pruned, count, trial_of)
    run_trials(proposals, count, cluster, store, journal, search.early_stopping)
    return dense, list(sparse.values()), pruned


def _inputs(recipe: Recipe) -> tuple[Dataset, Detector]:
    """The data and the model to start from, once it is clear that they can be pruned as asked."""
    if recipe.data == DEMO_DATA:
        dataset = pen_dataset(home() / "cache" / "synthetic-pen")
    else:
        dataset = resolve_dataset(recipe.data or "")
    start = starting_model(
        recipe.model, recipe.weights, dataset.classes, recipe.imgsz, recipe.dense.seed
    )
    Pruner(start).check(recipe.search.cut(recipe.search.candidates()[-1]))
    return dataset, start


def _task(recipe: Recipe) -> str:
    """What follows `calfnet-` in the registered name."""
    if recipe.task or recipe.data == DEMO_DATA:
        return recipe.task or "demo"
    path = Path(recipe.data or "").absolute()
    name = path.parent.name if path.name in ("data.yaml", "data.yml") else path.resolve().stem
    name = re.sub(r"[^\w.-]+", "-", name).strip("-")
    return name if name not in ("", "demo") else f"{name}data"

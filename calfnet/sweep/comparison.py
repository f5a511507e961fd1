"""Architectures and pruning methods side by side, over several seeds, as in the papers' tables."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from calfnet.data.dataset import Dataset, Split
from calfnet.deploy.comparison import Row, measure, measure_file, write_comparison
from calfnet.errors import CalfnetError
from calfnet.models.architectures import is_architecture
from calfnet.models.detector import Detector
from calfnet.models.weights import weights_digest
from calfnet.pruning.prune import Pruner
from calfnet.store.registry import resolve_model
from calfnet.store.starting import starting_model
from calfnet.sweep.journal import attaching
from calfnet.sweep.recipe import Candidate, Recipe
from calfnet.sweep.stages import Stage
from calfnet.sweep.trial import Trial
from calfnet.sweep.workshop import Workshop, open_workshop


def run_comparison(recipe: Recipe, dataset: Dataset, split: Split) -> list[Row]:
    """Score the files among the recipe's models as they are, and train the rest on Ray."""
    plan, samples = recipe.compare, dataset.split(split)
    if not samples:
        raise CalfnetError(f"the data has no {split} split.")
    candidates = [Candidate(plan.sp, plan.sr, method) for method in dict.fromkeys(plan.methods)]
    models = list(dict.fromkeys([*plan.models, *[recipe.model] * bool(candidates)]))
    trained = [m for m in models if is_architecture(m) or (candidates and m == recipe.model)]
    rows = {
        model: Row(model, [measure_file(resolve_model(model), dataset, samples)])
        for model in models
        if model not in trained
    }
    if not trained:
        return list(rows.values())

    def start(model: str, seed: int) -> Detector:
        weights = recipe.weights if model == recipe.model else None
        return starting_model(model, weights, dataset.classes, recipe.imgsz, seed)

    origins = [weights_digest(start(model, 0)) for model in trained]
    for candidate in candidates[:1]:
        Pruner(start(recipe.model, 0)).check(recipe.search.cut(candidate))
    settings = {
        key: asdict(recipe)[key] for key in ("dense", "sparse", "finetune", "search", "compare")
    }
    shop = open_workshop(
        "comparison", recipe, dataset, {**settings, "start": origins, "split": split}
    )

    def dense_trial(model: str, seed: int) -> Trial:
        epochs = recipe.dense.epochs * is_architecture(model)
        training = replace(recipe.dense, seed=seed, epochs=epochs)
        stage = Stage(
            dataset=dataset.version, parent=shop.shelf.add(start(model, seed)), training=training
        )
        return Trial(name=f"{Path(model).name}-seed{seed}", stage=stage)

    with shop.journal.closing():
        runs = {
            model: [dense_trial(model, seed) for seed in range(plan.seeds)] for model in trained
        }
        shop.run([trial for trials in runs.values() for trial in trials], len(runs) * plan.seeds)
        runs |= _pruned(shop, recipe, runs.get(recipe.model, []), candidates)
        for name, trials in runs.items():
            rows[name] = Row(name, [], next((t.reason for t in trials if not t.output), ""))
            for trial in (trial for trial in trials if trial.output):
                measured = measure(shop.shelf.detector(trial.weights), dataset, samples)
                shop.journal.log_final(trial, {f"compared_{k}": v for k, v in measured.items()})
                rows[name].runs.append(measured)
        table = [rows[name] for name in [*models, *(candidate.name for candidate in candidates)]]
        with attaching(shop.journal.run) as folder:
            write_comparison(folder / "comparison", table, split, dataset.synthetic)
    return table


def _pruned(
    shop: Workshop, recipe: Recipe, dense: Sequence[Trial], candidates: Sequence[Candidate]
) -> dict[str, list[Trial]]:
    """Each seed's dense model is the ancestor of that seed's run of every method."""
    seeds = {trial.stage.training.seed: trial for trial in dense if trial.output}
    first = replace(recipe.sparse, epochs=recipe.sparse_lengths[0])
    sparse = {
        (parent, seed): Trial(
            name=f"{parent.name}-seed{seed}",
            stage=trial.next_stage(replace(first, seed=seed), **parent._asdict()),
        )
        for parent in sorted({candidate.parent for candidate in candidates if candidate.sr})
        for seed, trial in seeds.items()
    }
    shop.run(sparse.values(), len(sparse))

    def trial_of(candidate: Candidate, seed: int) -> Trial:
        parent = sparse.get((candidate.parent, seed), seeds[seed])
        if not parent.output:
            return parent
        training, cut = replace(recipe.finetune, seed=seed), recipe.search.cut(candidate)
        stage = parent.next_stage(training, cut=cut)
        return Trial(name=f"{candidate.name}-seed{seed}", stage=stage, candidate=candidate)

    runs = {each.name: [trial_of(each, seed) for seed in seeds] for each in candidates}
    shop.run([trial for trials in runs.values() for trial in trials], len(runs) * len(seeds))
    return runs

"""Architectures and pruning methods side by side, over several seeds, as in the papers' tables."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from calfnet.data.dataset import Dataset, Split
from calfnet.deploy.comparison import Row, measure, measure_file, write_comparison
from calfnet.errors import CalfnetError
from calfnet.models.architectures import is_architecture
from calfnet.models.detector import Detector
from calfnet.models.weights import load_detector, weights_digest, weights_file
from calfnet.pruning.charts import channels_chart, scales_chart
from calfnet.pruning.prune import Pruner
from calfnet.store.registry import resolve_model
from calfnet.store.starting import starting_model
from calfnet.sweep.opening import open_sweep
from calfnet.sweep.recipe import Recipe
from calfnet.sweep.records import Point, Progress, Trial
from calfnet.sweep.run_logger import attaching
from calfnet.sweep.runner import run_trials
from calfnet.sweep.space import is_grouped
from calfnet.sweep.stages import Context, Report, Stage, dense_trial, run_stage
from calfnet.training.sparsity import scale_histogram

NONE = Trial(name="", kind="", reason="its parent failed")
Runs = dict[tuple[str, int], Point]
"""For each row's name and seed, the settings of its trial."""


def plan_comparison(recipe: Recipe) -> tuple[Runs, Runs, Runs]:
    """The dense, sparsity and pruning trials. The last two name the row that they start from."""
    plan, seeds = recipe.compare, range(recipe.compare.seeds)
    if searched := list(recipe.search.settings):
        raise CalfnetError(f"a comparison searches nothing, so {searched[0]} takes one value.")
    models = [*filter(is_architecture, plan.models), *[recipe.model] * bool(plan.methods)]
    dense: Runs = {
        (model, seed): {
            "dense.seed": seed,
            "dense.epochs": recipe.dense.epochs * is_architecture(model),
        }
        for model, seed in product(models, seeds)
    }
    sparse: Runs = {}
    pruned: Runs = {}

    def parent(sr: float, grouped: bool, seed: int) -> str:
        if not sr:
            return recipe.model
        name = f"sparse-sr{sr:g}" + "-grouped" * grouped
        sparse[name, seed] = {"sr": sr, "grouped": grouped, "seed": seed, "from": recipe.model}
        return name

    for sp, method, seed in product(plan.sp, plan.methods, seeds):
        point = {"sp": sp, "sr": plan.sr, "method": method, "seed": seed}
        start = parent(plan.sr, is_grouped(point), seed)
        pruned[f"{method}-sp{sp:g}-sr{plan.sr:g}", seed] = point | {"from": start}
    for sr in plan.chart_sr if plan.methods else ():
        parent(sr, False, 0)
    return dense, sparse, pruned


def run_comparison(recipe: Recipe, dataset: Dataset, split: Split) -> list[Row]:
    """Score the files among the recipe's models as they are, and train the rest on Ray."""
    plan, (dense, sparse, pruned) = recipe.compare, plan_comparison(recipe)
    starts = {
        (model, seed): starting_model(
            model,
            recipe.weights if model == recipe.model else None,
            dataset.classes,
            recipe.imgsz,
            seed,
        )
        for model, seed in dense
    }
    if not (samples := dataset.split(split)):
        raise CalfnetError(f"the data has no {split} split.")
    rows = {
        name: Row(name, [measure_file(resolve_model(name), dataset, samples)])
        for name in plan.models
        if (name, 0) not in dense
    }
    if not dense:
        return list(rows.values())
    for method in plan.methods[:1]:
        Pruner(starts[recipe.model, 0]).check(recipe.search.cut(max(plan.sp), method))
    origin = {"start": list(map(weights_digest, starts.values())), "split": split}
    logger, cluster = open_sweep("comparison", recipe, dataset, origin)
    cache, trials = logger.cache, dict[tuple[str, int], Trial]()
    context = Context(cache=cache, dataset=logger.sweep.dataset, recipe=recipe)

    def run(work: Callable[..., None], kind: str, runs: Runs, first: Mapping = {}) -> None:
        waiting = []
        for (row, seed), point in runs.items():
            if start := first.get((row, seed)) or trials.get((point["from"], seed), NONE).weights:
                name = f"{Path(row).name}-seed{seed}"
                trials[row, seed] = trial = logger.sweep.begin(name, kind, point)
                waiting += [point | {"name": name, "start": start}] * (not trial.weights)
        run_trials(partial(work, context), waiting, cluster.share(len(waiting) or 1), logger)

    def model_of(trial: Trial) -> Detector:
        return load_detector(cache.weights(trial.weights))

    with logger.closing():
        first = {key: cache.add_weights(weights_file(start)) for key, start in starts.items()}
        logger.sweep.starts = list(first.values())
        run(dense_trial, "dense", dense, first)
        run(_sparsity_trial, "sparse", sparse)
        run(_method_trial, "pruned", pruned)
        logger.wait()
        for (name, seed), point in (dense | pruned).items():
            trial = trials.get((name, seed)) or trials.get((point["from"], seed), NONE)
            row = rows.setdefault(name, Row(name, []))
            if (name, seed) in trials and trial.weights:
                row.runs.append(measured := measure(model_of(trial), dataset, samples))
                logger.log_final(
                    trial, {f"compared_{k}": v for k, v in measured.items() if "/" not in k}
                )
                logger.run_of(trial).finish()
            else:
                rows[name] = row._replace(failure=trial.reason)
        table = [rows[name] for name in dict.fromkeys([*plan.models, *rows])]
        charted = {n: model_of(t) for (n, seed), t in trials.items() if not seed and t.weights}
        if pruned and recipe.model in charted:
            charts = _charts(charted, recipe.model, sparse, pruned)
            table = [r._replace(charts=charts) if r.name == recipe.model else r for r in table]
        with attaching(logger.run) as folder:
            write_comparison(folder / "comparison", table, split, dataset.synthetic)
    return table


def _charts(models: dict[str, Detector], dense: str, sparse: Runs, pruned: Runs) -> dict[str, Any]:
    rates = {dense: 0} | {name: p["sr"] for (name, _), p in sparse.items() if not p["grouped"]}
    names = sorted(rates.keys() & models.keys(), key=rates.__getitem__)
    scales = {f"sr {rates[name]:g}": scale_histogram(models[name].network) for name in names}
    cuts = {name: models[name] for name, _ in pruned if name in models}
    return {"scales": scales_chart(scales), "channels": channels_chart(models[dense], cuts)}


def _sparsity_trial(context: Context, config: Point, report: Report) -> None:
    recipe, name = context.recipe, config["name"]
    training = replace(recipe.sparse, epochs=recipe.sparse_lengths(config)[0], seed=config["seed"])
    own = {"training": training, "sr": config["sr"], "grouped": config["grouped"]}
    stage = Stage(dataset=context.dataset, parent=config["start"], **own)
    report(Progress(trial=name, output=run_stage(stage, context, name, report)))


def _method_trial(context: Context, config: Point, report: Report) -> None:
    recipe, name, seed = context.recipe, config["name"], config["seed"]
    stage, cut = (
        partial(Stage, dataset=context.dataset),
        recipe.search.cut(config["sp"], config["method"]),
    )
    made = run_stage(stage(parent=config["start"], cut=cut, seed=seed), context, name, report)
    tuning = stage(
        parent=made.weights, training=replace(recipe.finetune, seed=seed), fine_tunes=True
    )
    report(Progress(trial=name, output=run_stage(tuning, context, name, report)))

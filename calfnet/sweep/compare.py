"""Architectures and pruning methods side by side, over several seeds, as in the papers' tables."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from calfnet.data.dataset import Dataset, Split
from calfnet.deploy.comparison import Row, measure, measure_file, write_comparison
from calfnet.errors import CalfnetError
from calfnet.models.architectures import is_architecture
from calfnet.models.weights import load_detector, weights_digest, weights_file
from calfnet.pruning.prune import Pruner
from calfnet.store.registry import resolve_model
from calfnet.store.starting import starting_model
from calfnet.sweep.opening import open_sweep
from calfnet.sweep.recipe import Recipe
from calfnet.sweep.records import Event, Point, Trial
from calfnet.sweep.run_logger import attaching
from calfnet.sweep.runner import run_trials
from calfnet.sweep.space import is_grouped
from calfnet.sweep.stages import Context, Report, Stage, dense_trial, run_stage


def run_comparison(recipe: Recipe, dataset: Dataset, split: Split) -> list[Row]:
    """Score the files among the recipe's models as they are, and train the rest on Ray."""
    plan, methods = recipe.compare, list(dict.fromkeys(recipe.compare.methods))
    if searched := list(recipe.search.settings):
        raise CalfnetError(f"a comparison searches nothing, so {searched[0]} takes one value.")
    models = list(dict.fromkeys([*plan.models, *[recipe.model] * bool(methods)]))
    trained = [m for m in models if is_architecture(m) or (methods and m == recipe.model)]
    files = {model: resolve_model(model) for model in models if model not in trained}
    starts = {
        (model, seed): starting_model(
            model,
            recipe.weights if model == recipe.model else None,
            dataset.classes,
            recipe.imgsz,
            seed,
        )
        for model in trained
        for seed in range(plan.seeds)
    }
    if not (samples := dataset.split(split)):
        raise CalfnetError(f"the data has no {split} split.")
    rows = {name: Row(name, [measure_file(path, dataset, samples)]) for name, path in files.items()}
    if not trained:
        return list(rows.values())
    for method in methods[:1]:
        Pruner(starts[recipe.model, 0]).check(recipe.search.cut(plan.sp, method))
    origin = {"start": list(map(weights_digest, starts.values())), "split": split}
    logger, cluster = open_sweep("comparison", recipe, dataset, origin)
    sweep, runs = logger.sweep, dict[str, list[Trial]]()
    context = Context(cache=logger.cache, dataset=sweep.dataset, recipe=recipe)

    def run(
        work: Callable[..., None], kind: str, configs: list[tuple[str, int, Point, str]]
    ) -> None:
        waiting = []
        for row, seed, settings, start in configs:
            name = f"{Path(row).name}-seed{seed}"
            runs.setdefault(row, []).append(trial := sweep.begin(name, kind, settings))
            waiting += [settings | {"name": name, "start": start}] * (not trial.weights)
        run_trials(partial(work, context), waiting, cluster.share(len(waiting) or 1), logger)

    with logger.closing():
        sweep.starts = [logger.cache.add_weights(weights_file(start)) for start in starts.values()]
        dense = [
            (
                model,
                seed,
                {"dense.seed": seed, "dense.epochs": recipe.dense.epochs * is_architecture(model)},
                start,
            )
            for (model, seed), start in zip(starts, sweep.starts, strict=True)
        ]
        run(dense_trial, "dense", dense)
        cuts = [
            (
                f"{method}-sp{plan.sp:g}-sr{plan.sr:g}",
                seed,
                {"sp": plan.sp, "sr": plan.sr, "method": method, "seed": seed},
                parent.weights,
            )
            for method in methods
            for seed, parent in enumerate(runs[recipe.model])
            if parent.weights
        ]
        run(_method_trial, "pruned", cuts)
        logger.wait()
        for name, trials in runs.items():
            rows[name] = Row(name, [], next((t.reason for t in trials if not t.weights), ""))
            for trial in (trial for trial in trials if trial.weights):
                measured = measure(
                    load_detector(logger.cache.weights(trial.weights)), dataset, samples
                )
                logger.log_final(trial, {f"compared_{k}": v for k, v in measured.items()})
                logger.run_of(trial).finish()
                rows[name].runs.append(measured)
        table = [rows[name] for name in dict.fromkeys([*models, *runs])]
        with attaching(logger.run) as folder:
            write_comparison(folder / "comparison", table, split, dataset.synthetic)
    return table


def _method_trial(context: Context, config: Point, report: Report) -> None:
    """From its seed's dense model: sparsity training, the cut, and fine-tuning."""
    recipe, name, seed, weights = context.recipe, config["name"], config["seed"], config["start"]
    sparse = replace(recipe.sparse, epochs=recipe.sparse_lengths(config)[0], seed=seed)
    steps = [
        *[{"training": sparse, "sr": config["sr"], "grouped": is_grouped(config)}]
        * bool(config["sr"]),
        {"cut": recipe.search.cut(config["sp"], config["method"]), "seed": seed},
        {"training": replace(recipe.finetune, seed=seed), "fine_tunes": True},
    ]
    done = 0
    for step in steps:
        stage = Stage(dataset=context.dataset, parent=weights, **step)
        output = run_stage(stage, context, name, report, done)
        weights, done = output.weights, done + len(output.history)
    report(Event(trial=name, output=output))

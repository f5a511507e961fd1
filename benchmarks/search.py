"""How many trials the search needs beside random search, on a surface fitted to measured trials.

\b
python -m benchmarks.search measure DENSE DATA trials.json
python -m benchmarks.search compare trials.json
"""

import itertools
import json
import math
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np
import optuna
from ray.tune.search import Searcher
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from calfnet.cli.output import table
from calfnet.deploy.profiling import load_profile, local_profile
from calfnet.models.weights import load_detector, weights_file
from calfnet.pruning.settings import Cut
from calfnet.store.datasets import import_dataset, resolve_dataset
from calfnet.store.objects import open_store
from calfnet.sweep.cache import StageCache
from calfnet.sweep.loading import load_recipe
from calfnet.sweep.recipe import Recipe
from calfnet.sweep.records import Metrics, Output, Point, Progress, Sweep
from calfnet.sweep.search import PruningSearch, reason_to_stop
from calfnet.sweep.selection import shortfall
from calfnet.sweep.space import Space, plan_space
from calfnet.sweep.stages import Context, dense_trial, pruning_trial

Surface = Callable[[Point], Metrics]
SCORES = ("val_map50", "val_map50_95")
# sr, drop and activation of the measured parents, and the steps from sp 2 to 40.
PARENTS = [(0.0, "P2", "relu"), (3e-4, "P2", "relu"), (2e-3, "P2", "relu"), (0.0, "P2", "same")]
PARENTS += [(0.0, "none", "same"), (5e-4, "none", "same"), (0.0, "none", "relu")]
SHARES = np.linspace(0, 1, 7)
NEAR = 1.05


def simulated(
    surface: Surface,
    dense: Metrics,
    space: Space,
    recipe: Recipe,
    workers: int = 2,
    sampler: optuna.samplers.BaseSampler | None = None,
) -> Iterator[tuple[Point, Metrics]]:
    """The sweep's own search, with trials that end in the order of their start."""
    sweep = Sweep(key="", name="simulated", dataset="", synthetic=True, goal=recipe.best)
    first = sweep.begin("dense", "dense", {"sr": 0.0, "drop": "none", "activation": "same"})
    first.state, first.weights, first.metrics = "finished", "dense", dense
    first.settings["imgsz"] = space.imgsz
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage, running = optuna.storages.InMemoryStorage(), list[tuple[str, Point]]()
    search = PruningSearch(sweep, space, recipe, lambda: workers, storage, sampler)
    for number in map(str, itertools.count()):
        if (config := search.suggest(number)) == Searcher.FINISHED:
            return
        if config:
            running.append((number, config))
            continue
        number, config = running.pop(0)
        for trial in (t for t in sweep.trials if t.name in (config["name"], space.parent(config))):
            trial.state, trial.weights = "finished", trial.name
        trial.metrics, trial.curve, trial.weights = surface(config), [(0, 0)], ""
        if reason_to_stop(trial, sweep, recipe):  # Its refit shows that it is too slow.
            trial.state = "stopped"
        else:
            trial.weights, trial.curve, trial.metrics["box_loss"] = trial.name, [], 0
        search.on_trial_complete(number)
        yield config, trial.metrics


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("dense")
@click.argument("data")
@click.argument("out", type=Path)
@click.option("--every", default=4, help="Of each split's frames, use one in this many.")
@click.option("--profile", "profile_file")
@click.option(
    "--set", "assignments", multiple=True, default=["sparse.epochs=2", "finetune.epochs=1"]
)
def measure(
    dense: str, data: str, out: Path, every: int, profile_file: str | None, assignments: list[str]
) -> None:
    """Run 49 pruning trials from a trained model, as a sweep's workers would."""
    fixed = [
        "search.sp=2..40",
        "dense.epochs=0",
        "search.early_stopping=false",
        "best.precision=fp32",
    ]
    recipe, model = load_recipe("default", [*fixed, *assignments]), load_detector(dense)
    dataset, cache = resolve_dataset(data), StageCache(open_store())
    version = import_dataset(cache.store, replace(dataset, samples=dataset.samples[::every]))
    profile = load_profile(profile_file) if profile_file else local_profile("onnx", "int8", 1)
    space = plan_space(model, recipe, profile)
    context = Context(cache=cache, dataset=version, recipe=recipe, profile=profile, space=space)

    def run(work: Callable[..., None], config: Point) -> Output:
        events: list[Progress] = []
        work(context, config, events.append)
        assert events[-1].output
        return events[-1].output

    parent = run(dense_trial, {"name": "dense", "start": cache.add_weights(weights_file(model))})
    context, rows = replace(context, dense=parent), []
    for (sr, drop, activation), share in itertools.product(PARENTS, SHARES):
        point: Point = {"sr": sr, "drop": drop, "activation": activation, "imgsz": model.imgsz}
        point |= {"method": "reconstruction", "sp": 2.0}
        point["sp"] = round(2 * 20 ** float(share), 1)
        start = parent.weights if space.parent(point) == "dense" else ""
        metrics = run(pruning_trial, point | {"name": "trial", "parent_weights": start}).metrics
        rows.append(point | {name: metrics[name] for name in (*SCORES, "predicted_ms")})
        click.echo(rows[-1])
        dense_scores = {name: parent.metrics[name] for name in SCORES}
        out.write_text(json.dumps({"dense": dense_scores, "trials": rows}))


def fitted(trials: list[dict[str, Any]]) -> Surface:
    """Gaussian processes for the log of the latency, and of each score's loss."""

    def features(point: Point) -> list[float]:
        sr = math.log1p(point["sr"] / 1e-4)
        return [math.log(point["sp"]), sr, point["drop"] == "P2", point["activation"] == "relu"]

    models = {}
    for name in (*SCORES, "predicted_ms"):
        kernel = kernels.ConstantKernel() * kernels.RBF([1.0] * 4, (0.5, 50)) + kernels.WhiteKernel(
            0.01
        )
        values = [trial[name] if name == "predicted_ms" else 1 - trial[name] for trial in trials]
        models[name] = GaussianProcessRegressor(kernel, normalize_y=True)
        models[name].fit(list(map(features, trials)), np.log(values))

    def surface(point: Point) -> Metrics:
        found = {
            name: math.exp(each.predict([features(point)])[0]) for name, each in models.items()
        }
        return found | {name: 1 - found[name] for name in SCORES}

    return surface


@main.command()
@click.argument("measured", type=Path)
@click.option("--seeds", default=50)
@click.option("--most", default=60, help="Trials after which a search counts as having missed.")
@click.option("--max-drop", "margins", multiple=True, type=float, default=[0.01, 0.05, 0.2])
def compare(measured: Path, seeds: int, most: int, margins: list[float]) -> None:
    """The trials until one qualifies within 5% of the surface's best qualifying latency."""
    found = json.loads(measured.read_text())
    trials, surface, search = (
        found["trials"],
        fitted(found["trials"]),
        load_recipe("default").search,
    )
    options = {key: getattr(search, key) for key in ("sp", "sr", "method", "drop")}
    options["activation"] = load_recipe("default").activations
    deepest = {
        (drop, "reconstruction"): [Cut(sp=max(t["sp"] for t in trials if t["drop"] == drop))]
        for drop in search.drop
    }
    space = Space(options | {"imgsz": [trials[0]["imgsz"]]}, trials[0]["imgsz"], deepest)
    points = [p for seed in range(4) for p in space.points(random.Random(seed))]
    results = [surface(point) for point in points if point["sp"] <= space.top_sp(point)]
    rows = []
    for margin in margins:
        recipe = load_recipe("default", [f"best.max_drop={margin}", f"search.trials={most}"])
        judge = Sweep(key="", name="", dataset="", synthetic=True, goal=recipe.best)
        judge.begin("dense", "dense", {}).metrics = found["dense"]
        best = min(each["predicted_ms"] for each in results if not shortfall(each, judge))

        def needed(outcomes: Iterator[Metrics], best: float = best, judge: Sweep = judge) -> int:
            hits = (not shortfall(m, judge) and m["predicted_ms"] <= NEAR * best for m in outcomes)
            return next((n for n, hit in zip(range(1, most), hits, strict=False) if hit), most)

        counts: dict[str, list[int]] = {
            "calfnet": [],
            "calfnet, drawing at random": [],
            "random": [],
        }
        for seed in range(seeds):
            seeded = replace(recipe, finetune=replace(recipe.finetune, seed=seed))
            for name, sampler in zip(
                counts, [None, optuna.samplers.RandomSampler(seed)], strict=False
            ):
                run = simulated(surface, found["dense"], space, seeded, sampler=sampler)
                counts[name].append(needed(metrics for _, metrics in run))
            rng = random.Random(seed)
            counts["random"].append(needed(rng.choice(results) for _ in range(most)))
        for name, each in counts.items():
            summary = [statistics.median(each), statistics.fmean(each), each.count(most)]
            rows.append([margin, best, name, *summary])
    click.echo(table(["max_drop", "best ms", "search", "median trials", "mean", "missed"], rows))


if __name__ == "__main__":
    main()

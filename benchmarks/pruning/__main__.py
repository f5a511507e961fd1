"""Each comparison of pruning, as a command."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import scipy.stats

from benchmarks.pruning import paper, speed
from benchmarks.pruning.bench import HEADER, Bench, Made
from benchmarks.pruning.small import small_models
from calfnet.cli.options import SPLITS
from calfnet.cli.output import table
from calfnet.data.dataset import Split
from calfnet.deploy.latency import runtime_predictor, time_in_turns
from calfnet.evaluation.accuracy import score
from calfnet.models.detector import Detector, size_of
from calfnet.models.weights import load_detector
from calfnet.pruning.settings import Cut, Method
from calfnet.training.loop import train
from calfnet.training.settings import ADAPTING
from calfnet.training.sparsity import Sparsity

METHODS: tuple[Method, ...] = ("reconstruction", "lamp", "random")
OURS = Cut(sp=3)
seeds_option = click.option("--seeds", default=1, help="Of calfnet's calibration and training.")


@click.group(chain=True)
@click.argument("data")
@click.option("--work", type=Path, required=True, help="A folder for the models, kept for reuse.")
@click.option("--split", type=SPLITS, default="val", help="What the tables score.")
@click.pass_context
def main(context: click.Context, data: str, work: Path, split: Split) -> None:
    """Run one or more comparisons on DATA, which is a folder or `pen`."""
    context.obj = Bench.open(data, work, split)


@main.command()
@seeds_option
@click.option("--sr", default=0.002, help="Of Slim's sparsity training.")
@click.option("--epochs", default=10, help="Likewise.")
@click.pass_obj
def refit(bench: Bench, seeds: int, sr: float, epochs: int) -> None:
    """What a cut to sp 3 keeps with no gradient step, and what sparsity training does for Slim."""
    dense = bench.dense()
    models = {"dense": dense}
    for seed in range(seeds):
        pruner = bench.pruner(dense, seed)
        models[f"reconstruction, seed {seed}"] = pruner.prune(OURS)
        if not seed:
            models["lamp"] = pruner.prune(replace(OURS, method="lamp"))
    click.echo(table(HEADER, bench.rows(models)))

    training = partial(train, dense, bench.dataset, replace(ADAPTING, epochs=epochs))
    sparse = bench.made(f"sparse-sr{sr}-{epochs}", partial(training, sparsity=Sparsity(sr)))
    slim = Cut(sp=3, method="slim", refit=False)
    parents = {"slim, sr 0": dense, f"slim, sr {sr}": sparse.detector}
    models = {name: bench.pruner(parent).prune(slim) for name, parent in parents.items()}
    click.echo(table(HEADER, bench.rows(models)))


@main.command()
@seeds_option
@click.option("--epochs", default=6, help="Of calfnet's fine-tuning.")
@click.pass_obj
def recovery(bench: Bench, seeds: int, epochs: int) -> None:
    """Accuracy and time from the dense parent to a fine-tuned model at sp 3."""
    dense = bench.dense()

    def cut(seed: int) -> Detector:
        return bench.pruner(dense, seed).prune(OURS)

    baseline = bench.made("baseline-50", lambda: paper.trained(bench, paper.cut(dense, 3), 50))
    made = {"baseline-50": baseline}
    for seed in range(seeds):
        made[f"refit-seed{seed}"] = refitted = bench.made(f"refit-seed{seed}", partial(cut, seed))
        name = f"refit-and-{epochs}-seed{seed}"
        tuned = bench.made(name, partial(bench.tuned, refitted.detector, epochs, seed))
        made[name] = replace(tuned, seconds=refitted.seconds + tuned.seconds)
    _with_times(bench, made)
    theirs, ours = baseline.seconds / 50, tuned.seconds / epochs
    click.echo(f"An epoch, with all around it: {theirs:.1f} s in the baseline, {ours:.1f} s here.")


@main.command()
@click.option("--share", default=0.07, help="Of the grid's time, as the sweep's --max-minutes.")
@click.pass_obj
def search(bench: Bench, share: float) -> None:
    """The baseline's grid, and `calfnet sweep` from the same parent within its best's GFLOPs."""
    dense, grid, seconds = bench.dense(), {}, 0.0
    for sr in (0.0005, 0.005):
        sparse = bench.made(f"grid-sr{sr}", partial(paper.trained, bench, dense, 30, sr))
        seconds += sparse.seconds
        for sp in (2.5, 3):
            start = paper.cut(sparse.detector, sp)
            made = bench.made(
                name := f"grid-sr{sr}-sp{sp}", partial(paper.trained, bench, start, 25)
            )
            grid[name], seconds = made.detector, seconds + made.seconds
    scores = {name: _accuracy(bench, each) for name, each in grid.items()}
    best = max(scores, key=scores.__getitem__)

    def sweep() -> Detector:
        command = [sys.executable, "-m", "calfnet", "sweep", "--json", "--data", bench.source]
        command += [
            "--model",
            str(bench.path("yolov8n-p2")),
            f"--max-minutes={share * seconds / 60}",
        ]
        command += [f"--max-gflops={size_of(grid[best])['gflops']}"]
        with tempfile.TemporaryDirectory() as home:
            result = json.loads(
                subprocess.check_output(command, env=os.environ | {"CALFNET_HOME": home})
            )
            if not result["best"]:
                raise click.ClickException(result["verdict"])
            return load_detector(Path(result["best"]["weights"]))

    _with_times(bench, {best: Made(grid[best], seconds, 0), "sweep": bench.made("sweep", sweep)})


@main.command()
@click.option("--gflops", default=2.0)
@click.pass_obj
def fast(bench: Bench, gflops: float) -> None:
    """`calfnet prune --max-gflops 2`, also with `--drop P2 --runtime onnx`, and the dense ones."""
    pruned = small_models(bench, gflops)
    click.echo(table(HEADER, bench.rows({"yolov8n-p2": bench.dense(), **pruned})))
    models = {"yolov8n": bench.dense("yolov8n"), **pruned}
    rows, runtimes = bench.rows(models), ("onnx", "openvino")
    for runtime in runtimes:
        predictors = [
            runtime_predictor(each, runtime, bench.dataset.sizes) for each in models.values()
        ]
        times = [latency.median_ms for latency in time_in_turns(predictors, 1)]
        for row, ms in zip(rows, times, strict=True):
            row.append(f"{ms:.2f} ({times[0] / ms:.2f}x)")
    click.echo(table([*HEADER, *(f"{runtime} ms" for runtime in runtimes)], rows))


@main.command("speed")
@click.option("--pruned", type=Path, required=True, help="The weights of a sweep's best model.")
@click.option(
    "--training-seconds",
    default=0.0,
    help="Of processor time: the pruned model's and its parent's together. Each rival trains as"
    " long. Default: use only the rivals in the folder, such as yolov8n-320.safetensors.",
)
@click.option("--runtime", type=click.Choice(["onnx", "openvino"]), default="onnx")
@click.option("--seconds", default=2.0, help="To time each model for.")
@click.pass_obj
def speed_beside_rivals(
    bench: Bench, pruned: Path, training_seconds: float, runtime: str, seconds: float
) -> None:
    """A model beside YOLOv8n, smaller inputs, YOLO26n and its own shape from scratch."""
    winner = load_detector(pruned)
    models = speed.rivals(bench, winner, training_seconds)
    if speed.BASELINE not in models:
        raise click.UsageError(f"Give --training-seconds, or {bench.path(speed.BASELINE)}.")
    click.echo(speed.compare(bench, models | {speed.WINNER: winner}, runtime, seconds))


@main.command()
@click.option("--epochs", default=8)
@click.pass_obj
def screening(bench: Bench, epochs: int) -> None:
    """How well the validation accuracy after a cut and refit ranks that after fine-tuning."""
    pruner, rows = bench.pruner(bench.dense()), list[list[Any]]()
    for method, sp in itertools.product(METHODS, (3, 6.5, 13)):
        name = f"{method}-sp{sp}"
        cut = bench.made(f"screen-{name}", partial(pruner.prune, Cut(sp=sp, method=method)))
        tuned = bench.made(f"tuned{epochs}-{name}", partial(bench.tuned, cut.detector, epochs))
        rows.append([name, _accuracy(bench, cut.detector), _accuracy(bench, tuned.detector)])
    click.echo(table(["cut", "screened", "fine-tuned"], rows))
    correlation = scipy.stats.spearmanr(*list(zip(*rows, strict=True))[1:]).statistic
    click.echo(f"Spearman's rank correlation: {correlation:.2f}")


def _accuracy(bench: Bench, detector: Detector) -> float:
    scores = score(bench.matches(detector, "val"), bench.dataset.classes)
    return (scores.map50 + scores.map50_95) / 2


def _with_times(bench: Bench, made: dict[str, Made]) -> None:
    rows = bench.rows({name: each.detector for name, each in made.items()})
    slowest = next(iter(made.values())).seconds
    for row, each in zip(rows, made.values(), strict=True):
        row.append(f"{each.seconds:.0f} (1/{slowest / each.seconds:.1f})")
    click.echo(table([*HEADER, "seconds"], rows))


if __name__ == "__main__":
    main()

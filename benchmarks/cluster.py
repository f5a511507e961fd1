"""How busy a sweep keeps a cluster's GPUs, with stand-in stages that only wait.

All around the stages is real: Ray Tune, workers that import PyTorch, the store and MLflow.
Run it on a cluster, or on one machine with logical GPUs:

\b
RAY_OVERRIDE_RESOURCES='{"CPU": 16, "GPU": 16}' calfnet up --s3
python -m benchmarks.cluster
"""

import itertools
import math
import secrets
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import click

from calfnet.cli.output import table
from calfnet.models.detector import new_detector
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import Cut
from calfnet.store.objects import Store
from calfnet.sweep.loading import load_recipe
from calfnet.sweep.recipe import DEMO_DATA
from calfnet.sweep.shelf import Output, Shelf
from calfnet.sweep.stages import Stage
from calfnet.sweep.trial import Trial
from calfnet.sweep.workshop import dataset_of, open_workshop
from calfnet.training.loop import Checkpoints, Metrics
from calfnet.training.settings import Training

EPOCHS = 5


def wait(
    seconds: float,
    stage: Stage,
    store: Store,
    report: Callable[[Metrics], None],
    checkpoints: Checkpoints,
) -> None:
    """Report, and use the store, as a stage does."""
    began, shelf, history = time.time(), Shelf(store), []
    checkpoints.load()
    for epoch in range(1, EPOCHS + 1):
        time.sleep(seconds / EPOCHS)
        losses = dict.fromkeys(("box_loss", "class_loss", "dfl_loss"), 1 / epoch)
        history.append({"epoch": epoch, "epoch_seconds": seconds / EPOCHS, **losses})
        report(history[-1])
    store.write(f"weights/{stage.parent}.safetensors", shelf.path(stage.parent).read_bytes())
    metrics = {"val_map50": 0.0, "gflops": 0.0, "began": began}
    shelf.finish(
        stage.key, Output(weights=stage.parent, metrics=metrics, history=history, scales=[1])
    )


def starts_by_slot(trials: Sequence[Trial]) -> list[list[float]]:
    starts = defaultdict(list)
    for trial in trials:
        starts[trial.places[-1]].append(trial.metrics["began"])
    return [sorted(each) for each in starts.values()]


@click.command(help=__doc__)
@click.option("--trials", "count", default=200)
@click.option("--seconds", default=64.0, help="How long each stand-in waits.")
@click.option("--assume", default=300.0, help="A real trial's seconds, for the estimate.")
def main(count: int, seconds: float, assume: float) -> None:
    recipe = load_recipe("default", ["resources.gpus=1", "resources.cpus=1"], data=DEMO_DATA)
    dataset, seed = dataset_of(recipe), secrets.randbits(30)
    shop = open_workshop("benchmark", recipe, dataset, {"seed": seed})
    shop.compute, slots = partial(wait, seconds), shop.cluster.slots(shop.cluster.share(count))
    cut = Cut(sp=3, refit=False, method="lamp")
    parent = shop.shelf.add(Pruner(new_detector("yolov8n-p2", dataset.classes, 640)).prune(cut))
    trainings = (Training(epochs=EPOCHS, seed=seed + index) for index in range(count))
    trials = [
        Trial(
            name=f"wait-{index}",
            stage=Stage(dataset=dataset.version, parent=parent, training=training, cut=cut),
        )
        for index, training in enumerate(trainings)
    ]
    with shop.journal.closing():
        began = time.time()
        shop.run(trials, count)
        whole = time.time() - began

    starts = starts_by_slot(trials)
    start = max(each[0] for each in starts) - began
    gaps = [b - a - seconds for each in starts for a, b in itertools.pairwise(each)]
    gap = statistics.fmean(gaps)
    rows: list[list[object]] = [
        ["trials, slots", f"{count}, {slots}"],
        ["whole run, s", whole],
        ["busy, whole run, %", 100 * count * seconds / (slots * whole)],
        ["busy at best, in whole rounds, %", 100 * count / (slots * math.ceil(count / slots))],
        ["until the last worker had started, s", start],
        ["busy between a slot's first and last start, %", 100 * seconds / (seconds + gap)],
        ["lost for each trial, mean s", gap],
        ["lost for each trial, median s", statistics.median(gaps)],
    ]
    for gpus in (8, 64):
        minutes = (start + math.ceil(count / gpus) * (assume + gap)) / 60
        rows.append([f"estimate for trials of {assume:g} s on {gpus} GPUs, min", minutes])
    click.echo(table(["", "value"], rows))


if __name__ == "__main__":
    main()

"""How busy the default sweep keeps a cluster's GPUs after dense training.

Stand-in stages wait as long as real ones would take, and give scores of a known shape. All around
them is real: the search, Ray Tune, the workers, the store and MLflow. With logical GPUs:

\b
export CALFNET_LOGICAL_GPUS=1
RAY_OVERRIDE_RESOURCES='{"CPU": 32, "GPU": 32}' calfnet up --s3
python -m benchmarks.cluster
"""

import math
import random
import secrets
import sys
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import click
import ray

from calfnet.cli.output import table
from calfnet.data.loading import DEMO_DATA
from calfnet.deploy.profiling import local_profile
from calfnet.models.detector import new_detector
from calfnet.models.weights import weights_file
from calfnet.sweep import stages
from calfnet.sweep.loading import dataset_of, load_recipe
from calfnet.sweep.opening import open_sweep
from calfnet.sweep.pipeline import search
from calfnet.sweep.records import Metrics, Output, Point, Progress
from calfnet.sweep.space import plan_space

DENSE = {"val_map50": 0.9, "val_map50_95": 0.6, "gflops": 12.2}
# In epochs of a parent. A worker's first trial also loads the libraries.
LOADING, CUT, EXPORT, FINE_TUNING_EPOCH = 2, 2, 1, 0.5


def scores(point: Point, parent_epochs: int, progress: float) -> Metrics:
    """Sparsity helps most at sr 0.001, longer runs a little more, and fine-tuning heals most."""
    helped = math.exp(-abs(math.log10(point["sr"] / 0.001))) if point["sr"] else 0
    knee = (5 + 3 * helped * math.log(parent_epochs / 5 + 1)) * (
        1.3 if point["drop"] == "P2" else 1
    )
    loss = (0.01 * (point["sp"] / knee) ** 2) * (4 - 3 * progress)
    loss = min(0.5, loss) + random.Random(repr([point, parent_epochs, progress])).gauss(0, 0.003)
    return {"val_map50": 0.9 - loss, "val_map50_95": 0.6 - loss}


def stand_in(
    seconds: float, model: Output, context: stages.Context, config: Point, report: Any
) -> None:
    """The real `pruning_trial`, with a wait in the place of each stage."""
    point, waited = {key: config[key] for key in context.space.options}, [0.0]

    def wait(epochs: float) -> None:
        time.sleep(seconds * epochs)
        waited[0] += seconds * epochs

    def run_stage(stage: stages.Stage, _: Any, name: str, report: Any, done: int = 0) -> Output:
        report(Progress(trial=name, stage=stage.key))
        context.cache.output(stage.key)
        wait(CUT * bool(stage.cut) + EXPORT * bool(stage.export))
        cut, epochs = point | {"sp": stage.cut.sp if stage.cut else point["sp"]}, 0
        if stage.training:
            epochs = stage.training.epochs
            parent_epochs[0] = parent_epochs[0] if stage.fine_tunes else done + epochs
        for epoch in range(1, epochs + 1):
            wait(FINE_TUNING_EPOCH if stage.fine_tunes else 1)
            validated = scores(cut, parent_epochs[0], epoch / epochs) if epoch % 5 == 0 else {}
            report(
                Progress(trial=name, epochs=[{"epoch": done + epoch, "box_loss": 1.0, **validated}])
            )
        if stage.export:
            return replace(model, metrics={})
        metrics = scores(cut, parent_epochs[0], stage.fine_tunes) | {"gflops": 12.2 / cut["sp"]}
        # All stand-ins have the same weights, so the cache would answer with another's scores.
        context.cache.finish(stage.key, output := replace(model, onnx="", metrics=metrics))
        return output

    if stages.run_stage.__name__ != "waiting":
        time.sleep(LOADING * seconds)
    run_stage.__name__, parent_epochs = "waiting", [20]
    cost = (1 + 12 / point["sp"]) * (1 if point["drop"] == "P2" else 2)
    cost *= 1 if point["activation"] == "relu" else 1.5
    vars(stages).update(run_stage=run_stage, _predicted=lambda *_: {"predicted_ms": cost})

    began = time.time()
    try:
        stages.pruning_trial(context, config, report)
    finally:
        context.cache.store.write(f"busy/{context.recipe.name}/{began}", str(waited[0]).encode())


@click.command(help=__doc__)
@click.option("--seconds", default=4.0, help="Of one epoch of a parent.")
def main(seconds: float) -> None:
    name = f"busy-{secrets.token_hex(3)}"
    recipe = load_recipe(
        "default", ["resources.gpus=1", "resources.cpus=1"], data=DEMO_DATA, name=name
    )
    dataset, profile = dataset_of(recipe), local_profile("onnx", "int8", None)
    logger, cluster = open_sweep("benchmark", recipe, dataset, {})
    space = plan_space(new_detector("yolov8n-p2", dataset.classes), recipe, profile)
    slots, cache = cluster.slots(cluster.share(math.inf)), logger.cache

    small = weights_file(new_detector("yolov8n", dataset.classes).copy())[:500_000]
    model = Output(
        weights=cache.add_weights(small), onnx=cache.add_export(small), metrics=DENSE, scales=[1]
    )
    dense = logger.sweep.begin(
        "dense", "dense", {"sr": 0.0, "drop": "none", "activation": "same", "imgsz": 640}
    )
    dense.state, dense.weights, dense.metrics = "finished", model.weights, DENSE
    context = stages.Context(cache=cache, dataset=name, recipe=recipe, space=space, dense=model)
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with logger.closing():
        began = time.monotonic()
        search(partial(stand_in, seconds, model, context), space, recipe, cluster, logger)
        whole = time.monotonic() - began
    busy = sum(float(cache.store.read(key)) for key in cache.store.keys(f"busy/{name}/"))
    kinds = Counter(f"{trial.kind} trials {trial.state}" for trial in logger.sweep.trials[1:])
    rows = [
        ["slots", slots],
        *kinds.items(),
        ["seconds", whole],
        ["busy, %", 100 * busy / (slots * whole)],
    ]
    click.echo(table(["", "value"], rows))  # type: ignore[arg-type]


if __name__ == "__main__":
    main()

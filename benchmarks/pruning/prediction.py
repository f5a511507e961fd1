"""Predicted latency beside measured latency, for 30 networks that the profile has not seen.

Half are cuts of PARENT by the default method, and half are other architectures, whole or cut by
LAMP. The target is an error within 10% for nine in ten.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from calfnet.cli.options import precision_option, runtime_option
from calfnet.cli.output import table
from calfnet.data.dataset import Dataset
from calfnet.deploy.latency import runtime_predictor, time_in_turns
from calfnet.deploy.profiling import (
    QUICK_SECONDS,
    THOROUGH_SECONDS,
    load_profile,
    measure_profile,
    undisturbed_ms,
)
from calfnet.models.detector import Detector, new_detector
from calfnet.models.weights import load_detector
from calfnet.pruning.activation import set_activation
from calfnet.pruning.profile import Profile
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import Cut
from calfnet.store.datasets import resolve_dataset

OTHERS = ("yolov8n", "yolov8n-p2", "yolov5n", "yolo11n", "yolo26n")


def networks(
    parent: Detector, dataset: Dataset, profile: Profile
) -> Iterator[tuple[str, Detector]]:
    cut = Cut(sp=1, round=profile.alignment, min_width=profile.alignment, refit=False)
    pruner = Pruner(parent, dataset.split("train"), profile=profile)
    for sp in np.geomspace(1.5, min(40, 0.99 * pruner.most_sp(cut)), 15).tolist():
        yield f"parent, sp {sp:.3g}", pruner.prune(replace(cut, sp=sp))
    for name in OTHERS:
        pruner = Pruner(new_detector(name, dataset.classes, parent.imgsz))
        for sp in (1, 2, 4):
            yield (
                f"{name}, sp {sp}",
                pruner.prune(replace(cut, sp=sp, method="lamp", scope="layer")),
            )


@click.command(help=__doc__)
@click.argument("parent", type=Path)
@click.option("--data", required=True, help="What PARENT was trained on.")
@runtime_option("What is profiled.")
@precision_option("Default: fp32.")
@click.option("--threads", default=1)
@click.option("--quick", is_flag=True, help="The profile that a sweep measures by itself.")
@click.option(
    "--profile", "saved", type=Path, help="A profile of this machine, in place of a new one."
)
@click.option("--cpu-time", is_flag=True, help="Count CPU time, for a machine that is busy.")
def main(
    parent: Path,
    data: str,
    runtime: str | None,
    precision: str | None,
    threads: int,
    quick: bool,
    saved: Path | None,
    cpu_time: bool,
) -> None:
    dataset, seconds = resolve_dataset(data), QUICK_SECONDS if quick else THOROUGH_SECONDS
    if saved:
        profile = load_profile(saved)
    else:
        profile = measure_profile(runtime or "onnx", precision or "fp32", threads, seconds)
    names, predicted, predictors = list[str](), [], []
    for name, detector in networks(load_detector(parent), dataset, profile):
        if len(names) % 2:
            set_activation(detector.network, "relu")
        predictor = runtime_predictor(
            detector, profile.runtime, dataset.sizes, profile.threads, profile.precision
        )
        assert predictor.shape
        names.append(name + ", ReLU" * (len(names) % 2))
        predicted.append(profile.predict(detector, predictor.shape))
        predictors.append(predictor)
    if cpu_time:
        measured = [undisturbed_ms(each, profile.runtime, profile.threads) for each in predictors]
    else:
        measured = [latency.median_ms for latency in time_in_turns(predictors, 0.5)]
    errors = np.divide(predicted, measured) - 1
    rows = zip(names, predicted, measured, (f"{error:+.0%}" for error in errors), strict=True)
    click.echo(table(["network", "predicted ms", "measured ms", "error"], [*map(list, rows)]))
    click.echo(
        f"{profile.runtime} at {profile.precision}: {(abs(errors) <= 0.1).sum()} of {len(errors)}"
        f" are within 10%. The median error is {np.median(abs(errors)):.1%}."
    )


if __name__ == "__main__":
    main()

"""`calfnet train` and `prune`: one model, on this machine."""

import typing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from calfnet.cli.destination import check_output
from calfnet.cli.options import (
    data_option,
    footage_options,
    max_gflops_option,
    max_latency_option,
    out_option,
    precision_option,
    profile_option,
    runtime_option,
)
from calfnet.cli.output import emit, json_option
from calfnet.pruning.settings import NOTHING, Activation, Cut, Method, Runtime, Scope, parts_of
from calfnet.training.settings import ADAPTING, FINE_TUNING_EPOCHS, FINE_TUNING_RATE, Training

if TYPE_CHECKING:
    from calfnet.data.dataset import Dataset
    from calfnet.models.detector import Detector
    from calfnet.pruning.profile import Profile

batch_option = click.option("--batch", default=Training.batch, show_default=True)
seed_option = click.option("--seed", default=Training.seed, show_default=True)


@click.command()
@click.option(
    "--model",
    default="yolov8n-p2",
    show_default=True,
    help="An architecture, or a model to train on.",
)
@data_option(required=False)
@footage_options
@click.option("--weights", help="Pretrained weights for an architecture, such as yolov8n.pt.")
@click.option("--epochs", default=Training.epochs, show_default=True)
@click.option(
    "--imgsz", type=int, help="The input's longer side. Default: 640, or the model's own."
)
@click.option(
    "--sr", type=click.FloatRange(0, 1), default=0.0, help="The sparsity penalty's weight."
)
@click.option("--lr", type=float, help="Default: 0.05, or 0.01 for trained weights.")
@batch_option
@seed_option
@out_option("The weights file.", required=True)
@json_option
def train(
    model: str,
    data: str | None,
    footage: tuple[str, ...],
    teacher: str | None,
    classes: tuple[str, ...],
    weights: str | None,
    imgsz: int | None,
    sr: float,
    lr: float | None,
    out: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Train one model. If it is interrupted, the same command goes on from where it was.

    Example: calfnet train --data barn/data.yaml --epochs 100 --imgsz 640 --out dense.safetensors
    """
    if not (data or (footage and teacher)) or (teacher and not footage):
        raise click.UsageError("Give --data, with or without --footage. --teacher needs --footage.")
    from calfnet.data.dataset import Dataset
    from calfnet.models.architectures import is_architecture
    from calfnet.models.provenance import unseen
    from calfnet.store.datasets import resolve_dataset
    from calfnet.store.local_runs import LocalRuns
    from calfnet.store.starting import named_teacher, starting_model

    usual = Training.learning_rate if is_architecture(model) and not weights else FINE_TUNING_RATE
    settings = Training(learning_rate=usual if lr is None else lr, **options)
    check_output(out, model, weights, data, teacher, *footage)
    labelled = resolve_dataset(data) if data else None
    general = named_teacher(teacher, classes, labelled.classes if labelled else ())
    dataset = labelled or Dataset(classes=general.classes if general else (), samples=())
    start = starting_model(model, weights, dataset.classes, imgsz, settings.seed)
    dataset = unseen(dataset, start)
    runs = LocalRuns()
    if footage:
        from calfnet.labelling.footage import frames_to_learn_from
        from calfnet.labelling.self_training import learn_from

        frames = frames_to_learn_from([Path(path).expanduser() for path in footage])
        start, dataset = learn_from(frames, dataset, start, settings, runs.named, general)
    trained = runs.train(start, dataset, settings, sr)
    runs.finish(trained, out)
    _report(trained, dataset, out, as_json)


@click.command()
@click.argument("model")
@data_option()
@click.option("--sp", type=float, help="The model's FLOPs over the pruned one's.")
@max_gflops_option
@max_latency_option
@profile_option
@runtime_option("What the model will run in. The cut then saves time there, and not FLOPs.")
@precision_option("What it will run at. Default: fp32.")
@click.option("--threads", type=click.IntRange(1), help="What it will run on. Default: every core.")
@click.option(
    "--drop",
    help="Scales and blocks to remove first, as in P2, P2+blocks or none. Default: none, or what"
    " suits --max-latency-ms.",
)
@click.option(
    "--activation",
    type=click.Choice(typing.get_args(Activation)),
    help="Default: the model's own, or what suits --max-latency-ms.",
)
@click.option(
    "--method",
    type=click.Choice(typing.get_args(Method)),
    default=Cut.method,
    show_default=True,
)
@click.option(
    "--scope", type=click.Choice(typing.get_args(Scope)), default=Cut.scope, show_default=True
)
@click.option(
    "--round", type=int, help="Widths are multiples of this. Default: 8, or what suits the runtime."
)
@click.option("--min-width", type=int, help="The fewest channels a layer. Default: --round.")
@click.option("--refit/--no-refit", default=Cut.refit, help="Repair the cut by least squares.")
@click.option(
    "--epochs", default=FINE_TUNING_EPOCHS, show_default=True, help="Of fine-tuning; 0 for none."
)
@batch_option
@seed_option
@out_option("The weights file.", required=True)
@json_option
def prune(
    model: str,
    data: str,
    sp: float | None,
    max_gflops: float | None,
    max_latency_ms: float | None,
    profile: str | None,
    runtime: Runtime | None,
    precision: str | None,
    threads: int | None,
    drop: str | None,
    activation: Activation | None,
    epochs: int,
    batch: int,
    seed: int,
    out: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Prune a trained model, refit it and fine-tune it. The cut meets all budgets that are given.

    Example: calfnet prune dense.safetensors --data barn/data.yaml --sp 3 --out small.safetensors
    """
    if not (sp is not None or max_gflops or max_latency_ms):
        raise click.UsageError("Give --sp, --max-gflops or --max-latency-ms.")
    from calfnet.data.letterbox import input_shape
    from calfnet.deploy.profiling import measured_ms
    from calfnet.models.detector import size_of
    from calfnet.models.provenance import unseen
    from calfnet.progress import say
    from calfnet.pruning.pipeline import Request, cut_to_fit
    from calfnet.store.datasets import resolve_dataset
    from calfnet.store.local_runs import LocalRuns
    from calfnet.store.starting import starting_model

    settings = Training(epochs=epochs, batch=batch, seed=seed, learning_rate=FINE_TUNING_RATE)
    given = {name: value for name, value in options.items() if value is not None}
    cut = Cut(sp=1 if sp is None else sp, max_ms=max_latency_ms, **given)
    parts_of(drop or NOTHING)
    check_output(out, model, data, profile)
    dataset = resolve_dataset(data)
    parent = starting_model(model, None, dataset.classes, None, seed)
    parent.require_yolo("pruned")
    dataset = unseen(dataset, parent)
    shape = input_shape(dataset.sizes, parent.imgsz)
    is_timed = max_latency_ms or profile or runtime or precision or threads
    costs = _profile(profile, runtime, precision, threads) if is_timed else None
    multiple = given.get("round", costs.alignment if costs else Cut.round)
    gflops = size_of(parent)["gflops"]
    request = Request(
        cut=replace(
            cut,
            sp=max(cut.sp, gflops / (max_gflops or gflops)),
            round=multiple,
            min_width=given.get("min_width", multiple),
        ),
        drop=drop,
        activation=activation,
        may_train=epochs > 0,
        profile=costs,
        measure=partial(measured_ms, costs, shape) if costs and not profile else None,
        seed=seed,
    )
    runs = LocalRuns()
    adapt = partial(runs.train, dataset=dataset, settings=replace(ADAPTING, batch=batch, seed=seed))
    pruned = runs.train(cut_to_fit(parent, dataset, request, adapt), dataset, settings, is_cut=True)
    runs.finish(pruned, out)
    latency = {"predicted_ms": costs.predict(pruned, shape)} if costs else {}
    if request.measure and max_latency_ms:
        latency["measured_ms"] = request.measure(pruned)
        if latency["measured_ms"] > max_latency_ms:
            say(f"It measures {latency['measured_ms']:.3g} ms here, which is over the budget.")
    _report(pruned, dataset, out, as_json, **latency)


def _profile(
    path: str | None, runtime: Runtime | None, precision: str | None, threads: int | None
) -> "Profile":
    from calfnet.deploy.profiling import load_profile, local_profile

    if not path:
        return local_profile(runtime or "onnx", precision or "fp32", threads)
    profile = load_profile(path)
    for name, asked in {"runtime": runtime, "precision": precision, "threads": threads}.items():
        if asked not in (None, own := getattr(profile, name)):
            raise click.UsageError(f"--{name} is {asked}, but {path} was measured with {own}.")
    return profile


def _report(
    detector: "Detector", dataset: "Dataset", out: Path, as_json: bool, **latency: float
) -> None:
    from calfnet.evaluation.accuracy import evaluate
    from calfnet.evaluation.predictor import torch_predictor
    from calfnet.models.detector import size_of
    from calfnet.training.sparsity import near_zero_share

    size, images = size_of(detector), dataset.split("train")
    result = {"path": out, **size, "train_images": len(images)}
    result["model_labelled"] = sum(image.model_labelled for image in images)
    text = f"{out}: {size['params']:,} parameters, {size['gflops']:.2f} GFLOPs, "
    if dataset.split("val"):
        scores = evaluate(torch_predictor(detector), dataset.split("val"), dataset.classes)
        result |= asdict(scores)
        text += f"validation mAP50 {scores.map50:.3f}, mAP50-95 {scores.map50_95:.3f}"
        text += " (synthetic)" * dataset.synthetic
    else:
        text += "no score, as no validation frame is labelled"
    for name, ms in latency.items():
        text += f", {ms:.2f} ms {name.removesuffix('_ms')}"
    emit(
        {**result, **latency, "near_zero_scales": near_zero_share(detector.network)}, text, as_json
    )

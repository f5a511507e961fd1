"""`calfnet train` and `prune`: one model, on this machine."""

import hashlib
import typing
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from calfnet.cli.destination import check_output
from calfnet.cli.options import (
    data_option,
    max_gflops_option,
    max_latency_option,
    out_option,
    runtime_option,
)
from calfnet.cli.output import emit, json_option
from calfnet.pruning.settings import ALIGNMENT, NOTHING, Cut, Method, Runtime, Scope, parts_of
from calfnet.training.settings import ADAPTING, FINE_TUNING_EPOCHS, FINE_TUNING_RATE, Training

if TYPE_CHECKING:
    from calfnet.data.dataset import Dataset
    from calfnet.models.detector import Detector

batch_option = click.option("--batch", default=Training.batch, show_default=True)
seed_option = click.option("--seed", default=Training.seed, show_default=True)


@click.command()
@click.option(
    "--model",
    default="yolov8n-p2",
    show_default=True,
    help="An architecture, or a model to train on.",
)
@data_option()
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
    data: str,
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
    from calfnet.models.architectures import is_architecture
    from calfnet.store.datasets import resolve_dataset
    from calfnet.store.starting import starting_model

    usual = Training.learning_rate if is_architecture(model) and not weights else FINE_TUNING_RATE
    settings = Training(learning_rate=usual if lr is None else lr, **options)
    check_output(out, model, weights)
    dataset = resolve_dataset(data)
    start = starting_model(model, weights, dataset.classes, imgsz, settings.seed)
    _save(_trained(start, dataset, settings, sr), dataset, out, as_json)


@click.command()
@click.argument("model")
@data_option()
@click.option("--sp", type=float, help="The model's FLOPs over the pruned one's.")
@max_gflops_option
@max_latency_option
@runtime_option("What the latency is measured in, and the widths aligned for.")
@click.option("--drop", default=NOTHING, help="Scales and blocks to remove, as in P2 or P2+blocks.")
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
    "--round", type=int, help="Widths are multiples of this. Default: 8, or what suits --runtime."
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
    runtime: Runtime | None,
    drop: str,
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
    from calfnet.deploy.latency import cut_within
    from calfnet.models.detector import size_of
    from calfnet.progress import say
    from calfnet.pruning.groups import say_whole_blocks
    from calfnet.pruning.prune import Pruner, outline
    from calfnet.store.datasets import resolve_dataset
    from calfnet.store.starting import starting_model

    if options["round"] is None:
        is_timed = runtime or max_latency_ms
        options["round"] = ALIGNMENT[runtime or "onnx"] if is_timed else Cut.round
    options["min_width"] = options["min_width"] or options["round"]
    cut = Cut(sp=1 if sp is None else sp, **options)
    settings = Training(epochs=epochs, batch=batch, seed=seed, learning_rate=FINE_TUNING_RATE)
    check_output(out, model)
    dataset = resolve_dataset(data)
    parent = starting_model(model, None, dataset.classes, None, seed)
    say_whole_blocks(parent.network)
    gflops, images = size_of(parent)["gflops"], dataset.split("train")
    cut = replace(cut, sp=max(cut.sp, gflops / (max_gflops or gflops)), of_gflops=gflops)
    outline(parent, drop).check(cut)
    if parts_of(drop):
        say(f"Dropping {drop}, and training the rest to do without")
        shallower = Pruner(parent, images, seed).shallower(drop)
        parent = _trained(shallower, dataset, replace(ADAPTING, batch=batch, seed=seed))
    pruner = Pruner(parent, images, seed)
    if max_latency_ms:
        cut = cut_within(pruner, cut, max_latency_ms, runtime or "onnx")
    say(f"Cutting to sp {cut.sp:.3g} with {cut.method}" + ", and refitting" * cut.refit)
    pruned = pruner.prune(cut)
    del pruner  # It holds the calibration images.
    _save(_trained(pruned, dataset, settings, is_cut=True), dataset, out, as_json)


def _trained(
    start: "Detector",
    dataset: "Dataset",
    settings: Training,
    sr: float = 0,
    is_cut: bool = False,
) -> "Detector":
    from calfnet.environment import home
    from calfnet.models.weights import weights_digest
    from calfnet.progress import say
    from calfnet.store.checkpoints import drop_checkpoint, stored_checkpoints
    from calfnet.store.objects import FolderStore
    from calfnet.training import loop
    from calfnet.training.fine_tuning import fine_tune
    from calfnet.training.progress import epoch_line
    from calfnet.training.sparsity import Sparsity

    run = dataset.version, weights_digest(start), settings, sr
    key = hashlib.sha256(repr(run).encode()).hexdigest()
    store, latest = FolderStore(home() / "cache" / "unfinished"), {}

    def report(metrics: loop.Metrics) -> None:
        latest.update(metrics)
        say(epoch_line(latest, settings.epochs))

    detector = (fine_tune if is_cut else loop.train)(
        start,
        dataset,
        settings,
        sparsity=Sparsity(sr) if sr else None,
        checkpoints=stored_checkpoints(store, key),
        report=report,
    )
    drop_checkpoint(store, key)
    return detector


def _save(detector: "Detector", dataset: "Dataset", out: Path, as_json: bool) -> None:
    from calfnet.evaluation.accuracy import evaluate
    from calfnet.evaluation.predictor import torch_predictor
    from calfnet.models.detector import size_of
    from calfnet.models.weights import save_detector
    from calfnet.training.sparsity import near_zero_share

    save_detector(detector, out)
    scores = evaluate(torch_predictor(detector), dataset.split("val"), dataset.classes)
    size = size_of(detector)
    result = {"path": out, **size, **asdict(scores), "train_images": len(dataset.split("train"))}
    text = (
        f"{out}: {size['params']:,} parameters, {size['gflops']:.2f} GFLOPs, validation mAP50"
        f" {scores.map50:.3f}, mAP50-95 {scores.map50_95:.3f}" + " (synthetic)" * dataset.synthetic
    )
    emit({**result, "near_zero_scales": near_zero_share(detector.network)}, text, as_json)

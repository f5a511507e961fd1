"""`calfnet info` and `eval`."""

from dataclasses import asdict
from typing import Any

import click

from calfnet.cli.output import emit, json_option, table


@click.command()
@click.argument("model")
@click.option("--classes", type=click.IntRange(1), help="For an architecture's name. Default: 80.")
@json_option
def info(model: str, classes: int | None, as_json: bool) -> None:
    """Parameters and GFLOPs of a model or an architecture, fused, at 640 x 640.

    Example: calfnet info yolov8n-p2 --classes 5
    """
    from calfnet.models.architectures import is_architecture
    from calfnet.models.detector import new_detector, size_of
    from calfnet.models.weights import load_detector
    from calfnet.store.registry import resolve_model

    if is_architecture(model):
        detector = new_detector(model, [str(index) for index in range(classes or 80)])
    elif classes:
        raise click.UsageError("--classes goes with an architecture's name; a model has its own.")
    else:
        detector = load_detector(resolve_model(model))
    size = size_of(detector)
    facts = {
        key: getattr(detector, key) for key in ("architecture", "classes", "imgsz", "synthetic")
    }
    text = f"{detector.architecture}: {size['params']:,} parameters, {size['gflops']:.1f} GFLOPs"
    if not is_architecture(model):
        text += f"\nimgsz {detector.imgsz}; classes: {', '.join(detector.classes)}"
    emit({**size, **facts}, text + "\nTrained on synthetic data." * detector.synthetic, as_json)


@click.command("eval")
@click.argument("model")
@click.option("--data", required=True, help="A folder, zip, data.yaml, s3:// address or name.")
@click.option(
    "--split", type=click.Choice(["train", "val", "test"]), default="val", show_default=True
)
@json_option
def eval(model: str, data: str, split: Any, as_json: bool) -> None:
    """Accuracy of a model or an export: overall, by class and by slice.

    Example: calfnet eval small.safetensors --data barn/data.yaml --split test
    """
    from calfnet.deploy.runtimes import open_predictor
    from calfnet.evaluation.accuracy import match, score, slices
    from calfnet.store.datasets import resolve_dataset
    from calfnet.store.registry import resolve_model

    predictor, dataset = open_predictor(resolve_model(model)), resolve_dataset(data)
    matches = match(predictor, dataset.split(split), dataset.classes)
    scores = score(matches, dataset.classes)
    parts = {name: score(part, dataset.classes) for name, part in slices(matches).items()}
    named = [("all", scores), *scores.classes.items(), *parts.items()]
    columns = ("images", "boxes", "precision", "recall", "map50", "map50_95")
    rows = [[name, *(getattr(row, key, None) for key in columns)] for name, row in named]
    title = f"{split}{', synthetic' * dataset.synthetic}"
    text = table([title, "images", "boxes", "P", "R", "mAP50", "mAP50-95"], rows)
    sliced = {name: asdict(part) for name, part in parts.items()}
    emit({**asdict(scores), "slices": sliced, "split": split}, text, as_json)

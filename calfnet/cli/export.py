"""`calfnet export`."""

from dataclasses import asdict
from pathlib import Path

import click

from calfnet.cli.destination import check_output
from calfnet.cli.options import camera_option
from calfnet.cli.output import emit, json_option

FORMATS = ["onnx", "openvino", "ncnn", "engine", "pt"]


@click.command()
@click.argument("model")
@click.option("--format", type=click.Choice(FORMATS), default="onnx", show_default=True)
@click.option("--out", type=Path, required=True, help="Gets the format's ending if it lacks it.")
@click.option("--data", help="Score the export against its source on this validation split.")
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"]),
    default="fp32",
    show_default=True,
    help="int8 is for onnx and openvino, and needs --data. fp16 is for engine.",
)
@camera_option("the shape of the data's images, else a square")
@json_option
def export(
    model: str,
    format: str,
    out: Path,
    data: str | None,
    precision: str,
    camera: tuple[int, int] | None,
    as_json: bool,
) -> None:
    """Export MODEL, and keep the export only if it behaves like its source.

    Example: calfnet export best.safetensors --format openvino --data barn --out best
    """
    from calfnet.deploy.export import checked_export, destination
    from calfnet.deploy.runtimes import engine_description
    from calfnet.models.weights import load_detector
    from calfnet.store.datasets import resolve_dataset
    from calfnet.store.registry import resolve_model

    out = destination(out, format)
    for file in [out, engine_description(out)] if format == "engine" else [out]:
        check_output(file, model, data)
    detector = load_detector(resolve_model(model))
    dataset = resolve_dataset(data) if data else None
    made = checked_export(
        detector, format, out, precision=precision, dataset=dataset, camera=camera
    )
    check = (
        f"validation mAP50 {made.map50:.3f}, and {made.source_map50:.3f} for its source"
        if dataset
        else f"outputs within {made.difference:.3%} of its source's; --data would score it"
    )
    size = f"imgsz {detector.imgsz}" if format == "pt" else f"input {made.shape[1]}x{made.shape[0]}"
    emit(asdict(made), f"{made.path}: {size}, {check}.", as_json)

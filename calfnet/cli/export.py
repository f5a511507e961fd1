"""`calfnet export` and `bench`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from calfnet.cli.options import runtime_option
from calfnet.cli.output import emit, json_option, table
from calfnet.pruning.settings import Runtime

FORMATS = ["onnx", "openvino", "engine"]


def _frame_size(text: str) -> tuple[int, int]:
    """Height and width from WIDTHxHEIGHT."""
    if not (size := re.fullmatch(r"([1-9]\d*)[x:]([1-9]\d*)", text)):
        raise ValueError(f"{text!r} is not WIDTHxHEIGHT, such as 1920x1080")
    return int(size[2]), int(size[1])


def _camera_option(default: str) -> Any:
    text = f"The camera's frame size, such as 1920x1080. Default: {default}."
    return click.option("--camera", type=_frame_size, metavar="WxH", help=text)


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
    help="int8 is for openvino and needs --data. fp16 is for engine.",
)
@_camera_option("the shape of the data's images, else a square")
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
    from calfnet.deploy.export import checked_export
    from calfnet.models.weights import load_detector
    from calfnet.store.datasets import resolve_dataset
    from calfnet.store.registry import resolve_model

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
    emit(asdict(made), f"{made.path}: input {made.shape[1]}x{made.shape[0]}, {check}.", as_json)


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option("--sweep", help="Time this sweep's finalists instead, and choose its best anew.")
@runtime_option("What weights and architectures run in, at float32. An export runs as it is.")
@_camera_option("a square")
@click.option("--threads", type=click.IntRange(1), help="Default: every core.")
@click.option("--seconds", type=click.FloatRange(0), default=3, help="To time each model for.")
@json_option
def bench(
    models: tuple[str, ...],
    sweep: str | None,
    runtime: Runtime | None,
    camera: tuple[int, int] | None,
    threads: int | None,
    seconds: float,
    as_json: bool,
) -> None:
    """Time one frame through each MODEL on this device, without decoding and NMS.

    Example: calfnet bench yolov8n best.safetensors --camera 1920x1080
    """
    if bool(models) == bool(sweep) or (sweep and camera):
        raise click.UsageError("Give models, or else --sweep, whose data sets the frame's shape.")
    if sweep:
        from calfnet.cli.sweep import summarise
        from calfnet.sweep.finalists import choose_here

        emit(*summarise(choose_here(sweep, runtime, threads)), as_json)
        return

    import torch

    from calfnet.deploy.latency import time_models
    from calfnet.store.registry import resolve_model

    threads = threads or torch.get_num_threads()
    paths = [resolve_model(model) for model in models]
    timed = time_models(paths, runtime or "onnx", camera, threads, seconds)
    rows = [{"model": model, **row} for model, row in zip(models, timed, strict=True)]
    text = table(list(rows[0]), [list(row.values()) for row in rows])
    emit({"threads": threads, "models": rows}, text, as_json)

"""`calfnet bench`."""

import click

from calfnet.cli.options import camera_option, runtime_option
from calfnet.cli.output import emit, json_option, table
from calfnet.pruning.settings import Runtime


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option("--sweep", help="Time this sweep's finalists instead, and choose its best anew.")
@runtime_option("What weights and architectures run in, at float32. An export runs as it is.")
@camera_option("a square")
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
        from calfnet.cli.sweep import bench_sweep

        bench_sweep(sweep, runtime, None, threads, as_json)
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

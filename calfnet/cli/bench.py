"""`calfnet bench`."""

from pathlib import Path

import click

from calfnet.cli.destination import check_output
from calfnet.cli.options import camera_option, precision_option, runtime_option
from calfnet.cli.output import emit, json_option, table
from calfnet.pruning.settings import Runtime


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option("--sweep", help="Time this sweep's finalists instead, and choose its best anew.")
@click.option(
    "--save-profile",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Measure what layers cost here instead, for --profile on sweep and prune. Takes 90 s.",
)
@runtime_option("What weights and architectures run in. An export runs as it is.")
@precision_option("What they run at. Default: fp32, or the sweep's own.")
@camera_option("a square")
@click.option("--threads", type=click.IntRange(1), help="Default: every core.")
@click.option("--seconds", type=click.FloatRange(0), default=3, help="To time each model for.")
@json_option
def bench(
    models: tuple[str, ...],
    sweep: str | None,
    save_profile: Path | None,
    runtime: Runtime | None,
    precision: str | None,
    camera: tuple[int, int] | None,
    threads: int | None,
    seconds: float,
    as_json: bool,
) -> None:
    """Time one frame through each MODEL on this device, without decoding and NMS.

    Example: calfnet bench yolov8n best.safetensors --camera 1920x1080
    """
    if sum(map(bool, (models, sweep, save_profile))) != 1:
        raise click.UsageError("Give one of these: models, --sweep or --save-profile.")
    if camera and not models:
        raise click.UsageError(
            "--camera is for models. A sweep's data sets its shape, and a profile holds for all."
        )
    if sweep:
        from calfnet.cli.sweep import bench_sweep

        bench_sweep(sweep, runtime, precision, threads, as_json)
        return

    from calfnet.deploy.latency import time_models
    from calfnet.deploy.runtimes import default_threads
    from calfnet.store.registry import resolve_model

    threads = threads or default_threads()
    runtime, precision = runtime or "onnx", precision or "fp32"
    if save_profile:
        _save_profile(save_profile, runtime, precision, threads, as_json)
        return
    paths = [resolve_model(model) for model in models]
    timed = time_models(paths, runtime, precision, camera, threads, seconds)
    rows = [{"model": model, **row} for model, row in zip(models, timed, strict=True)]
    text = table(list(rows[0]), [list(row.values()) for row in rows])
    emit({"threads": threads, "models": rows}, text, as_json)


def _save_profile(path: Path, runtime: str, precision: str, threads: int, as_json: bool) -> None:
    from calfnet.deploy.profiling import THOROUGH_SECONDS, measure_profile, save_profile

    check_output(path, option="--save-profile")
    profile = measure_profile(runtime, precision, threads, THOROUGH_SECONDS)
    save_profile(profile, path)
    facts = {"runtime": runtime, "precision": precision, "threads": threads}
    text = f"{path}: {runtime} at {precision} on {profile.device}, threads: {threads}"
    emit({"path": path, "device": profile.device, **facts}, text, as_json)

"""`calfnet monitor`, which jobs/monitor_archive.py runs on a Ray cluster, and `calfnet score`."""

from contextlib import closing
from datetime import datetime
from functools import partial
from pathlib import Path

import click

from calfnet.cli.output import emit, json_option, table
from calfnet.errors import CalfnetError


class _NoPermission(click.ClickException):
    """Its own status tells a service manager not to restart, and so try the password again."""

    exit_code = 77


@click.command()
@click.argument("videos", metavar="[VIDEO]...", nargs=-1, envvar="CALFNET_CAMERAS")
@click.option("--model", help="Weights, an export or models:/name@alias. Default: the last run's.")
@click.option(
    "--out", required=True, type=Path, help="The folder of results, which later runs add to."
)
@click.option("--every", type=float, help="Seconds between the frames that the model sees: 0.5.")
@click.option(
    "--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Change a threshold."
)
@click.option(
    "--zones", type=Path, metavar="FILE", help="Masks and named zones, as drawn on zones.html."
)
@click.option(
    "--pattern",
    "patterns",
    multiple=True,
    help="How your recorder names its files: '{camera}_%d.%m.%Y_%H%M%S'.",
)
@click.option(
    "--start",
    type=click.DateTime(),
    metavar="TIME",
    help="When one undated file began: '2024-06-12 15:30:00'.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    help="Stop watching streams after this long.",
)
@click.option(
    "--annotate", is_flag=True, help="Also write the frames that the model saw, with boxes."
)
@click.option("--boris", is_flag=True, help="Also write a project for BORIS.")
@click.option(
    "--webhook", metavar="URL", envvar="CALFNET_WEBHOOK", help="POST each mounting event here."
)
@click.option(
    "--notify",
    "urls",
    metavar="URL",
    multiple=True,
    envvar="CALFNET_NOTIFY",
    help="Send each mount's picture to this Apprise address, such as ntfys://ntfy.sh/TOPIC.",
)
@click.option(
    "--cooldown",
    type=click.FloatRange(0),
    default=60.0,
    show_default=True,
    help="The least seconds between a camera's messages about mounts.",
)
@click.option(
    "--down-after",
    type=click.FloatRange(10),
    default=600.0,
    show_default=True,
    help="Seconds unobserved, after which a message says that a camera is down.",
)
@click.option("--ray", "on_ray", is_flag=True, help="Spread the files over a Ray cluster.")
@json_option
def monitor(
    videos: tuple[str, ...],
    model: str | None,
    out: Path,
    every: float | None,
    assignments: tuple[str, ...],
    zones: Path | None,
    patterns: tuple[str, ...],
    start: datetime | None,
    seconds: float | None,
    annotate: bool,
    boris: bool,
    webhook: str | None,
    urls: tuple[str, ...],
    cooldown: float,
    down_after: float,
    on_ray: bool,
    as_json: bool,
) -> None:
    """Turn video into time budgets, bouts, visits and mounting events.

    VIDEO is a file, a folder or an rtsp:// address, and NAME=VIDEO names its camera. Run it again
    to resume, or to add new files: nothing is counted twice. Other zones or thresholds are
    applied to all the footage so far, and need no VIDEO.

    Example: calfnet monitor recordings/ --model best.safetensors --out results/
    """
    from calfnet.deploy.runtimes import runtime_of
    from calfnet.monitor import run
    from calfnet.monitor.alerts.notify import Alerts
    from calfnet.monitor.footage.logins import LoginRefusedError

    path, name = Path(model).expanduser() if model else None, ""
    if model and model.startswith("models:"):
        from calfnet.store.registry import resolve_model

        path, name = resolve_model(model), model
    spread = None
    if on_ray:
        from calfnet.services.tasks import map_on_ray

        spread = partial(map_on_ray, gpu=not path or runtime_of(path) in ("torch", "engine"))
    try:
        result = run.monitor(
            videos,
            path,
            out,
            [f"every={every}"] * (every is not None) + list(assignments),
            model_name=name,
            zones=zones,
            patterns=patterns,
            start=start,
            seconds=seconds,
            annotate=annotate,
            boris=boris,
            webhook=webhook,
            alerts=Alerts(urls, cooldown, down_after) if urls else None,
            spread=spread,
        )
    except LoginRefusedError as error:
        raise _NoPermission(str(error)) from None
    columns = ["camera", "observed_seconds", "unobserved_seconds", "events"]
    rows = table(columns, [[camera[key] for key in columns] for camera in result["cameras"]])
    emit(result, f"{rows}\nOpen {result['timeline']}", as_json)


@click.command()
@click.argument("results", type=Path)
@click.argument("log", type=Path)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=2.0,
    show_default=True,
    help="Seconds by which the observer's clock may differ.",
)
@click.option(
    "--from", "since", metavar="TIME", help="When the observer began, if not at the start."
)
@click.option("--to", "until", metavar="TIME", help="When the observer stopped.")
@click.option(
    "--camera", "cameras", multiple=True, help="One that was watched. Default: those in LOG."
)
@click.option(
    "--behaviour", "behaviours", multiple=True, help="One of LOG's behaviours that is a mount."
)
@click.option(
    "--column",
    "columns",
    metavar="NAME=ROLE",
    multiple=True,
    help="What a column holds: start, end, duration, date, camera, video, behaviour or ignore.",
)
@click.option(
    "--negatives", type=Path, help="A folder for the frames of false alarms, as a dataset."
)
@json_option
def score(
    results: Path,
    log: Path,
    tolerance: float,
    since: str | None,
    until: str | None,
    cameras: tuple[str, ...],
    behaviours: tuple[str, ...],
    columns: tuple[str, ...],
    negatives: Path | None,
    as_json: bool,
) -> None:
    """Score the mounting events in a monitor's RESULTS against an observer's LOG: CSV or .xlsx.

    Example: calfnet score results/ mounts.csv --negatives negatives/
    """
    from calfnet.cli.destination import check_output
    from calfnet.monitor.reports.tables import TIMES, times, write_table
    from calfnet.monitor.storage.database import ResultsDatabase
    from calfnet.monitor.storage.results import SCORE
    from calfnet.monitor.validation import scoring
    from calfnet.monitor.validation.negatives import write_negatives
    from calfnet.monitor.validation.observer_log import read_log

    with closing(ResultsDatabase(results)) as database:
        check_output(results / SCORE, log, option="RESULTS")
        if not database.settings.mounting:
            raise CalfnetError(
                f"the model of {results} has no class for mounting, and so no events."
            )
        roles = dict(column.rpartition("=")[::2] for column in columns)
        logged = read_log(log, database, roles, behaviours, since)
        scored = scoring.score(database, logged, tolerance, since, until, cameras)
        figures = scored.figures()
        rows = (
            (
                v.camera.name,
                v.kind,
                *times(v.camera, *v.span),
                v.sighting and v.sighting.line,
                v.event and v.event.clip,
            )
            for v in scored.outcomes
        )
        try:
            write_table(results / SCORE, f"camera,outcome,{TIMES},log_line,clip", rows)
            if negatives:
                figures["negatives"] = write_negatives(database, scored.outcomes, negatives)
        except OSError as error:
            raise CalfnetError(f"cannot write {error.filename}: {error.strerror}.") from error
    text = table(list(figures), [list(figures.values())])
    emit(
        {**figures, "path": results / SCORE},
        f"{text}\nEach is listed in {results / SCORE}",
        as_json,
    )

"""`calfnet monitor`, which jobs/monitor_archive.py runs on a Ray cluster, and `calfnet score`."""

from contextlib import closing
from datetime import datetime
from pathlib import Path

import click

from calfnet.cli.output import emit, json_option, table
from calfnet.errors import CalfnetError


@click.command()
@click.argument("videos", metavar="VIDEO...", nargs=-1, required=True, envvar="CALFNET_CAMERAS")
@click.option("--model", required=True, help="Weights, an export or models:/name@alias.")
@click.option(
    "--out", required=True, type=Path, help="The folder of results, which later runs add to."
)
@click.option("--every", type=float, help="Seconds between the frames that the model sees: 0.5.")
@click.option(
    "--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Change a threshold."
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
@click.option("--ray", "on_ray", is_flag=True, help="Spread the files over a Ray cluster.")
@json_option
def monitor(
    videos: tuple[str, ...],
    model: str,
    out: Path,
    every: float | None,
    assignments: tuple[str, ...],
    start: datetime | None,
    seconds: float | None,
    annotate: bool,
    boris: bool,
    webhook: str | None,
    on_ray: bool,
    as_json: bool,
) -> None:
    """Turn video into time budgets, bouts, visits and mounting events.

    VIDEO is a file, a folder or an rtsp:// address, and NAME=VIDEO names its camera. Run it again
    to resume, or to add new files: nothing is counted twice.

    Example: calfnet monitor recordings/ --model best.safetensors --out results/
    """
    from calfnet.monitor.settings import Settings

    settings = (Settings() if every is None else Settings(every=every)).assigned(assignments)

    from calfnet.monitor import run
    from calfnet.store.registry import resolve_model

    spread = None
    if on_ray:
        from calfnet.services.tasks import map_on_ray

        spread = map_on_ray
    result = run.monitor(
        videos,
        resolve_model(model),
        out,
        settings,
        start=start,
        seconds=seconds,
        annotate=annotate,
        boris=boris,
        webhook=webhook,
        spread=spread,
    )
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
    negatives: Path | None,
    as_json: bool,
) -> None:
    """Score the mounting events in a monitor's RESULTS against an observer's LOG, a CSV.

    Example: calfnet score results/ mounts.csv --negatives negatives/
    """
    from calfnet.cli.destination import check_output
    from calfnet.monitor import scoring
    from calfnet.monitor.ledger import Ledger
    from calfnet.monitor.negatives import write_negatives
    from calfnet.monitor.results import SCORE
    from calfnet.monitor.tables import TIMES, times, write_table

    with closing(Ledger(results)) as ledger:
        check_output(results / SCORE, log)
        scored = scoring.score(ledger, log, tolerance, since, until, cameras)
        figures = scored.figures()
        rows = (
            (
                v.camera.name,
                v.outcome,
                *times(v.camera, *v.span),
                v.sighting and v.sighting.line,
                v.event and v.event.clip,
            )
            for v in scored.verdicts
        )
        try:
            write_table(results / SCORE, f"camera,outcome,{TIMES},log_line,clip", rows)
            if negatives:
                figures["negatives"] = write_negatives(ledger, scored.verdicts, negatives)
        except OSError as error:
            raise CalfnetError(f"cannot write {error.filename}: {error.strerror}.") from error
    text = table(list(figures), [list(figures.values())])
    emit(
        {**figures, "path": results / SCORE},
        f"{text}\nEach is listed in {results / SCORE}",
        as_json,
    )

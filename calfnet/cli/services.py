"""`calfnet up`, `down`, `ui` and `doctor`."""

import os

import click

from calfnet.cli.output import emit, json_option, table
from calfnet.errors import CalfnetError


@click.command()
@click.option("--s3", is_flag=True, help="Also start SeaweedFS, and use it as the store.")
@json_option
def up(s3: bool, as_json: bool) -> None:
    """Start Ray and MLflow on this machine's loopback, until `calfnet down`.

    Later commands and submitted jobs find them by themselves. Jobs run in this folder.

    Example: calfnet up --s3 && ray job submit jobs/prune_sweep.py
    """
    from calfnet.progress import say
    from calfnet.services.stack import bring_up
    from calfnet.store.objects import open_store

    servers = bring_up(["ray", "mlflow", "s3"] if s3 else ["ray", "mlflow"])
    result = {
        **{str(name): server.url for name, server in servers.items()},
        "store": open_store().uri,
        "folder": servers["ray"].details["folder"],
    }
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "CALFNET_STORE"):
        if os.environ.get(name):
            say(f"{name} is set, and goes before these servers. Unset it, then restart them.")
    emit(result, table(["what", "where"], list(result.items())), as_json)


@click.command()
@json_option
def down(as_json: bool) -> None:
    """End the servers that `calfnet up` or `ui` started, and their jobs. Their data stays.

    Example: calfnet down
    """
    from calfnet.services.stack import bring_down

    stopped = bring_down()
    text = f"Stopped {', '.join(stopped)}." if stopped else "Nothing was running."
    emit({"stopped": stopped}, text, as_json)


@click.command()
@json_option
def ui(as_json: bool) -> None:
    """Print the address of the latest sweep's trials in MLflow, and start MLflow if need be.

    `calfnet down` ends it.

    Example: calfnet ui
    """
    from calfnet.services.stack import bring_up
    from calfnet.store.sweep_runs import sweep_runs, trials_page
    from calfnet.store.tracking import EXPERIMENT, connect_tracking

    if not os.environ.get("MLFLOW_TRACKING_URI"):
        bring_up(["mlflow"])
    tracker = connect_tracking()
    with tracker.explained():
        latest = sweep_runs(tracker)[:1]
        url = trials_page(tracker, latest[0].info.run_id) if latest else tracker.page(EXPERIMENT)
    if not url:
        raise CalfnetError(
            f"MLFLOW_TRACKING_URI names the database {tracker.uri}, which has no pages. "
            "Unset it, or serve that database with `mlflow server --backend-store-uri`."
        )
    emit({"url": url}, url, as_json)


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check Ray, and the GPUs, the store and MLflow from each of its nodes. Say what to fix.

    Example: ray job submit -- calfnet doctor
    """
    from calfnet.services.doctor import examine

    findings = examine()
    faults = [finding for finding in findings if not finding.ok]
    rows = [(one.where, one.part, "ok" if one.ok else "FAULT", one.detail) for one in findings]
    result = {"ok": not faults, "checks": [finding._asdict() for finding in findings]}
    emit(result, table(["where", "what", "state", "detail"], rows), as_json)
    if faults:
        raise CalfnetError(f"{len(faults)} of {len(findings)} checks failed. {faults[0].detail}")

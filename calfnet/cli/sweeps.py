"""`calfnet sweeps`: list, follow and delete sweeps."""

from datetime import datetime

import click

from calfnet.cli.output import emit, json_option, table
from calfnet.errors import CalfnetError


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def sweeps(context: click.Context, as_json: bool) -> None:
    """List the sweeps, the newest first.

    Example: calfnet sweeps
    """
    if context.invoked_subcommand:
        context.default_map = {name: {"as_json": as_json} for name in sweeps.commands}
        return
    from calfnet.store.sweep_runs import sweep_runs
    from calfnet.store.tracking import connect_tracking

    tracker = connect_tracking()
    with tracker.explained():
        runs = sweep_runs(tracker)
    rows = [
        {
            "name": run.info.run_name,
            "state": run.info.status.lower(),
            "started": f"{datetime.fromtimestamp(run.info.start_time / 1000):%Y-%m-%d %H:%M}",
            "task": run.data.tags.get("calfnet.task"),
            **{key: run.data.metrics.get(key) for key in ("best_val_map50", "best_latency_ms")},
            "run_id": run.info.run_id,
        }
        for run in runs
    ]
    header = ["sweep", "state", "started", "registers as", "best's val mAP50", "ms", "run id"]
    text = table(header, [list(row.values()) for row in rows]) if rows else "There are no sweeps."
    emit({"sweeps": rows}, text, as_json)


@sweeps.command()
@click.argument("name")
@json_option
def show(name: str, as_json: bool) -> None:
    """Print a sweep's trials, as far as they have come.

    Example: calfnet sweeps show barn-3fa2c1
    """
    from calfnet.cli.sweep import summarise
    from calfnet.store.objects import open_store
    from calfnet.store.sweep_runs import find_sweep, trials_page
    from calfnet.store.tracking import connect_tracking
    from calfnet.sweep.cache import StageCache
    from calfnet.sweep.records import sweep_of

    tracker, store = connect_tracking(), open_store()
    with tracker.explained():
        run = find_sweep(tracker, name)
        sweep = sweep_of(store, run)
        sweep.url = trials_page(tracker, run.info.run_id)
    sweep.weights = StageCache(store).weights(sweep.best.weights) if sweep.best else None
    emit(*summarise(sweep, run.info.status.lower()), as_json)


@sweeps.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Delete a sweep that still shows as running.")
@json_option
def delete(name: str, force: bool, as_json: bool) -> None:
    """Delete a sweep, its runs, and the stored models that no other sweep needs.

    Registered models and datasets stay.

    Example: calfnet sweeps delete barn-3fa2c1
    """
    from calfnet.store.objects import open_store
    from calfnet.store.sweep_runs import delete_runs, find_sweep, sweep_runs
    from calfnet.store.tracking import connect_tracking
    from calfnet.sweep.cache import StageCache
    from calfnet.sweep.study import delete_databases

    tracker = connect_tracking()
    with tracker.explained():
        run = find_sweep(tracker, name)
        if len(ids := [r.info.run_id for r in sweep_runs(tracker) if r.info.run_name == name]) > 1:
            raise CalfnetError(
                f"{len(ids)} sweeps are named {name}. Give one's id: {', '.join(ids)}."
            )
        if run.info.status == "RUNNING" and not force:
            raise CalfnetError(
                f"{name} is running. Stop it, or if its driver is lost, add --force."
            )
        objects = StageCache(open_store()).release(run.data.tags["calfnet.key"])
        delete_databases(run.data.tags["calfnet.key"])
        runs = delete_runs(tracker, run)
    result = {"deleted": run.info.run_name, "runs": runs, "objects": objects}
    emit(result, f"Deleted {run.info.run_name}: {runs} runs and {objects} stored objects.", as_json)

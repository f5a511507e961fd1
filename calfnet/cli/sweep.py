"""`calfnet sweep`, which is also jobs/prune_sweep.py."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from calfnet.cli.options import (
    POSITIVE,
    data_option,
    max_gflops_option,
    max_latency_option,
    recipe_option,
    runtime_option,
    set_option,
)
from calfnet.cli.output import emit, json_option, table
from calfnet.errors import CalfnetError

if TYPE_CHECKING:
    from calfnet.sweep.recipe import Recipe
    from calfnet.sweep.result import Sweep
    from calfnet.sweep.trial import Trial

COLUMNS = {
    "name": "trial",
    "state": "state",
    "speedup": "sp",
    "gflops": "GFLOPs",
    "params": "params",
    "val_map50": "val mAP50",
    "val_map50_95": "val mAP50-95",
    "test_map50": "test mAP50",
    "latency_ms": "ms",
    "front": "front",
}
# Options that are short for `--set`.
SETTINGS = {
    "runtime": "best.runtime",
    "max_latency_ms": "best.max_latency_ms",
    "max_gflops": "best.max_gflops",
    "max_minutes": "max_minutes",
}


@click.command()
@recipe_option
@data_option(required=False)
@click.option("--name", help="The sweep's name in MLflow.")
@click.option(
    "--model", help="An architecture, or a trained model to prune with no dense training."
)
@click.option("--weights", help="Pretrained weights to start dense training from.")
@runtime_option("What models are timed in, and their widths aligned for.")
@max_latency_option
@max_gflops_option
@click.option("--max-minutes", type=POSITIVE, help="Then stop, and choose the best so far.")
@set_option
@click.option("--dry-run", is_flag=True, help="Print the stages and their epochs, and stop.")
@json_option
def sweep(
    recipe: str | None, assignments: list[str], dry_run: bool, as_json: bool, **options: str | None
) -> None:
    """Search for the fastest model that keeps its accuracy. Run it again to resume.

    With no --recipe or --data, it runs calfnet.yaml if this folder has one, else the demo.

    Example: calfnet sweep --data barn/data.yaml --set imgsz=320 --set search.sp=3,5,8
    """
    from calfnet.progress import say
    from calfnet.sweep.loading import choose_recipe, load_recipe
    from calfnet.sweep.recipe import DEMO_DATA

    source = choose_recipe(recipe, options["data"])
    short = [f"{key}={value}" for name, key in SETTINGS.items() if (value := options.pop(name))]
    settings = load_recipe(source, [*assignments, *short], **options)
    say(f"Recipe: {source}" + ", on the synthetic pen" * (settings.data == DEMO_DATA))
    if dry_run:
        _show_plan(settings, as_json)
        return

    from calfnet.store.registry import promote
    from calfnet.sweep.pipeline import run_sweep

    result = run_sweep(settings)
    summary, text = summarise(result)
    refusal = None
    if result.best and (settings.promote or (settings.data == DEMO_DATA and not settings.task)):
        try:
            promoted = promote(result.run_id)
            summary["promoted"] = promoted._asdict()
            text += f"\nPromoted: models:/{promoted.name}@champion is version {promoted.version}."
        except CalfnetError as error:
            refusal = CalfnetError(f"the best model was not promoted: {error}")
    elif result.best:
        text += f"\nTo promote it: calfnet promote {shlex.quote(result.name)}"
    emit(summary, text, as_json)
    if refusal:
        raise refusal


def bench_sweep(
    name: str, runtime: Any, precision: str | None, threads: int | None, as_json: bool
) -> None:
    """`calfnet bench --sweep`."""
    from calfnet.sweep.finalists import choose_here

    emit(*summarise(choose_here(name, runtime, threads)), as_json)


def _show_plan(recipe: "Recipe", as_json: bool) -> None:
    from calfnet.models.architectures import is_architecture
    from calfnet.sweep.recipe import DENSE

    search = recipe.search
    candidates = search.candidates()
    parents = {each.parent for each in candidates} - {DENSE}
    first, *longer = recipe.sparse_lengths
    growing = sum(parent.sr > 0 for parent in parents)
    sparse = [(len(parents), first), *((growing, epochs) for epochs in longer)]
    stages = [
        ("dense", int(is_architecture(recipe.model)), recipe.dense.epochs),
        *(("sparsity", count, epochs) for count, epochs in sparse if count),
        *[("screen", len(candidates), 0)] * search.screens,
        ("prune and fine-tune", min(search.trials, len(candidates)), recipe.finetune.epochs),
    ]
    total = sum(trials * epochs for _, trials, epochs in stages)
    plan = [dict(zip(("stage", "trials", "epochs"), stage, strict=True)) for stage in stages]
    choices = (
        f"{key} {', '.join(map(str, getattr(search, key)))}"
        for key in ("sp", "sr", "method", "drop")
    )
    text = [table(["stage", "trials", "epochs each"], stages), *choices, f"{total} epochs at most."]
    emit({"stages": plan, "epochs": total, "settings": asdict(recipe)}, "\n".join(text), as_json)


def summarise(result: "Sweep") -> tuple[dict[str, Any], str]:
    """The outcome for programs, with every trial, and for people."""
    dense = result.trials[0].metrics["gflops"]

    def row(trial: "Trial") -> dict[str, Any]:
        chosen = trial.candidate._asdict() if trial.candidate else {"sr": trial.stage.sr}
        speedup = dense / trial.metrics["gflops"] if trial.output else None
        labels = {"name": trial.name, "stage": trial.stage.kind, "state": trial.state}
        chosen["front"] = trial.name in result.front
        return {**labels, "reason": trial.reason, **chosen, "speedup": speedup, **trial.metrics}

    summary = {
        "name": result.name,
        "run_id": result.run_id,
        "synthetic": result.synthetic,
        "verdict": result.verdict,
        "best": result.best and {**row(result.best), "weights": result.weights},
        "trials": [row(trial) for trial in result.trials],
    }

    def cells(fields: dict[str, Any]) -> list[Any]:
        # Only the finalists were timed side by side.
        latency = fields["latency_ms"] if "finalist" in fields else None
        fields |= {"latency_ms": latency, "front": "yes" if fields["front"] else None}
        return [fields.get(key) for key in COLUMNS]

    lines = [
        f"Sweep {result.name}" + ", on synthetic data" * result.synthetic,
        table(list(COLUMNS.values()), [cells(row(trial)) for trial in result.listed]),
        f"Timed in {result.goal.runtime} on {result.device}.",
        result.verdict,
        *([f"Weights: {result.weights}"] if result.weights else []),
        f"Runs: {result.url or 'calfnet ui'}",
        f"Report: calfnet report {shlex.quote(result.name)}",
    ]
    return summary, "\n".join(lines)

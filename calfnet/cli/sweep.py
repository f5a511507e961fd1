"""`calfnet sweep`, which is also jobs/prune_sweep.py."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from calfnet.cli.options import (
    POSITIVE,
    data_option,
    footage_options,
    max_gflops_option,
    max_latency_option,
    precision_option,
    profile_option,
    recipe_option,
    runtime_option,
    set_option,
)
from calfnet.cli.output import emit, json_option, show_stages, table
from calfnet.errors import CalfnetError

if TYPE_CHECKING:
    from calfnet.sweep.recipe import Recipe
    from calfnet.sweep.records import Sweep, Trial

COLUMNS = {
    "name": "trial",
    "state": "state",
    "epoch": "epoch",
    "speedup": "sp",
    "gflops": "GFLOPs",
    "params": "params",
    "val_map50": "val mAP50",
    "val_map50_95": "val mAP50-95",
    "test_map50": "test mAP50",
    "predicted_ms": "predicted ms",
    "latency_ms": "ms",
    "front": "front",
}
# Options that are short for `--set`.
SETTINGS = {
    "runtime": "best.runtime",
    "precision": "best.precision",
    "profile": "best.profile",
    "max_latency_ms": "best.max_latency_ms",
    "max_gflops": "best.max_gflops",
    "max_minutes": "max_minutes",
}


@click.command()
@recipe_option
@data_option(required=False)
@footage_options
@click.option("--name", help="The sweep's name in MLflow.")
@click.option(
    "--model", help="An architecture, or a trained model to prune with no dense training."
)
@click.option("--weights", help="Pretrained weights to start dense training from.")
@runtime_option("What models are timed in, and their widths aligned for.")
@precision_option("What models are timed and judged in. Default: int8, where the runtime has it.")
@profile_option
@max_latency_option
@max_gflops_option
@click.option("--max-minutes", type=POSITIVE, help="Then stop, and choose the best so far.")
@set_option
@click.option("--dry-run", is_flag=True, help="Check the data, print the stages, and stop.")
@json_option
def sweep(
    recipe: str | None, assignments: list[str], dry_run: bool, as_json: bool, **options: Any
) -> None:
    """Search for the fastest model that keeps its accuracy. Run it again to resume.

    With no --recipe or --data, it runs calfnet.yaml if this folder has one, else the demo.

    Example: calfnet sweep --data barn/data.yaml --set imgsz=320 --set search.sp=3..20
    """
    from calfnet.data.loading import DEMO_DATA
    from calfnet.progress import say
    from calfnet.sweep.loading import choose_recipe, dataset_of, load_recipe

    source = choose_recipe(recipe, options["data"])
    short = [f"{key}={value}" for name, key in SETTINGS.items() if (value := options.pop(name))]
    settings = load_recipe(source, [*assignments, *short], **options)
    say(f"Recipe: {source}" + ", on the synthetic pen" * (settings.data == DEMO_DATA))
    if dry_run:
        if settings.data not in (None, DEMO_DATA):
            dataset_of(settings)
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

    given = {key: value for key, value in [("runtime", runtime), ("precision", precision)] if value}
    emit(*summarise(choose_here(name, threads=threads, **given)), as_json)


def _show_plan(recipe: "Recipe", as_json: bool) -> None:
    import math

    from calfnet.models.architectures import is_architecture
    from calfnet.sweep.recipe import FEWEST_TRIALS, Range, ends

    search = recipe.search
    keys = ("sp", "sr", "method", "drop")
    options = {key: getattr(search, key) for key in keys} | search.settings
    options["activation"] = recipe.activations

    def count(*names: str) -> float:
        chosen = [options[name] for name in options if name.startswith(names)]
        has_range = any(isinstance(option, Range) for each in chosen for option in each)
        return math.inf if has_range else math.prod(map(len, chosen))

    def epochs(stage: str) -> int:
        return max(ends(options.get(f"{stage}.epochs", [getattr(recipe, stage).epochs])))

    sizes, trials = len({0, *search.imgsz}), search.trials or FEWEST_TRIALS
    penalties = 1 + ("depgraph" in search.method and len(search.method) > 1)
    parents = (
        count("sr", "drop", "activation", "sparse.") * sizes * penalties
        - (0 in search.sr) * penalties
    )
    stages = [
        (
            "dense",
            int(min(count("dense."), FEWEST_TRIALS)) * is_architecture(recipe.model),
            epochs("dense"),
        ),
        (
            "sparsity",
            int(min(parents, trials) if parents < math.inf else 2 + trials // 8),
            epochs("sparse"),
        ),
        ("prune and fine-tune", int(min(trials, count("") * sizes)), epochs("finetune")),
    ]
    notes = [f"{key} {', '.join(map(str, each))}" for key, each in options.items()]
    notes += ["A larger cluster runs more trials."] * (not search.trials)
    show_stages(stages, notes, {"settings": asdict(recipe)}, as_json)


def summarise(result: "Sweep", state: str = "finished") -> tuple[dict[str, Any], str]:
    """The outcome for programs and for people."""
    from calfnet.sweep.study import study_address

    def row(trial: "Trial") -> dict[str, Any]:
        gflops = trial.metrics.get("gflops")
        speedup = (
            result.dense.metrics["gflops"] / gflops if gflops and result.dense.weights else None
        )
        labels = {
            "name": trial.name,
            "stage": trial.kind,
            "state": trial.state,
            "reason": trial.reason,
        }
        facts = {"front": trial.name in result.front, "speedup": speedup}
        return labels | trial.settings | facts | trial.metrics

    summary = {
        "name": result.name,
        "state": state,
        "run_id": result.run_id,
        "synthetic": result.synthetic,
        "verdict": result.verdict,
        "best": result.best and {**row(result.best), "weights": result.weights},
        "trials": [row(trial) for trial in result.trials],
        "study": study_address(result),
    }

    def cells(fields: dict[str, Any]) -> list[Any]:
        fields["front"] = "yes" if fields["front"] else None
        fields["latency_ms"] = fields["latency_ms"] if "finalist" in fields else None
        return [fields.get(key) for key in COLUMNS]

    goal = result.goal
    ending = [
        f"Timed in {goal.runtime} on {result.device}: at {goal.shipped_precision},"
        " and the dense model at fp32.",
        *[f"Chosen by the predicted times for {(result.profile or {}).get('device')}."]
        * (result.cost == "predicted_ms"),
        result.verdict,
        *([f"Weights: {result.weights}"] if result.weights else []),
        f"Report: calfnet report {shlex.quote(result.name)}",
    ]
    lines = [
        f"Sweep {result.name}" + ", on synthetic data" * result.synthetic + f": {state}",
        table(list(COLUMNS.values()), [cells(row(trial)) for trial in result.trials]),
        *ending * bool(result.verdict),
        f"Runs: {result.url or 'calfnet ui'}",
        f"Study: {summary['study']}",
    ]
    return summary, "\n".join(lines)

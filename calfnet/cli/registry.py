"""`calfnet promote` and `rollback`."""

from typing import TYPE_CHECKING

import click

from calfnet.cli.output import emit, json_option

if TYPE_CHECKING:
    from calfnet.store.registry import Promotion


@click.command()
@click.argument("source", metavar="[SWEEP|FILE]", required=False)
@click.option("--trial", metavar="NAME", help="A trial of the sweep. Default: its best.")
@click.option("--data", help="For FILE: the dataset whose validation split judges it.")
@click.option("--task", help="For FILE: register it as calfnet-TASK. Default: the data's name.")
@click.option("--force", is_flag=True, help="Promote a model that is worse than the champion.")
@json_option
def promote(
    source: str | None,
    trial: str | None,
    data: str | None,
    task: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Register the best model of SWEEP, or a weights file, and make it its task's champion.

    SWEEP is a sweep's name or run id, by default the latest that finished. A model that scores
    below the champion, overall, on a class or on a slice, is refused.

    Example: calfnet promote barn-2 --trial sp6.5-sr0.001
    """
    from calfnet.store import registry

    if not (data or task or (source or "").endswith((".safetensors", ".pt"))):
        _show(registry.promote(source, force, trial), as_json)
    elif source and data and not trial:
        _show(registry.promote_file(source, data, task, force), as_json)
    else:
        raise click.UsageError("Give a weights file with --data, or a sweep without it or --task.")


@click.command()
@click.argument("name", required=False)
@json_option
def rollback(name: str | None, as_json: bool) -> None:
    """Restore the champion before the present one.

    NAME is a registered model, by default the one whose champion changed last.

    Example: calfnet rollback calfnet-demo
    """
    from calfnet.store import registry

    _show(registry.rollback(name), as_json)


def _show(promotion: "Promotion", as_json: bool) -> None:
    from calfnet.store.tracking import connect_tracking

    model, tracking = f"models:/{promotion.name}@champion", connect_tracking().uri
    text = f"{model} is version {promotion.version}, with MLFLOW_TRACKING_URI={tracking}"
    emit({**promotion._asdict(), "model": model, "tracking_uri": tracking}, text, as_json)

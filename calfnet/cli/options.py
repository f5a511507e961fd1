"""Options that several commands share."""

import tempfile
import typing
from pathlib import Path
from typing import Any

import click

from calfnet.errors import CalfnetError
from calfnet.pruning.settings import Runtime

SPLITS = click.Choice(["train", "val", "test"])
set_option = click.option(
    "--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Change a recipe's setting."
)
recipe_option = click.option(
    "--recipe", metavar="NAME|FILE", help="demo, default, paper, mounting or a YAML file."
)
POSITIVE = click.FloatRange(0, min_open=True)
max_gflops_option = click.option("--max-gflops", type=POSITIVE, help="A budget, at 640 x 640.")
max_latency_option = click.option(
    "--max-latency-ms", type=POSITIVE, help="A budget for one frame in --runtime, on this machine."
)


def runtime_option(text: str) -> Any:
    choices = click.Choice(typing.get_args(Runtime))
    return click.option("--runtime", type=choices, help=f"{text} Default: onnx.")


def data_option(required: bool = True) -> Any:
    text = "A folder, a zip, a data.yaml, an s3:// address or an imported name."
    return click.option("--data", required=required, help=text)


def out_option(text: str, **settings: Any) -> Any:
    return click.option(
        "--out", type=click.Path(dir_okay=False, path_type=Path), help=text, **settings
    )


def check_output(out: Path, *inputs: str | Path | None) -> None:
    """Refuse now what would lose the work, or the user's own file, at the end."""
    if any(name and Path(name).resolve() == out.resolve() for name in inputs):
        raise CalfnetError(f"--out {out} would overwrite a file that this command reads.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise CalfnetError(f"--out {out} cannot be written: {error.strerror}.") from error

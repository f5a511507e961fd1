"""Options that several commands share."""

import re
import typing
from pathlib import Path
from typing import Any

import click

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

profile_option = click.option(
    "--profile",
    metavar="FILE",
    help="What layers cost on the target device, from `calfnet bench --save-profile` there.",
)
class_option = click.option(
    "--class",
    "classes",
    metavar="NAME[=A+B]",
    multiple=True,
    help="A class to take from the detector, or a name for the sum of several. Default for a"
    " COCO model: those of the data that it knows, or else cow, which is any animal.",
)


def footage_options(command: Any) -> Any:
    text = "Video or stills without labels, to learn from too. It may be given several times."
    footage = click.option("--footage", metavar="PATH", multiple=True, help=text)
    text = "A general detector that boxes the footage first, such as facebook/detr-resnet-50."
    return footage(click.option("--teacher", metavar="MODEL", help=text)(class_option(command)))


def precision_option(text: str) -> Any:
    return click.option("--precision", type=click.Choice(["fp32", "int8"]), help=text)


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


def _frame_size(text: str) -> tuple[int, int]:
    """Height and width from WIDTHxHEIGHT."""
    if not (size := re.fullmatch(r"([1-9]\d*)[x:]([1-9]\d*)", text)):
        raise ValueError(f"{text!r} is not WIDTHxHEIGHT, such as 1920x1080")
    return int(size[2]), int(size[1])


def camera_option(default: str) -> Any:
    text = f"The camera's frame size, such as 1920x1080. Default: {default}."
    return click.option("--camera", type=_frame_size, metavar="WxH", help=text)

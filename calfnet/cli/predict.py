"""`calfnet predict`."""

from pathlib import Path

import click

from calfnet.cli.destination import check_output
from calfnet.cli.output import emit, json_option
from calfnet.errors import CalfnetError


@click.command()
@click.argument("model")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="A folder for the pictures, and for copies of the images with Pascal VOC labels.",
)
@click.option("--confidence", type=click.FloatRange(0, 1), default=0.25, show_default=True)
@json_option
def predict(
    model: str, paths: tuple[Path, ...], out: Path, confidence: float, as_json: bool
) -> None:
    """Draw MODEL's boxes on still images, and write them as labels to correct.

    Example: calfnet predict barn.onnx photos/ --out boxes/
    """
    from calfnet.deploy.runtimes import open_predictor
    from calfnet.deploy.stills import IMAGES, OUTPUTS, PICTURES, find_stills, predict_stills
    from calfnet.progress import say
    from calfnet.store.registry import resolve_model

    if any(out.resolve().is_relative_to(path.resolve()) for path in paths):
        raise CalfnetError(f"--out {out} lies among the images. Choose a folder beside them.")
    for name in OUTPUTS:
        check_output(out / name, model, *paths)
    predictor = open_predictor(resolve_model(model))
    images, problems = find_stills(paths)
    for problem in problems:
        say(f"Note: {problem}, and is left out.")
    try:
        stills = predict_stills(predictor, images, out, confidence)
    except OSError as error:
        raise CalfnetError(f"cannot write {out}: {error.strerror}.") from error
    boxes = sum(len(still.boxes) for still in stills)
    files = [
        still._asdict() | {"boxes": [box._asdict() for box in still.boxes]} for still in stills
    ]
    emit(
        {"images": len(stills), "boxes": boxes, "files": files, "problems": problems},
        f"{boxes} model-labelled boxes in {len(stills)} images. See {out / PICTURES}, and correct"
        f" them in {out / IMAGES}.",
        as_json,
    )

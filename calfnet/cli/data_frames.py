"""`calfnet data frames`, which jobs/choose_frames.py runs on a Ray cluster."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import click

from calfnet.cli.options import class_option
from calfnet.cli.output import emit, json_option


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@click.option("--count", required=True, type=click.IntRange(1), help="How many frames to keep.")
@click.option("--out", required=True, type=Path, help="The folder for frames and frames.csv.")
@click.option(
    "--every",
    default=1.0,
    show_default=True,
    type=click.FloatRange(0.01, 86400),
    help="Seconds between the frames that are considered.",
)
@click.option(
    "--embedder",
    default="facebook/dinov2-small",
    show_default=True,
    help="A DINO model: a local folder, or a name on the Hugging Face Hub.",
)
@click.option(
    "--model",
    help="A detector that proposes boxes, as model-labelled Pascal VOC: your own, a COCO .pt, or a"
    " transformers model by its folder or its name on the Hugging Face Hub.",
)
@class_option
@click.option(
    "--confidence",
    type=click.FloatRange(0, 1),
    help="The least score of a proposed box. Default: 0.25, or 0.6 for a transformers model.",
)
@click.option("--data", help="Labelled images, whose scenes need no more frames.")
@click.option("--ray", "on_ray", is_flag=True, help="Spread the work over a Ray cluster.")
@json_option
def frames(
    paths: Sequence[Path],
    count: int,
    out: Path,
    every: float,
    embedder: str,
    model: str | None,
    classes: Sequence[str],
    confidence: float | None,
    data: str | None,
    on_ray: bool,
    as_json: bool,
) -> None:
    """Choose varied frames to label from videos, stills, or folders of them.

    Frames are embedded with DINO and clustered, and the one nearest each centre is kept. If it is
    interrupted, run it again: it resumes.

    Example: calfnet data frames recordings/ --count 500 --out to-label/
    """
    from calfnet.data.threads import Spread
    from calfnet.labelling.choice import MANIFEST, choose_frames, propose_boxes
    from calfnet.progress import say
    from calfnet.store.datasets import resolve_dataset
    from calfnet.store.starting import named_teacher

    spread: Spread = map
    on_gpus: Spread = map
    if on_ray:
        from calfnet.services.tasks import map_on_ray

        spread, on_gpus = map_on_ray, partial(map_on_ray, gpu=True)
    dataset = resolve_dataset(data, whole=True) if data else None
    teacher = named_teacher(model, classes, dataset.classes if dataset else ())
    chosen = choose_frames(
        paths,
        count,
        out,
        every=every,
        embedder=embedder,
        labelled=dataset.samples if dataset else (),
        spread=spread,
        spread_models=on_gpus,
    )
    if teacher:
        teacher = teacher if confidence is None else replace(teacher, confidence=confidence)
        propose_boxes([out / frame.name for frame in chosen.frames], teacher, on_gpus)
    for problem in chosen.problems:
        say(f"Note: {problem}.")
    result = {
        "frames": len(chosen.frames),
        "sampled": chosen.sampled,
        "manifest": out / MANIFEST,
        "files": [
            {"image": out / f.name, "video": f.source, "seconds": f.seconds} for f in chosen.frames
        ],
        "problems": [asdict(problem) for problem in chosen.problems],
    }
    labels = ", with model-labelled boxes to correct" if model else ""
    emit(result, f"Kept {len(chosen.frames)} of {chosen.sampled} frames in {out}{labels}.", as_json)

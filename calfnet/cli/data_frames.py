"""`calfnet data frames`, which jobs/choose_frames.py runs on a Ray cluster."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from calfnet.cli.output import emit, json_option

if TYPE_CHECKING:
    from calfnet.data.frames.proposals import Proposer


@click.command()
@click.argument("videos", metavar="VIDEO...", nargs=-1, required=True, type=Path)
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
@click.option("--model", help="A detector that proposes boxes, as model-labelled Pascal VOC.")
@click.option(
    "--confidence",
    default=0.25,
    show_default=True,
    type=click.FloatRange(0, 1),
    help="The least score of a proposed box.",
)
@click.option("--ray", "on_ray", is_flag=True, help="Spread the videos over a Ray cluster.")
@json_option
def frames(
    videos: Sequence[Path],
    count: int,
    out: Path,
    every: float,
    embedder: str,
    model: str | None,
    confidence: float,
    on_ray: bool,
    as_json: bool,
) -> None:
    """Choose varied frames to label from video files or folders of them.

    Frames are embedded with DINO and clustered, and the one nearest each centre is kept. If it is
    interrupted, run it again: it resumes.

    Example: calfnet data frames recordings/ --count 500 --out to-label/
    """
    from calfnet.data.frames.choice import MANIFEST, choose_frames
    from calfnet.data.threads import Spread
    from calfnet.progress import say

    spread: Spread = map
    embedding: Spread = map
    if on_ray:
        from calfnet.services.tasks import map_on_ray

        spread, embedding = map_on_ray, partial(map_on_ray, gpu=True)
    proposer = _proposer(model, confidence) if model else None
    chosen = choose_frames(
        videos,
        count,
        out,
        every=every,
        embedder=embedder,
        proposer=proposer,
        spread=spread,
        spread_embedding=embedding,
    )
    for problem in chosen.problems:
        say(f"Note: {problem}.")
    result = {
        "frames": len(chosen.frames),
        "sampled": chosen.sampled,
        "manifest": out / MANIFEST,
        "files": [
            {"image": out / f.name, "video": f.footage.path, "seconds": f.seconds}
            for f in chosen.frames
        ],
        "problems": [asdict(problem) for problem in chosen.problems],
    }
    labels = ", with model-labelled boxes to correct" if model else ""
    emit(result, f"Kept {len(chosen.frames)} of {chosen.sampled} frames in {out}{labels}.", as_json)


def _proposer(model: str, confidence: float) -> "Proposer":
    from calfnet.data.frames.proposals import Proposer
    from calfnet.deploy.runtimes import open_predictor
    from calfnet.evaluation.predictor import detect
    from calfnet.store.registry import resolve_model

    predictor = open_predictor(resolve_model(model))
    return Proposer(predictor.classes, lambda image: detect(predictor, [image], confidence)[0])

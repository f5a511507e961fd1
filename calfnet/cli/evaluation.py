"""`calfnet eval`, `explain`, `compare` and `report`."""

import typing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from calfnet.cli.destination import check_output
from calfnet.cli.options import (
    SPLITS,
    data_option,
    out_option,
    recipe_option,
    set_option,
)
from calfnet.cli.output import emit, json_option, show_stages, table
from calfnet.errors import CalfnetError
from calfnet.pruning.settings import Method


@click.command()
@click.argument("model")
@data_option()
@click.option(
    "--split",
    type=click.Choice([*SPLITS.choices, "all"]),
    default="val",
    show_default=True,
    help="all: every image that the model has not seen, with no split made.",
)
@out_option("An HTML page, with the confusion matrix, PR curves and the worst mistakes.")
@json_option
def eval(model: str, data: str, split: Any, out: Path | None, as_json: bool) -> None:
    """Accuracy of a model or an export, by class and by slice, with intervals.

    Example: calfnet eval small.safetensors --data barn --split test --out small.html
    """
    from calfnet.data.dataset import Split
    from calfnet.deploy.comparison import unseen_by_files
    from calfnet.deploy.runtimes import open_predictor
    from calfnet.evaluation.accuracy import match
    from calfnet.evaluation.summary import HEADER, Summary
    from calfnet.store.datasets import resolve_dataset
    from calfnet.store.registry import resolve_model

    if out:
        check_output(out, model, data)
    predictor = open_predictor(path := resolve_model(model))
    dataset = resolve_dataset(data, whole=split == "all")
    judged: Split = "test" if split == "all" else split
    if split == "all":
        dataset = replace(dataset, samples=tuple(replace(s, split=judged) for s in dataset.samples))
    dataset = unseen_by_files(dataset, [path], judged)
    summary = Summary(match(predictor, dataset.split(judged), dataset.classes), dataset.classes)
    lines = [
        table([split + ", synthetic" * dataset.synthetic, *HEADER[1:]], summary.rows()),
        summary.note(),
        f"Confidence threshold with the best mean F1 on {split}: {summary.scores.threshold:.3f}",
    ]
    if out:
        images = "all images" if split == "all" else f"the {split} split"
        page = summary.page(f"{Path(model).name} on {images}", dataset.synthetic)
        out.write_text(page, "utf-8")
        lines.append(f"Page: {out}")
    emit({**summary.fields, "split": split, "path": out}, "\n".join(lines), as_json)


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option(
    "--image", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=True
)
@click.option("--class", "name", help="Explain this class. Default: each detection's own.")
@click.option(
    "--box",
    type=float,
    nargs=4,
    metavar="LEFT TOP RIGHT BOTTOM",
    help="Only this object, in pixels.",
)
@out_option(
    "A PNG or JPEG, with the models from left to right.", default="explained.png", show_default=True
)
@json_option
def explain(
    models: list[str],
    image: Path,
    name: str | None,
    box: list[float] | None,
    out: Path,
    as_json: bool,
) -> None:
    """Grad-CAM: where each model finds its evidence.

    Example: calfnet explain dense.safetensors small.safetensors --image pen.jpg --class lying
    """
    import numpy as np
    from PIL import Image

    from calfnet.data.images import read_image
    from calfnet.data.inspection import inspect
    from calfnet.evaluation.gradcam import grad_cam, overlay
    from calfnet.models.weights import load_detector
    from calfnet.store.registry import resolve_model

    if out.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise CalfnetError(f"--out {out} must end in .png or .jpg.")
    check_output(out, image, *models)
    if isinstance(fault := inspect(image), str):
        raise CalfnetError(f"{image}: {fault}.")
    pixels = read_image(image)
    maps = [grad_cam(load_detector(resolve_model(model)), pixels, name, box) for model in models]
    Image.fromarray(np.hstack([overlay(pixels, heat) for heat in maps])).save(out)
    emit(
        {"path": out, "models": models}, f"{out}, from left to right: {', '.join(models)}", as_json
    )


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@recipe_option
@data_option(required=False)
@click.option(
    "--method",
    "methods",
    type=click.Choice(typing.get_args(Method)),
    multiple=True,
    help="A pruning method to compare, on the recipe's model.",
)
@click.option(
    "--seeds", type=click.IntRange(1), help="Runs of each model that is trained. Default: 3."
)
@click.option("--split", type=SPLITS, help="Default: test, or val if the data has no test split.")
@click.option("--name", help="The comparison's name in MLflow.")
@set_option
@out_option("Write the tables as OUT.md and OUT.csv, and the methods' charts as OUT-*.png.")
@click.option("--dry-run", is_flag=True, help="Check any data, print the trainings, and stop.")
@json_option
def compare(
    models: tuple[str, ...],
    recipe: str | None,
    methods: tuple[str, ...],
    seeds: int | None,
    split: Any,
    assignments: list[str],
    out: Path | None,
    dry_run: bool,
    as_json: bool,
    **options: str | None,
) -> None:
    """A table of models and pruning methods, with the papers' columns.

    An architecture is trained on Ray, once for each seed. Weights, exports and COCO results files
    (.json) are scored as they are. With no MODEL and no --method, it makes the recipe's table.

    Example: calfnet compare yolov8n yolo11n best.pt --data barn --out table
    """
    from calfnet.deploy.comparison import as_markdown, unseen_by_files, write_comparison
    from calfnet.models.architectures import is_architecture
    from calfnet.store.registry import resolve_model
    from calfnet.sweep.compare import plan_comparison, run_comparison
    from calfnet.sweep.loading import dataset_of, load_recipe

    settings = load_recipe(recipe or "default", assignments, **options)
    chosen: dict[str, Any] = {"models": models, "methods": methods} if models or methods else {}
    plan = replace(settings.compare, seeds=seeds or settings.compare.seeds, **chosen)
    if not (plan.models or plan.methods):
        raise CalfnetError("name models or --method, or --recipe paper or mounting for its table.")
    stem = out and (out.with_suffix("") if out.suffix in (".md", ".csv") else out)
    for suffix in (
        (".md", ".csv", *["-scales.png", "-channels.png"] * bool(plan.methods)) if stem else ()
    ):
        check_output(Path(f"{stem}{suffix}"), *plan.models, settings.data, recipe)
    if dry_run:
        if settings.data:
            dataset_of(settings)
        dense, sparse, pruned = plan_comparison(replace(settings, compare=plan))
        stages = [
            (
                "dense",
                sum(bool(point["dense.epochs"]) for point in dense.values()),
                settings.dense.epochs,
            ),
            ("sparsity", len(sparse), settings.sparse_lengths({"sr": 1})[0]),
            ("prune and fine-tune", len(pruned), settings.finetune.epochs),
        ]
        show_stages(stages, [], {}, as_json)
        return
    dataset = dataset_of(settings)
    split = split or ("test" if dataset.split("test") else "val")
    named = [*plan.models, *[settings.model] * bool(plan.methods)]
    files = [model for model in named if not is_architecture(model)]
    if settings.weights and settings.model in named:
        files.append(settings.weights)
    dataset = unseen_by_files(dataset, [resolve_model(file) for file in files], split)
    rows = run_comparison(replace(settings, compare=plan), dataset, split)
    text = as_markdown(rows, split, dataset.synthetic)
    if stem:
        write_comparison(stem, rows, split, dataset.synthetic)
    fields = [{"model": r.name, **r.means(), "runs": r.runs, "failure": r.failure} for r in rows]
    emit({"split": split, "synthetic": dataset.synthetic, "models": fields}, text.rstrip(), as_json)


@click.command()
@click.argument("sweep", required=False)
@out_option("The page to write.", default="report.html", show_default=True)
@json_option
def report(sweep: str | None, out: Path, as_json: bool) -> None:
    """Fetch a sweep's report, by default the latest finished one's: one HTML page.

    Example: calfnet report barn-3fa2c1 --out barn.html
    """
    from calfnet.store.registry import fetch_report

    check_output(out)
    out.write_bytes(fetch_report(sweep))
    emit({"path": out}, f"Report: {out}", as_json)

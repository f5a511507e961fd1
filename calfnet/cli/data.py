"""`calfnet data`: check, import and list datasets, and choose frames to label."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from calfnet.cli.data_frames import frames
from calfnet.cli.destination import check_output
from calfnet.cli.output import emit, json_option, table
from calfnet.environment import home
from calfnet.errors import CalfnetError

if TYPE_CHECKING:
    from calfnet.data.checks.checking import Checked
    from calfnet.data.dataset import Split

FORMATS = ("yolo", "voc", "coco", "cvat", "via", "via2", "labelme")


@click.group(commands=[frames])
def data() -> None:
    """Check and import labelled images, and choose frames to label.

    Example: calfnet data check barn/
    """


def _renames(_: click.Context, __: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for value in values:
        old, _sign, new = map(str.strip, value.partition("="))
        if not (old and new) or renames.setdefault(old, new) != new:
            raise click.BadParameter(f"{value!r} must be OLD=NEW, once for each OLD.")
    return renames


def source_options(command: Callable[..., None]) -> Callable[..., None]:
    """DATA, and an option for each field of `Choices`."""
    options = [
        click.argument("sources", metavar="DATA...", nargs=-1, required=True),
        click.option(
            "--rename",
            multiple=True,
            metavar="OLD=NEW",
            callback=_renames,
            help="Rename a class. Give two the same name to merge them.",
        ),
        click.option("--drop", multiple=True, metavar="CLASS", help="Drop a class's boxes."),
        click.option(
            "--table",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            help="CSV of image and any of recording, camera, split, lighting, occlusion.",
        ),
        click.option(
            "--unlabelled",
            type=click.Choice(["error", "background", "skip"]),
            default="error",
            show_default=True,
            help="What an image without a label file is.",
        ),
        click.option("--skip-bad", is_flag=True, help="Leave out images that have errors."),
        click.option("--resplit", is_flag=True, help="Ignore any supplied or earlier split."),
        click.option(
            "--format",
            "label_format",
            type=click.Choice(FORMATS),
            help="Which labels to read, where a folder holds several kinds.",
        ),
        json_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@data.command()
@source_options
@click.option(
    "--sheet",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where to write the contact sheet (.jpg or .png).  [default: in CALFNET_HOME]",
)
def check(sources: Sequence[str], sheet: Path | None, as_json: bool, **choices: Any) -> None:
    """Count what a dataset holds, list its problems and draw a contact sheet.

    DATA is a folder, a zip, a data.yaml, an s3:// address or an imported name. Nothing is changed
    or uploaded. The exit status is 1 if there are errors.

    Example: calfnet data check barn/ --sheet sheet.jpg
    """
    from calfnet.data.checks.contact_sheet import write_contact_sheet

    if sheet and sheet.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise CalfnetError(f"--sheet {sheet} must end in .jpg or .png.")
    if sheet and any(Path(source).resolve() in sheet.resolve().parents for source in sources):
        raise CalfnetError(f"--sheet {sheet} would become an image of the dataset. Put it outside.")
    if sheet:
        check_output(sheet, *sources, option="--sheet")
    checked = _check(sources, choices, {})
    dataset = checked.dataset
    drawn = None
    if dataset.samples:
        drawn = sheet or home() / "cache" / "sheets" / f"{dataset.version}.jpg"
        write_contact_sheet(dataset, drawn, {problem.image or "" for problem in checked.problems})
    result = _counts(checked) | {"sheet": drawn}
    problems = [f"{problem.severity}: {problem}" for problem in checked.problems]
    ending = [f"Contact sheet: {drawn}"] if drawn else []
    emit(
        result,
        "\n\n".join([_tables(result), "\n".join(problems) or "No problems.", *ending]),
        as_json,
    )
    if errors := [problem for problem in checked.problems if problem.severity == "error"]:
        raise CalfnetError(f"{errors[0]}. Errors in all: {len(errors)}.")
    checked.refuse_errors()


@data.command("import")
@source_options
@click.option("--name", required=True, help="What --data will call it.")
def import_(sources: Sequence[str], name: str, as_json: bool, **choices: Any) -> None:
    """Check, merge and split labelled images, and keep them in the store under a name.

    Importing to the same name again makes a new version, in which recordings keep their splits.

    Example: calfnet data import june/ july.zip --name barn --rename "lying down=lying"
    """
    from calfnet.data.splitting.splits import split_record
    from calfnet.progress import say
    from calfnet.store import datasets
    from calfnet.store.objects import open_store

    datasets.check_name(name)
    store = open_store()
    while True:
        before = datasets.read_name(store, name)
        record = split_record(datasets.read_version(store, before["version"])) if before else {}
        checked = _check(sources, choices, record)
        version = datasets.import_dataset(store, checked.trusted())
        try:
            datasets.move_name(store, name, checked.dataset, before)
            break
        except datasets.NameMovedError as error:
            say(f"{error} Starting again from its version.")
    result = {"name": name} | _counts(checked)
    state = "is unchanged at" if before and before["version"] == version else "is now"
    emit(result, f"{_tables(result)}\n\n{name} {state} version {version}, in {store.uri}.", as_json)


@data.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the imported datasets.

    Example: calfnet data list --json
    """
    from calfnet.store.datasets import list_datasets
    from calfnet.store.objects import open_store

    found = list_datasets(open_store())
    rows = [
        (
            each["name"] + " (synthetic)" * each["synthetic"],
            each["version"],
            each["images"],
            ", ".join(f"{name} {count}" for name, count in each["boxes"].items()),
        )
        for each in found
    ]
    text = table(["name", "version", "images", "boxes"], rows)
    boxes = sum((Counter(each["boxes"]) for each in found), Counter[str]())
    result = {
        "datasets": found,
        "images": sum(row[2] for row in rows),
        "boxes": boxes,
        "problems": [],
    }
    emit(result, text if found else "No datasets yet. Add one with `calfnet data import`.", as_json)


def _check(
    sources: Sequence[str], choices: dict[str, Any], record: dict[str, "Split"]
) -> "Checked":
    from calfnet.data.checks.checking import Choices, check_dataset
    from calfnet.data.loading import remembered_split
    from calfnet.store.datasets import find_source

    found = [find_source(source) for source in sources]
    for source in found:
        if isinstance(source, Path):
            record = remembered_split(source) | record
    return check_dataset(found, Choices(**choices), record)


def _counts(checked: "Checked") -> dict[str, Any]:
    """`images` and `boxes` are what was read, and `splits` what is left to use."""
    from calfnet.data.dataset import SPLITS, count_boxes
    from calfnet.data.slices import LIGHTING, OCCLUSION

    dataset, splits = checked.dataset, {}
    cameras = sorted({sample.camera for sample in dataset.samples} - {""})
    for split in SPLITS:
        samples = dataset.split(split)
        splits[split] = {
            "images": len(samples),
            "recordings": len({sample.recording for sample in samples}),
            "model_labelled": sum(sample.model_labelled for sample in samples),
            "camera": {name: sum(s.camera == name for s in samples) for name in cameras},
            "background": sum(not sample.boxes for sample in samples),
            "boxes": count_boxes(dataset.classes, samples),
            "lighting": {name: sum(s.lighting == name for s in samples) for name in LIGHTING},
            "occlusion": {name: sum(s.occlusion == name for s in samples) for name in OCCLUSION},
        }
    return {
        "version": dataset.version,
        "synthetic": dataset.synthetic,
        "images": checked.images,
        "boxes": checked.boxes,
        "left_out": checked.images - len(dataset.samples),
        "splits": splits,
        "problems": [asdict(problem) for problem in checked.problems],
    }


def _tables(result: dict[str, Any]) -> str:
    splits = result["splits"]
    rows = [
        [key.replace("_", "-"), *(split[key] for split in splits.values())]
        for key in ("images", "recordings", "background", "model_labelled")
        if key != "model_labelled" or splits["train"][key]
    ]
    for key in ("boxes", "camera", "lighting", "occlusion"):
        for number, name in enumerate(splits["train"][key]):
            title = f"class {number}" if key == "boxes" else key
            rows.append([f"{title}: {name}", *(split[key][name] for split in splits.values())])
    kind = "synthetic images" if result["synthetic"] else "images"
    read = f"{result['images']} {kind} and {sum(result['boxes'].values())} boxes"
    return f"Read {read}; {result['left_out']} images are left out.\n\n{table(['', *splits], rows)}"

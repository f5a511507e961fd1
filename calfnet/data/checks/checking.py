"""From label exports to one checked, split dataset, with every problem that was found."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np

from calfnet.data.checks.boxes import place_boxes
from calfnet.data.checks.classes import unify_classes
from calfnet.data.checks.problems import Problem, summarise
from calfnet.data.checks.table import TABLE_NAME, apply_table
from calfnet.data.dataset import SPLITS, Dataset, Sample, Split, count_boxes
from calfnet.data.formats import read_export
from calfnet.data.formats.export import Annotations
from calfnet.data.formats.folder import normal
from calfnet.data.formats.imported import as_export
from calfnet.data.inspection import inspect
from calfnet.data.slices import estimate_occlusion
from calfnet.data.splitting.model_labelled import with_model_labelled
from calfnet.data.splitting.recordings import time_order
from calfnet.data.splitting.splits import Splitter
from calfnet.data.threads import in_threads
from calfnet.errors import CalfnetError
from calfnet.progress import say

MANY_EMPTY = 0.1  # More than this share may mean that an export lost its polygons.
NOTABLE_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user has decided about their labels."""

    label_format: str | None = None
    """Needed only where a folder holds several."""
    rename: Mapping[str, str] = field(default_factory=dict)
    """Old class name to new. Two classes with one new name are merged."""
    drop: Sequence[str] = ()
    """Classes whose boxes become background."""
    table: Path | None = None
    """A CSV of images, by default the images.csv at the top of each source."""
    unlabelled: Literal["error", "background", "skip"] = "error"
    """What an image without a label file is."""
    skip_bad: bool = False
    """Leave out the images that have errors, rather than stop."""
    resplit: bool = False
    """Disregard both the supplied split and any earlier one."""
    whole: bool = False
    """Make no split: every image is for testing."""


@dataclass(frozen=True)
class Checked:
    dataset: Dataset
    """Without the images that have errors."""
    problems: list[Problem]
    images: int
    """All that were read, like `boxes`, whether or not they can be used."""
    boxes: dict[str, int]

    def trusted(self) -> Dataset:
        """The dataset, once the user has been told what was mended. Errors raise."""
        self.refuse_errors()
        for line in summarise(self.problems):
            say(f"Note: {line}.")
        return self.dataset

    def refuse_errors(self) -> None:
        if errors := summarise(p for p in self.problems if p.severity == "error"):
            raise CalfnetError(
                f"{'. '.join(errors)}. `calfnet data check` lists every problem, and "
                "`calfnet data import --skip-bad` leaves out the images that have one."
            )
        if not any(sample.boxes for sample in self.dataset.samples):
            raise CalfnetError("The dataset has no labels: not one usable image has a box.")


def check_dataset(
    sources: Sequence[Path | Dataset], choices: Choices, record: Mapping[str, Split]
) -> Checked:
    """Read, check, merge and split. `record` is an earlier version's `split_record`."""
    exports = _read(sources, choices)
    rename = {normal(old): normal(new) for old, new in choices.rename.items()}
    names = chain.from_iterable(export.classes for export in exports)
    classes, labels = unify_classes(names, rename, list(map(normal, choices.drop)))
    usable = [item for export in exports for item in _usable(export, labels)]
    usable.sort(key=lambda item: (time_order(item[0].name), item[0].digest, item[0].name))
    problems = [problem for export in exports for problem in export.problems]
    if choices.skip_bad:
        problems = [_skipped(p) if p.severity == "error" else p for p in problems]
    dataset = Dataset(classes=classes, samples=())
    if by_people := [item for item in usable if not item[0].model_labelled]:
        samples, thumbnails, supplied = zip(*by_people, strict=True)
        if choices.resplit:
            supplied, record = (None,) * len(samples), {}
        splitter = Splitter(samples, thumbnails)
        if choices.whole:
            dataset = splitter.whole(classes)
        else:
            dataset = splitter.split(classes, supplied, record)
            problems += [*splitter.problems, *_shortages(dataset)]
    if by_models := [sample for sample, *_ in usable if sample.model_labelled]:
        if not choices.whole:
            dataset = with_model_labelled(dataset, by_models)
        elif not by_people:
            raise CalfnetError("Every image is model-labelled, and no score comes from those.")
    synthetic = any(isinstance(source, Dataset) and source.synthetic for source in sources)
    boxes = count_boxes(classes, dataset.samples + dataset.left_out)
    for entry in (entry for export in exports for entry in export.entries if entry.faulty):
        for label in (shape.label(labels) for shape in entry.shapes):
            if label is not None:
                boxes[classes[label]] += 1
    images = sum(len(export.entries) + len(export.unlabelled) for export in exports)
    return Checked(replace(dataset, synthetic=synthetic), problems, images, boxes)


def _read(sources: Sequence[Path | Dataset], choices: Choices) -> list[Annotations]:
    if len({s.resolve() if isinstance(s, Path) else s.version for s in sources}) < len(sources):
        raise CalfnetError("A source is named twice. Name each once.")
    exports, seen = [], Counter[str]()
    for source in sources:
        if isinstance(source, Dataset):
            exports.append(as_export(source))
            continue
        # The colon keeps a source's name out of its recordings', which may span sources.
        title = source.absolute().parent.name if source.suffix in (".yaml", ".yml") else source.name
        seen[title] += 1
        prefix = f"{title}{seen[title] if seen[title] > 1 else ''}:/" if len(sources) > 1 else ""
        export = read_export(source, choices.label_format, prefix)
        _settle_unlabelled(export, choices)
        exports.append(export)
        # A zip often wraps its content in one more folder.
        tables = [
            file
            for pattern in ("*.[cC][sS][vV]", "*/*.[cC][sS][vV]")
            for file in export.folder.root.glob(pattern)
            if file.name.lower() == TABLE_NAME
        ]
        for table in tables if choices.table is None else []:
            export.problems += apply_table(table, export.folder, export.entries)
    if choices.table:
        entries = [entry for export in exports for entry in export.entries]
        exports[0].problems += apply_table(choices.table, exports[0].folder, entries)
    return exports


def _settle_unlabelled(export: Annotations, choices: Choices) -> None:
    for entry in export.unlabelled:
        if choices.unlabelled == "background":
            export.entries.append(entry)
            export.note(entry, "missing labels", "no labels, so taken as background")
        elif choices.unlabelled == "skip" or choices.skip_bad:
            export.note(entry, "missing labels", "no labels, so left out")
        else:
            message = (
                "no label file. If such images show no animal, import with `--unlabelled "
                "background`; if they were never labelled, with `--unlabelled skip`"
            )
            export.error(entry, "missing labels", message)
    if choices.unlabelled == "background":
        export.unlabelled.clear()


def _usable(
    export: Annotations, labels: Mapping[str, int]
) -> Iterator[tuple[Sample, np.ndarray, Split | None]]:
    """Each sound image, with its thumbnail and its supplied split."""
    entries = [entry for entry in export.entries if not entry.faulty]
    paths = [entry.image for entry in entries]
    inspected = in_threads(inspect, paths, "Checking images", min(8, os.cpu_count() or 1))
    for image, entry in zip(inspected, entries, strict=True):
        if isinstance(image, str):
            entry.label_file = entry.name
            export.error(entry, "bad image", image)
            continue
        boxes = place_boxes(export, entry, image, labels)
        if not entry.faulty:
            sample = replace(
                image.sample(entry.name, entry.image),
                boxes=boxes,
                recording=entry.recording or "",
                lighting=entry.lighting or image.lighting,
                occlusion=entry.occlusion or estimate_occlusion(boxes),
                supplied_split=entry.supplied_split,
                camera=entry.camera,
                model_labelled=entry.model_labelled,
            )
            yield sample, image.thumbnail, entry.split


def _skipped(problem: Problem) -> Problem:
    return replace(problem, severity="note", message=f"{problem.message}; left out")


def _shortages(dataset: Dataset) -> Iterator[Problem]:
    """Where there is nothing to train on or to score: in images, splits, classes and lighting."""
    empty = [sample.name for sample in dataset.samples if not sample.boxes]
    if len(empty) > MANY_EMPTY * len(dataset.samples):
        message = f"{len(empty)} of {len(dataset.samples)} images have no box, and are background"
        yield Problem("note", "many empty", f"{message}: look at {empty[0]}, for one")
    present = {box.label for sample in dataset.samples for box in sample.boxes}
    for split in SPLITS:
        samples = dataset.split(split)
        absent = present - {box.label for sample in samples for box in sample.boxes}
        if not samples:
            advice = ": `calfnet data import --resplit` makes it, given enough unlike images"
            message = f"there is no {split} split{advice}"
            yield Problem("note", f"empty {split}", message)
        elif absent:
            names = ", ".join(dataset.classes[label] for label in sorted(absent))
            yield Problem("note", f"class not in {split}", f"{split} has no box of {names}")
    for camera, count in Counter(s.camera for s in dataset.samples if s.camera).items():
        if dataset.split("val") and all(s.camera != camera for s in dataset.split("val")):
            message = f"val has none of the {count} images of camera {camera}: label more of them"
            yield Problem("note", "camera not in val", message)
    lightings = Counter(sample.lighting for sample in dataset.samples)
    for split, verb in ((SPLITS[0], "learns from"), (SPLITS[1], "is judged on")):
        held = {sample.lighting for sample in dataset.split(split)}
        for lighting, count in lightings.items():
            if held and lighting not in held and count > NOTABLE_SHARE * len(dataset.samples):
                message = (
                    f"{split} has none of the {count} {lighting} images, so no model {verb} them: "
                    "label more such recordings"
                )
                yield Problem("note", f"{lighting} not in {split}", message)

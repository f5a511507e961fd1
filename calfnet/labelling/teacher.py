"""A detector that boxes images for a person to correct, or for a student to learn from."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np

from calfnet.data.images import decode_image
from calfnet.data.threads import Spread
from calfnet.deploy.runtimes import open_predictor
from calfnet.environment import home
from calfnet.errors import CalfnetError, nearest
from calfnet.evaluation.predictor import torch_predictor
from calfnet.files import replacing
from calfnet.labelling.hub import hub_candidates, hub_classes, hub_identity
from calfnet.labelling.views import agreed, in_views
from calfnet.models.detector import Detector
from calfnet.models.provenance import STOCK_CLASSES
from calfnet.models.weights import load_detector, weights_digest
from calfnet.progress import progress

# A general detector takes a cow that is seen from above for any of these.
ANIMALS = ("cow", "horse", "sheep", "dog", "cat", "bear", "elephant", "zebra", "giraffe", "bird")
CATTLE = ("cow", "cows", "calf", "calves", "cattle", "heifer", "bull", "animal")
# The least score of a box, by default. The Hub's detectors score higher than YOLO does.
HUB_CONFIDENCE, YOLO_CONFIDENCE = 0.6, 0.25
LEAST_SCORE = 0.02
CACHE_VERSION = 1
TASK_IMAGES, BATCH = 32, 8


@dataclass(frozen=True, kw_only=True)
class Teacher:
    model: Detector | Path | str
    """Weights, an export, or the name or folder of a transformers model."""
    identity: str
    sources: Mapping[str, tuple[int, ...]]
    """For each class that it gives, those of the model whose scores add up to it."""
    confidence: float
    """The least score of a box."""

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.sources)

    @property
    def least(self) -> float:
        """The least score in one view that counts toward a box's."""
        return min(self.confidence, LEAST_SCORE)


def open_teacher(
    model: Detector | Path | str, choice: Sequence[str] = (), wanted: Sequence[str] = ()
) -> Teacher:
    """`choice` has entries like `truck` or `cow=cow+horse`. Without any, a general detector gives
    those of the `wanted` classes that it knows, or else `cow`."""
    if isinstance(model, Path) and model.suffix in (".safetensors", ".pt"):
        model = load_detector(model)
    known: Sequence[str]
    if isinstance(model, str):
        model, identity = hub_identity(model)
        known = hub_classes(model)
    elif isinstance(model, Path):
        known, identity = open_predictor(model).classes, f"{model} {model.stat().st_mtime_ns}"
    else:
        known, identity = model.classes, weights_digest(model)
    is_general, folded = len(known) >= STOCK_CLASSES, [name.casefold() for name in known]
    if not choice and is_general:
        choice = [name for name in wanted if name.casefold() in (*folded, *CATTLE)] or ["cow"]
    sources: dict[str, tuple[int, ...]] = {} if choice else {n: (i,) for i, n in enumerate(known)}
    for entry in choice:
        name, _, parts = map(str.strip, entry.partition("="))
        names = [part.strip().casefold() for part in (parts or name).split("+")]
        if not parts and is_general and names[0] in CATTLE:
            names = [animal for animal in ANIMALS if animal in folded] or names
        for unknown in (each for each in names if each not in folded):
            raise CalfnetError(f"the model has no class {unknown!r}{nearest(unknown, known)}")
        sources[name] = tuple(i for i, each in enumerate(folded) if each in names)
    confidence = HUB_CONFIDENCE if isinstance(model, str) else YOLO_CONFIDENCE
    return Teacher(model=model, identity=identity, sources=sources, confidence=confidence)


def objects_in(teacher: Teacher, images: Sequence[Path], spread: Spread = map) -> list[np.ndarray]:
    """For each image, rows of left, top, right and bottom, then the score of each class.

    Each image's rows are cached, so that interrupted work resumes and none is done twice.
    """
    key = f"{CACHE_VERSION} {teacher.identity} {list(teacher.sources.values())} {teacher.least}"
    folder = home() / "cache" / "teachers" / hashlib.sha256(key.encode()).hexdigest()[:24]
    files = [folder / f"{hashlib.sha256(path.read_bytes()).hexdigest()}.npy" for path in images]
    missing = {file: path for file, path in zip(files, images, strict=True) if not file.exists()}
    tasks = list(batched(missing, TASK_IMAGES))
    # A task carries its images, which the other nodes of a cluster may not see.
    contents = ([missing[file].read_bytes() for file in task] for task in tasks)
    results = spread(partial(_objects, teacher), contents)
    for task, found in zip(tasks, progress(results, "Boxing frames", len(tasks)), strict=True):
        for file, rows in zip(task, found, strict=True):
            with replacing(file) as draft, draft.open("wb") as stream:
                np.save(stream, rows)
    return [np.load(file) for file in files]


def likeliest(objects: np.ndarray, confidence: float) -> np.ndarray:
    """Rows of left, top, right, bottom, confidence and class."""
    rows = objects[objects[:, 4:].max(1) >= confidence]
    return np.column_stack([rows[:, :4], rows[:, 4:].max(1), rows[:, 4:].argmax(1)])


def _objects(teacher: Teacher, contents: Sequence[bytes]) -> list[np.ndarray]:
    model, images = teacher.model, map(decode_image, contents)
    if isinstance(model, str):
        found = [[hub_candidates(model, image)] for image in images]
    else:
        predictor = open_predictor(model) if isinstance(model, Path) else torch_predictor(model)
        found = [
            each
            for some in batched(images, BATCH)
            for each in in_views(predictor, some, teacher.least)
        ]

    def summed(rows: np.ndarray) -> np.ndarray:
        sums = (rows[:, 4:][:, list(each)].sum(1).clip(0, 1) for each in teacher.sources.values())
        rows = np.column_stack([rows[:, :4], *sums])
        return rows[rows[:, 4:].max(1) > teacher.least]

    return [agreed([summed(view) for view in views]) for views in found]

"""Learning from footage: a model that knows the few labelled frames labels the rest."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from calfnet.data.dataset import Box, Dataset, Sample
from calfnet.data.slices import estimate_occlusion
from calfnet.data.splitting.model_labelled import apart_from_held_out, with_model_labelled
from calfnet.data.threads import Spread
from calfnet.errors import CalfnetError
from calfnet.evaluation.accuracy import match_image, score
from calfnet.labelling.teacher import Teacher, likeliest, objects_in, open_teacher
from calfnet.models.detector import Detector
from calfnet.progress import say
from calfnet.training.settings import Training

# A general teacher is slow, and the labeller learns what it can from this many of its frames.
TAUGHT_FRAMES = 600
# The labeller's two runs each see this share of the images that the final one will.
EFFORT = 1 / 3
MOST_EPOCHS = 500
JUDGED_IMAGES = 200

Train = Callable[[str, Detector, Dataset, Training], Detector]
"""From a run's name, its start, its data and its settings, to the trained model."""


def learn_from(
    footage: Sequence[Sample],
    dataset: Dataset,
    start: Detector,
    settings: Training,
    train: Train,
    teacher: Teacher | None = None,
    spread: Spread = map,
) -> tuple[Detector, Dataset]:
    """The model to go on from, and the dataset with model-labelled footage in its training split.

    With no labelled training frame, the labels are the teacher's own.
    """
    frames = apart_from_held_out(dataset, footage)
    say(f"Footage: {len(frames)} of {len(footage)} frames are new, and beside no held-out frame.")
    if not frames:
        raise CalfnetError(
            "every frame of the footage is labelled already, or lies beside a validation or test"
            " frame. Give footage from other times."
        )
    labelled = dataset.split("train")
    if not labelled:
        if not (teacher and set(teacher.classes) == set(dataset.classes)):
            raise CalfnetError(
                f"the data has no training frames, so a --teacher must know all of its classes"
                f" ({', '.join(dataset.classes)}). Say which are which with --class, or label some."
            )
        return start, _labelled_by(teacher, frames, dataset, spread)

    def trained(name: str, model: Detector, data: Dataset) -> Detector:
        epochs = EFFORT * settings.epochs * len(frames) / len(data.split("train"))
        epochs = min(math.ceil(epochs), max(MOST_EPOCHS, settings.epochs))
        return train(name, model, data, replace(settings, epochs=epochs, patience=0))

    if teacher:
        # By their hashes, so that more footage leaves most of the teacher's work in use.
        some = sorted(frames, key=lambda frame: frame.digest)[:TAUGHT_FRAMES]
        taught = _labelled_by(teacher, some, dataset, spread)
        start = trained("pre-training", start, taught)
    labeller = open_teacher(start := trained("labeller", start, dataset))
    labeller = replace(labeller, confidence=_best_confidence(labeller, dataset, spread))
    return start, _labelled_by(labeller, frames, dataset, spread)


def _labelled_by(
    teacher: Teacher, frames: Sequence[Sample], dataset: Dataset, spread: Spread
) -> Dataset:
    """A class that the dataset lacks, such as cow among behaviours, stands for its commonest."""
    counts = Counter(box.label for sample in dataset.split("train") for box in sample.boxes)
    commonest = max(counts, key=counts.__getitem__, default=0)
    labels = [
        dataset.classes.index(n) if n in dataset.classes else commonest for n in teacher.classes
    ]

    def boxed(frame: Sample, objects: np.ndarray) -> Sample:
        rows = likeliest(objects, teacher.confidence).tolist()
        boxes = tuple(Box(labels[int(row[5])], *(round(x, 1) for x in row[:4])) for row in rows)
        return replace(frame, boxes=boxes, occlusion=estimate_occlusion(boxes))

    images = list(map(boxed, frames, objects_in(teacher, [f.path for f in frames], spread)))
    if not any(image.boxes for image in images):
        raise CalfnetError(
            f"the model finds no {' or '.join(teacher.classes)} in the footage. Label more frames,"
            " train for more epochs, or try another --teacher."
        )
    return with_model_labelled(dataset, images)


def _best_confidence(teacher: Teacher, dataset: Dataset, spread: Spread) -> float:
    """The one at which it agrees best with the validation labels."""
    if not (images := dataset.split("val")):
        return teacher.confidence
    images = images[:: math.ceil(len(images) / JUDGED_IMAGES)]
    found = (likeliest(rows, 0) for rows in objects_in(teacher, [s.path for s in images], spread))
    ranked = (rows[(-rows[:, 4]).argsort()].astype(np.float32) for rows in found)
    return score(list(map(match_image, images, ranked)), dataset.classes).threshold

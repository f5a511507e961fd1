"""Which images a model has seen, so that no score comes from them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import cv2
import numpy as np

from calfnet.data.dataset import Dataset, Sample, Split
from calfnet.data.inspection import thumbnail_of
from calfnet.data.splitting.near_duplicates import duplicates_among
from calfnet.data.splitting.recordings import PLAIN_NAME, origin, time_order
from calfnet.data.splitting.splits import SHORTEST_BLOCK
from calfnet.errors import CalfnetError
from calfnet.models.detector import Detector
from calfnet.models.record import MARK_BYTES, NAME_BYTES, SCENE_BYTES, TrainingRecord
from calfnet.progress import say

# A split that loses over half of its images must keep this many.
FEWEST_IMAGES = 20
# A model with this many classes that the data lacks learnt them from a public set, such as COCO.
STOCK_CLASSES = 50
SCENE_FRAMES = 7
# Of a scene's 128 bits, under 20 differ within a recording, and about 55 between two barns.
SAME_SCENE_BITS = 24
# A calf may lie as it did in another day's frame of the same name, but not in many.
COPIED_SHARE = 0.1


class Trained(NamedTuple):
    """Stands in for a `Detector` where there is only an export, or a model's results."""

    classes: Sequence[str]
    record: TrainingRecord


def trained_on(detector: Detector, data: Dataset | Sequence[Sample]) -> Detector:
    """The detector, with a dataset's training split, or with these images, added to its record."""
    if not isinstance(data, Dataset):
        return replace(detector, record=_with(detector.record, data))
    earlier = _presuming(record_for(detector, data.classes), data)
    images = data.split("train")
    divided, seen = {sample.recording for sample in images}, _seen(earlier, data)
    apart = (s for s in data.samples if s.split != "train" and s.recording in divided)
    held_out = TrainingRecord(held_out=_marks(sample for sample in apart if sample not in seen))
    return replace(detector, record=_with(earlier, images) | held_out)


def unseen(dataset: Dataset, *models: Detector | Trained, split: Split = "val") -> Dataset:
    """The dataset without the validation and test images that any of the models has seen.

    With `split`, only that one is looked at. An error is raised if too little of it is left.
    """
    records = {record_for(model, dataset.classes) for model in models}
    seen = set().union(*(_seen(_presuming(record, dataset), dataset) for record in records))
    who = "the model" if len(models) == 1 else "one of the models"
    cause = f"{who} trained on them or on their recordings"
    if any(not record.complete for record in records) and _supplied_training(dataset):
        cause += (
            " (weights without a record of their training are presumed to have seen the training"
            " split that came with the data)"
        )
    gone: set[Sample] = set()
    for name in {"val": ("val", "test"), "test": ("test",), "train": ()}[split]:
        samples = dataset.split(name)  # type: ignore[arg-type]
        left = [sample for sample in samples if sample not in seen]
        if len(left) == len(samples):
            continue
        if len(left) < min(FEWEST_IMAGES, len(samples) / 2) or not any(s.boxes for s in left):
            if name == split:
                raise CalfnetError(
                    f"{len(samples) - len(left)} of the {len(samples)} images to judge on cannot be"
                    f" used, as {cause}, and too few are left. Label recordings that it has not"
                    f" seen, and add them to the {name} split, or score a folder of"
                    " them with `calfnet eval --split all`. Or train anew, from an architecture's"
                    " name and no --weights but stock ones."
                )
            left = []
        gone |= set(samples) - set(left)
        say(f"Left out {len(samples) - len(left)} of the {len(samples)} {name} images: {cause}.")
    if not gone:
        return dataset
    return replace(
        dataset,
        samples=tuple(sample for sample in dataset.samples if sample not in gone),
        left_out=(*dataset.left_out, *(sample for sample in dataset.samples if sample in gone)),
    )


def new_images(dataset: Dataset, model: Detector) -> list[Sample]:
    """The training images that the model has not learnt from, as far as can be told."""
    record = _presuming(record_for(model, dataset.classes), dataset)
    seen = _seen(record, dataset) if record.images else set(dataset.samples)
    return [sample for sample in dataset.split("train") if sample not in seen]


def record_for(model: Detector | Trained, classes: Sequence[str]) -> TrainingRecord:
    """Its record as it bears on data of `classes`, none of which stock weights have seen."""
    is_stock = len(set(model.classes) - set(classes)) >= STOCK_CLASSES
    return replace(model.record, complete=True) if is_stock else model.record


def _supplied_training(dataset: Dataset) -> list[Sample]:
    return [s for s in dataset.samples + dataset.left_out if s.supplied_split == "train"]


def _presuming(record: TrainingRecord, dataset: Dataset) -> TrainingRecord:
    """If it is incomplete, the record as it would be after training on the supplied split."""
    if record.complete or not (images := _supplied_training(dataset)):
        return record
    divided = {sample.recording for sample in images}
    blocks = (
        list(block)
        for frames in _recordings(dataset.samples + dataset.left_out)
        for is_training, block in groupby(frames, lambda frame: frame.supplied_split == "train")
        if not is_training and frames[0].recording in divided
    )
    seen = _seen(record, dataset)
    apart = (s for block in blocks if len(block) >= SHORTEST_BLOCK for s in block if s not in seen)
    return _with(record, images) | TrainingRecord(held_out=_marks(apart))


def _with(record: TrainingRecord, images: Sequence[Sample]) -> TrainingRecord:
    new = [frames for frames in _recordings(images) if not _marks(frames) <= record.images]
    scenes = ((_name(frames), _scene(frames)) for frames in new)
    recordings = frozenset(name + scene for name, scene in scenes if scene)
    return record | TrainingRecord(images=_marks(images), recordings=recordings)


def _seen(record: TrainingRecord, dataset: Dataset) -> set[Sample]:
    """The images that were trained on, and the held-out ones that are not independent of those."""
    if not record.images:
        return set()
    entries = np.array([list(entry) for entry in record.recordings], np.uint8)
    entries = entries.reshape(-1, NAME_BYTES + SCENE_BYTES)
    names = {entry[:NAME_BYTES] for entry in record.recordings}
    trained: list[Sample] = []
    seen: set[Sample] = set()
    for frames in _recordings(dataset.samples + dataset.left_out):
        known = {frame for frame in frames if _file_mark(frame) in record.images}
        namesake = False
        if not known:
            copies = {frame for frame in frames if _label_mark(frame) in record.images}
            is_named = _name(frames) in names and not PLAIN_NAME.fullmatch(frames[0].recording)
            if len(copies) >= COPIED_SHARE * len(frames) or is_named:
                alike = _names_of_scene(entries, _scene(frames))
                known, namesake = copies if alike else set(), is_named and _name(frames) in alike
        trained += (frame for frame in frames if frame in known)
        # A block of time with no trained frame in it is as sound as the split that set it apart.
        for block in (list(run) for _, run in groupby(frames, lambda frame: frame.split)):
            if known.intersection(block) or (namesake and not known):
                seen.update(frame for frame in block if not _marks([frame]) & record.held_out)
    seen.update(trained)
    # The dataset's own checks have compared its training split with the rest.
    checked = set(dataset.split("train"))
    others = [sample for sample in dataset.samples if sample not in checked and sample not in seen]
    return seen.union(duplicates_among(others, [s for s in trained if s not in checked]))


def _recordings(samples: Iterable[Sample]) -> list[list[Sample]]:
    """The frames of each, in order of time."""
    frames = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: (time_order(sample.name), sample.digest)):
        frames[sample.recording].append(sample)
    return list(frames.values())


def _marks(samples: Iterable[Sample]) -> frozenset[bytes]:
    return frozenset(mark(sample) for sample in samples for mark in (_file_mark, _label_mark))


def _file_mark(sample: Sample) -> bytes:
    return _hash(sample.digest, MARK_BYTES)


def _label_mark(sample: Sample) -> bytes:
    """The same for a copy that a labelling tool has scaled and encoded again."""
    if not sample.boxes:  # Its name alone would be too little to know it by.
        return _file_mark(sample)
    corners = zip(*(box[1:] for box in sample.boxes), strict=True)
    sides = (sample.width, sample.height) * 2
    mean = [
        round(97 * sum(values) / len(values) / side)
        for values, side in zip(corners, sides, strict=True)
    ]
    return _hash(f"{origin(sample.name)} {len(sample.boxes)} {mean}", MARK_BYTES)


def _name(frames: Sequence[Sample]) -> bytes:
    return _hash(frames[0].recording, NAME_BYTES)


def _hash(text: str, size: int) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:size]


def _scene(frames: Sequence[Sample]) -> bytes:
    """A difference hash of a recording's background, or nothing if no frame is on this machine."""
    some = map(thumbnail_of, frames[:: -(-len(frames) // SCENE_FRAMES)])
    if not (thumbnails := [thumbnail for thumbnail in some if thumbnail is not None]):
        return b""
    background = np.median(thumbnails, axis=0).astype(np.float32)
    cells = cv2.resize(background, (9, 9), interpolation=cv2.INTER_AREA)
    return np.packbits([cells[1:, 1:] > cells[:-1, 1:], cells[1:, 1:] > cells[1:, :-1]]).tobytes()


def _names_of_scene(entries: np.ndarray, scene: bytes) -> set[bytes]:
    """The hashed names of the recordings that show this scene."""
    if not scene:
        return set()
    differing = np.bitwise_count(entries[:, NAME_BYTES:] ^ np.frombuffer(scene, np.uint8)).sum(1)
    return {name.tobytes() for name in entries[differing <= SAME_SCENE_BITS, :NAME_BYTES]}

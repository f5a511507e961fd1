"""A dataset that was imported before, as one more source of labels."""

from pathlib import Path

from calfnet.data.dataset import Dataset
from calfnet.data.formats.export import Annotations, Entry
from calfnet.data.formats.folder import Folder
from calfnet.data.formats.shapes import Shape


def as_export(dataset: Dataset) -> Annotations:
    entries = [
        Entry(
            image=sample.path,
            name=sample.name,
            label_file=sample.name,
            shapes=[Shape(dataset.classes[box.label], *box[1:]) for box in sample.boxes],
            split=sample.split,
            supplied_split=sample.supplied_split,
            recording=sample.recording,
            lighting=sample.lighting,
            occlusion=sample.occlusion,
            camera=sample.camera,
            model_labelled=sample.model_labelled,
        )
        for sample in dataset.samples
    ]
    return Annotations(Folder(Path(), files=[]), list(dataset.classes), entries)

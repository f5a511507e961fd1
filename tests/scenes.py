"""A small synthetic pen, and detectors that have learnt something of it."""

import pytest


@pytest.fixture(scope="session")
def pen(tmp_path_factory):
    """Three large animals a frame, which a network learns at 96 px in seconds."""
    from calfnet.data.pen_dataset import pen_dataset

    recordings = {"train": 12, "val": 3, "test": 3}
    return pen_dataset(tmp_path_factory.mktemp("pen"), recordings, 8, 192, animals=3, length=4.5)


@pytest.fixture(scope="session")
def dense(pen):
    from calfnet.models.detector import new_detector
    from calfnet.training.loop import train
    from calfnet.training.settings import Augmentation, Training

    gentle = Augmentation(mosaic=False, scale=0.2)
    settings = Training(epochs=20, augmentation=gentle)
    return train(new_detector("yolov8n", pen.classes, 96), pen, settings)


@pytest.fixture(scope="session")
def narrow(pen):
    """Untrained, and quick to train."""
    from calfnet.models.detector import new_detector
    from calfnet.pruning.prune import Cut, Pruner

    cut = Cut(sp=10, method="lamp", scope="layer", refit=False)
    return Pruner(new_detector("yolov8n", pen.classes, 96)).prune(cut)


@pytest.fixture(scope="session")
def pen_folder(pen, tmp_path_factory):
    """The pen as a user's YOLO folder."""
    from benchmarks.baseline import write_yolo

    return write_yolo(pen, tmp_path_factory.mktemp("data") / "barn").parent


@pytest.fixture(scope="session")
def dense_file(dense, tmp_path_factory):
    from calfnet.models.weights import save_detector

    save_detector(dense, path := tmp_path_factory.mktemp("weights") / "dense.safetensors")
    return path

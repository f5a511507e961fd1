"""Ultralytics' own trainer, as a careful user would run it."""

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import ultralytics.data.utils
import yaml
from ultralytics.models.yolo.detect import DetectionTrainer, DetectionValidator
from ultralytics.nn.tasks import DetectionModel

from calfnet.data.dataset import Dataset
from calfnet.models.detector import Detector

ultralytics.data.utils.check_font = lambda _: None  # It would download one, for plots.


def write_yolo(dataset: Dataset, folder: Path) -> Path:
    """Lay a dataset out for Ultralytics, with the same splits, and give its data.yaml."""
    for index, sample in enumerate(dataset.samples):
        stem = f"{Path(sample.recording).name}_{index}"
        image = folder / sample.split / "images" / f"{stem}{sample.path.suffix}"
        label = folder / sample.split / "labels" / f"{stem}.txt"
        for path in (image, label):
            path.parent.mkdir(parents=True, exist_ok=True)
        image.write_bytes(sample.path.read_bytes())
        width, height = sample.width, sample.height
        label.write_text(
            "".join(
                f"{box.label} {(box.left + box.right) / 2 / width}"
                f" {(box.top + box.bottom) / 2 / height} {(box.right - box.left) / width}"
                f" {(box.bottom - box.top) / height}\n"
                for box in sample.boxes
            )
        )
    config: dict[str, Any] = {sample.split: f"{sample.split}/images" for sample in dataset.samples}
    config["names"] = list(dataset.classes)
    (folder / "data.yaml").write_text(yaml.safe_dump({"path": str(folder), **config}))
    return folder / "data.yaml"


class KeepingTrainer(DetectionTrainer):
    """Trains the network that it is given, where the stock trainer would rebuild it."""

    start: DetectionModel
    penalise: Callable[[DetectionModel], None] | None = None

    def get_model(self, *_: Any, **__: Any) -> DetectionModel:
        return copy.deepcopy(self.start).train()

    def optimizer_step(self) -> None:
        if self.penalise:
            self.penalise(self.model)
        super().optimizer_step()

    def save_model(self) -> bool:
        """The weights are taken from memory."""
        return False

    def final_eval(self) -> None:
        """The benchmarks score both sides' results themselves, with the same code."""


def train_ultralytics(
    detector: Detector,
    data: Path,
    epochs: int,
    penalise: Callable[[DetectionModel], None] | None = None,
    **settings: Any,
) -> tuple[Detector, list[float]]:
    """The last averaged weights, and each epoch's seconds of training, without validation."""
    threads = torch.get_num_threads()
    defaults = {"cache": "ram", "plots": False, "val": False, "save": False, "deterministic": False}
    trainer = KeepingTrainer(
        overrides={
            **defaults,
            "model": "yolov8n.yaml",
            "data": str(data),
            "project": str(data.parent / "runs"),
            "epochs": epochs,
            "imgsz": detector.imgsz,
            "workers": threads,
            # Its default checks mixed precision with a model that it downloads.
            "amp": "bf16" if torch.cuda.is_available() else False,
            **settings,
        }
    )
    torch.set_num_threads(threads)  # It takes fewer than it was given.
    trainer.start, trainer.penalise = detector.network, penalise
    marks: list[float] = []

    def mark(_: DetectionTrainer) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    trainer.callbacks.clear()  # Its MLflow and Ray callbacks, which switch themselves on.
    trainer.callbacks["on_train_epoch_start"] = trainer.callbacks["on_train_epoch_end"] = [mark]
    trainer.train()
    trained = detector.copy()
    trained.network.load_state_dict(trainer.ema.ema.state_dict())
    return trained, [end - start for start, end in zip(marks[::2], marks[1::2], strict=True)]


def validate_ultralytics(detector: Detector, data: Path) -> tuple[float, float]:
    """mAP50 and mAP50-95 from Ultralytics' validator, on square inputs."""
    threads = torch.get_num_threads()
    settings = {"data": str(data), "imgsz": detector.imgsz, "rect": False, "plots": False}
    validator = DetectionValidator(save_dir=data.parent / "runs", args={**settings, "workers": 0})
    network = detector.copy().network
    network.names = dict(enumerate(detector.classes))
    validator(model=network)
    torch.set_num_threads(threads)
    return validator.metrics.box.map50, validator.metrics.box.map

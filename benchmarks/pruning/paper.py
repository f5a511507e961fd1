"""The baseline: the paper's procedure, with Ultralytics' trainer and Torch-Pruning's LAMP."""

import tempfile
from pathlib import Path

import torch
from ultralytics.nn.tasks import DetectionModel

from benchmarks.baseline import train_ultralytics, write_yolo
from benchmarks.pruning.bench import Bench
from calfnet.models.detector import Detector
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import Cut
from calfnet.training.sparsity import scales_of


def cut(parent: Detector, sp: float) -> Detector:
    """Globally, which keeps more accuracy and fewer parameters than the paper's per-layer cut."""
    return Pruner(parent).prune(Cut(sp=sp, method="lamp", scope="global", refit=False))


def trained(bench: Bench, detector: Detector, epochs: int, sr: float = 0) -> Detector:
    """A step for each batch, since the default of one in four starves a short run."""

    def penalise(network: DetectionModel) -> None:
        for scale in scales_of(network):
            if scale.grad is not None:
                scale.grad.add_(torch.sign(scale.detach()), alpha=sr)

    with tempfile.TemporaryDirectory() as folder:
        data = write_yolo(bench.dataset, Path(folder))
        return train_ultralytics(detector, data, epochs, penalise if sr else None, nbs=16)[0]

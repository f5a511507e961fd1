"""P6 models, whose coarsest map does not divide an input of 96 x 160."""

from dataclasses import replace

import pytest
import torch

from calfnet.deploy.export import checked_export
from calfnet.models.detector import size_of
from calfnet.models.weights import load_detector, save_detector
from calfnet.pruning.prune import Cut, Pruner
from calfnet.training.loop import train
from calfnet.training.settings import Training
from tests.models.checkpoints import ultralytics_checkpoint
from tests.networks import same_weights


@pytest.mark.parametrize("name", ["yolov8n-p6", "yolov8n-ghost-p6"])
def test_it_is_pruned_trained_and_exported(name, pen, tmp_path):
    ultralytics_checkpoint(path := tmp_path / "best.pt", name, classes=pen.classes)
    dense = replace(load_detector(path), imgsz=160)
    pruned = Pruner(dense).prune(Cut(sp=2, method="lamp", scope="layer", refit=False))
    assert size_of(dense)["gflops"] / size_of(pruned)["gflops"] == pytest.approx(2, rel=0.05)

    few = replace(pen, samples=pen.split("train")[:4] + pen.split("val")[:2])
    save_detector(train(pruned, few, Training(epochs=1, batch=4)), tmp_path / "own")
    trained = load_detector(tmp_path / "own")
    assert not same_weights(trained, pruned)
    anchors = trained.network(torch.zeros(1, 3, 96, 160))[0].shape[-1]
    assert anchors == 12 * 20 + 6 * 10 + 3 * 5 + 2 * 3
    assert checked_export(trained, "onnx", tmp_path / "m.onnx", camera=(9, 16)).shape == (128, 192)

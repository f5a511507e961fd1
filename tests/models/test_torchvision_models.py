import pytest
import torch

from calfnet.data.decoded import Frames
from calfnet.errors import CalfnetError
from calfnet.evaluation.accuracy import evaluate
from calfnet.evaluation.predictor import torch_predictor
from calfnet.hardware import best_device
from calfnet.models.detector import new_detector
from calfnet.models.weights import load_detector, save_detector
from calfnet.pruning.prune import Pruner
from calfnet.training.settings import Training
from calfnet.training.trainer import Trainer
from tests.networks import same_weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["ssd", "faster-rcnn"])
def test_it_takes_a_step_reloads_and_is_not_pruned(name, pen, tmp_path):
    detector = new_detector(name, pen.classes, 64)
    trainer = Trainer(detector, Frames(pen.samples[:2], 64), Training(batch=2), best_device())
    box, kind, _ = trainer.run_epoch(0)
    assert 0 < box < box + kind < 1000
    save_detector(trainer.averaged(), tmp_path / "weights")
    loaded = load_detector(tmp_path / "weights")
    assert same_weights(loaded, trainer.averaged())
    assert not same_weights(loaded, detector)
    with pytest.raises(CalfnetError, match="for comparison only"):
        Pruner(loaded)


def test_torchvision_s_detections_are_scored_in_their_place_and_class(pen):
    detector = new_detector("ssd", pen.classes, 96)
    samples = pen.split("val")[:4]
    truths = [torch.from_numpy(rows) for rows in Frames(samples, 96).boxes]
    detector.network.model.forward = lambda images: [
        {"boxes": rows[:, 1:], "labels": rows[:, 0].long() + 1, "scores": torch.ones(len(rows))}
        for rows in truths
    ]
    predictor = torch_predictor(detector, torch.device("cpu"))
    assert evaluate(predictor, samples, pen.classes).map50_95 > 0.99

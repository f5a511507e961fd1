import json
import random
from dataclasses import replace

import pytest
import safetensors
import torch

from calfnet.errors import CalfnetError
from calfnet.models import weights
from calfnet.models.detector import new_detector
from calfnet.models.pretrained import in_class_order, transfer
from calfnet.models.weights import load_detector, save_detector
from tests.models.checkpoints import ultralytics_checkpoint
from tests.networks import enlivened, outputs, same_weights


def test_a_pruned_model_reloads_whole(narrow, tmp_path):
    saved = replace(narrow, classes=("站立", 'a "b"', *narrow.classes[2:]), synthetic=True)
    save_detector(saved, path := tmp_path / "model.pt")
    loaded = load_detector(path)
    assert same_weights(loaded, saved)
    assert replace(loaded, network=None) == replace(saved, network=None)
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["calfnet"])
    assert description["format_version"] == 2
    assert description["widths"]["model.0.conv"] == 8


def test_a_newer_format_is_refused(narrow, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(weights, "FORMAT_VERSION", 3)
        save_detector(narrow, tmp_path / "model")
    with pytest.raises(CalfnetError, match=r"format version 3.*Upgrade"):
        load_detector(tmp_path / "model")


@pytest.mark.parametrize("kind", ["safetensors", "pt"])
def test_a_file_cut_short_anywhere_is_named(narrow, tmp_path, kind):
    path = tmp_path / f"model.{kind}"
    save_detector(narrow, path) if kind == "safetensors" else ultralytics_checkpoint(path)
    whole = path.read_bytes()
    for length in [0, 3, 9, 500, *random.Random(0).sample(range(len(whole)), 8)]:
        path.write_bytes(whole[:length])
        with pytest.raises(CalfnetError, match=f"model.{kind}"):
            load_detector(path)


def test_missing_pretrained_weights_are_not_downloaded(tmp_path):
    with pytest.raises(CalfnetError, match="downloads no weights"):
        load_detector(tmp_path / "yolov8n.pt")


def test_the_backbone_and_neck_of_yolov8n_reach_their_places_in_p2():
    source = new_detector("yolov8n", [str(index) for index in range(80)], seed=1)
    target, share = transfer(source, new_detector("yolov8n-p2", "abcde"))
    for theirs, ours in [(0, 0), (9, 9), (15, 15), (16, 22), (18, 24), (21, 27)]:
        given, taken = source.network.model[theirs], target.network.model[ours]
        torch.testing.assert_close(taken.state_dict(), given.state_dict())
    towers = source.network.model[-1].cv2[0], target.network.model[-1].cv2[1]
    torch.testing.assert_close(*(tower.state_dict() for tower in towers))
    assert 0.85 < share < 0.95


def test_class_outputs_follow_their_names():
    source = new_detector("yolov8n", "abc", seed=1)
    enlivened(source.network)
    transferred, share = transfer(source, new_detector("yolov8n", "cab"))
    assert share > 0.9999
    for detector in (transferred, in_class_order(source, "cab")):
        expected = outputs(source.network)[:, [0, 1, 2, 3, 6, 4, 5]]
        torch.testing.assert_close(outputs(detector.network), expected)
    with pytest.raises(CalfnetError, match="the data's are a, b, d"):
        in_class_order(source, "abd")

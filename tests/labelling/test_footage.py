import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from ultralytics.utils.metrics import box_iou

from calfnet.cli import main
from calfnet.data.dataset import Dataset
from calfnet.data.images import as_jpeg, read_image
from calfnet.data.loading import load_dataset
from calfnet.data.splitting.model_labelled import apart_from_held_out, with_model_labelled
from calfnet.errors import CalfnetError
from calfnet.labelling import teacher
from calfnet.labelling.footage import frames_to_learn_from
from calfnet.labelling.self_training import learn_from
from calfnet.labelling.teacher import objects_in, open_teacher
from calfnet.labelling.views import agreed
from calfnet.models.provenance import unseen
from calfnet.models.weights import load_detector
from calfnet.store.datasets import import_dataset, read_version
from calfnet.store.objects import open_store
from calfnet.training.settings import Training
from tests.labelling.test_frames import pictures, write_video


def unlabelled(samples):
    return [replace(sample, boxes=(), recording="", split="train") for sample in samples]


def test_views_are_averaged_and_a_box_of_one_view_counts_for_little():
    first = np.array([[0, 0, 10, 10, 0.8, 0], [0, 0, 10, 11, 0.3, 0], [50, 50, 60, 60, 0, 0.6]])
    rows = agreed([first, np.array([[2, 0, 12, 10, 0.2, 0.8]])])
    np.testing.assert_allclose(rows, [[1, 0, 11, 10, 0.5, 0.4], [50, 50, 60, 60, 0, 0.3]], 1e-6)
    assert agreed([first[:0], first[:0]]).shape == (0, 6)


def test_a_general_detector_gives_the_classes_that_it_knows_or_else_any_animal(hub_detector):
    def sources(*choice, wanted=()):
        return open_teacher(hub_detector, choice, wanted).sources

    assert sources() == sources(wanted=["lying", "standing"]) == {"cow": (0, 1)}
    assert sources(wanted=["Calf", "Truck", "gate"]) == {"Calf": (0, 1), "Truck": (2,)}
    assert sources("cow=cow") == {"cow": (0,)}
    with pytest.raises(CalfnetError, match=r"no class 'hors'.*horse"):
        sources("hors")


def test_a_backbone_without_a_detector_s_head_is_refused(hub_detector, pen, tmp_path):
    from transformers import AutoModel

    shutil.copytree(hub_detector, folder := tmp_path / "backbone")
    AutoModel.from_pretrained(hub_detector).save_pretrained(folder)
    with pytest.raises(CalfnetError, match="is no trained detector"):
        objects_in(open_teacher(str(folder)), [pen.samples[0].path])


def test_no_image_is_boxed_twice(dense, pen, monkeypatch):
    own, paths = open_teacher(dense), [sample.path for sample in pen.samples[:5]]
    first, boxed, box = objects_in(own, paths[:3]), [], teacher._objects
    monkeypatch.setattr(teacher, "_objects", lambda *args: boxed.extend(args[1]) or box(*args))
    np.testing.assert_equal(objects_in(own, paths)[:3], first)
    assert boxed == [path.read_bytes() for path in paths[3:]]


def test_frames_beside_a_held_out_one_stay_out_of_training(tmp_path):
    frames = frames_to_learn_from([write_video(tmp_path / "pen.mp4", pictures())])
    splits = {10: "train", 30: "val", 33: "train", 58: "test"}
    labelled = [replace(frames[at], split=to, recording="pen#") for at, to in splits.items()]
    safe = apart_from_held_out(Dataset(classes=("calf",), samples=tuple(labelled)), frames)
    names = {frame.name for frame in safe}
    left_out = [at for at, frame in enumerate(frames) if frame.name not in names]
    assert left_out == [10, *range(24, 32), 33, *range(52, 60)]
    assert {frame.recording for frame in safe} == {"pen#"}


def test_a_video_that_another_tool_took_held_out_frames_from_stays_out(tmp_path, pen):
    videos = [write_video(tmp_path / f"pen{n}.mp4", pictures(n)[:3]) for n in (1, 12)]
    held_out = replace(pen.split("val")[0], name="valid/pen1_mp4-0007_jpg.rf.0a1b.jpg")
    safe = apart_from_held_out(replace(pen, samples=(held_out,)), frames_to_learn_from(videos))
    assert [frame.name[:6] for frame in safe] == ["pen12-"] * 3


def test_a_held_out_frame_is_known_under_another_name_and_encoding(pen, tmp_path):
    held_out, other = pen.split("val")[0], pen.split("train")[0]
    for name, sample in (("a", held_out), ("b", other)):
        (tmp_path / f"{name}.jpg").write_bytes(as_jpeg(read_image(sample.path)))
    found = zip(frames_to_learn_from([tmp_path]), (held_out, other), strict=True)
    images = [replace(frame, boxes=sample.boxes) for frame, sample in found]
    grown = with_model_labelled(replace(pen, samples=pen.split("val")), images)
    assert [[s.name for s in some] for some in (grown.split("train"), grown.left_out)] == [
        ["b.jpg"],
        ["a.jpg"],
    ]
    stored = read_version(store := open_store(), import_dataset(store, grown))
    assert [sample.model_labelled for sample in stored.split("train")] == [True]


def test_the_labeller_boxes_the_footage_s_animals_and_only_training_grows(dense, pen):
    few, rest = pen.split("train")[:16], pen.split("train")[16:]
    dataset, runs = replace(pen, samples=few + pen.split("val")), []

    def train(name, start, data, settings):
        runs.append((name, data.split("train"), settings.epochs))
        return dense

    _, grown = learn_from(unlabelled(rest), dataset, dense, Training(epochs=6), train)
    assert runs == [("labeller", few, 10)]
    assert grown.split("val") == pen.split("val") and grown.split("train")[:16] == few
    found = {s.digest: np.array(s.boxes).reshape(-1, 5) for s in grown.samples if s.model_labelled}
    overlaps = [
        box_iou(torch.tensor(s.boxes)[:, 1:], torch.tensor(found[s.digest][:, 1:])) for s in rest
    ]
    assert np.mean([(animal > 0.5).any() for image in overlaps for animal in image]) > 0.7


def train(*words):
    return CliRunner().invoke(
        main, ["train", "--epochs=1", "--imgsz=64", "--json", *map(str, words)]
    )


def test_video_and_a_teacher_alone_give_a_model_and_no_score(hub_detector, tmp_path):
    video, out = write_video(tmp_path / "pen.mp4", pictures()[:8]), tmp_path / "m.safetensors"
    done = train("--footage", video, "--teacher", hub_detector, "--model=yolov8n", "--out", out)
    result = json.loads(done.stdout)
    assert (result["train_images"], result["model_labelled"]) == (8, 8) and "map50" not in result
    assert load_detector(out).classes == ("cow",)


@pytest.mark.slow
def test_a_model_is_not_scored_on_footage_that_it_learnt_from(dense_file, pen_folder, tmp_path):
    shutil.copytree(pen_folder, data := tmp_path / "barn")
    shutil.move(data / "test/images", footage := tmp_path / "footage")
    shutil.rmtree(data / "test")
    (data / "data.yaml").write_text(
        (data / "data.yaml").read_text().replace("test: test/images", "").replace("path:", "#")
    )
    out = tmp_path / "m.safetensors"
    done = train(
        "--model", dense_file, "--data", data, "--footage", footage, "--out", out, "--imgsz=96"
    )
    assert json.loads(done.stdout)["model_labelled"] == 24
    with pytest.raises(CalfnetError, match="24 of the 24 images"):
        unseen(load_dataset(pen_folder), load_detector(out), split="test")

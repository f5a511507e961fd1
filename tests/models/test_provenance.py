import hashlib
import json
from dataclasses import replace

import cv2
import pytest
import safetensors
import safetensors.torch

from calfnet.data.dataset import Box
from calfnet.data.pen_dataset import pen_dataset
from calfnet.errors import CalfnetError
from calfnet.models.detector import new_detector
from calfnet.models.pretrained import transfer
from calfnet.models.provenance import trained_on, unseen
from calfnet.models.record import TrainingRecord
from calfnet.models.weights import load_detector, save_detector

NO_RECORD = TrainingRecord(complete=False)


def filmed(folder, seed):
    """Four recordings of 30 frames, named video0_0.jpg to video3_29.jpg."""
    dataset = pen_dataset(folder, {"train": 4}, 30, 160, seed)
    samples = (
        replace(sample, name=f"video{n // 30}_{n % 30}.jpg", recording=f"video{n // 30}_#")
        for n, sample in enumerate(dataset.samples)
    )
    return replace(dataset, samples=tuple(samples))


@pytest.fixture(scope="module")
def barn(tmp_path_factory):
    return filmed(tmp_path_factory.mktemp("barn"), 1)


@pytest.fixture(scope="module")
def blank(barn):
    return new_detector("yolov8n", barn.classes, 64)


def dealt(dataset, split_of, supplied_of=lambda video, frame: None):
    """Splits by the numbers of video and frame. A frame whose split is None is absent."""
    samples = (
        replace(sample, split=split, supplied_split=supplied_of(*divmod(n, 30)))
        for n, sample in enumerate(dataset.samples)
        if (split := split_of(*divmod(n, 30)))
    )
    return replace(dataset, samples=tuple(samples))


def by_video(*splits):
    return lambda video, frame: splits[video]


def by_time(*splits):
    return lambda video, frame: splits[frame // 10]


def names(dataset, split):
    return {sample.name for sample in dataset.split(split)}


def frames(videos, numbers=range(30)):
    return {f"video{video}_{frame}.jpg" for video in videos for frame in numbers}


def encoded_again(dataset, folder):
    """As Roboflow exports it: stretched, compressed anew and renamed."""

    def copy(sample):
        path = folder / f"{sample.name[:-4]}_jpg.rf.{sample.digest[:32]}.jpg"
        cv2.imwrite(path, cv2.resize(cv2.imread(sample.path), (128, 128)))
        x, y = 128 / sample.width, 128 / sample.height
        boxes = tuple(Box(c, a * x, b * y, r * x, d * y) for c, a, b, r, d in sample.boxes)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        moved = {"name": path.name, "path": path, "digest": digest, "recording": "frame_#"}
        return replace(sample, width=128, height=128, boxes=boxes, **moved)

    return replace(dataset, samples=tuple(map(copy, dataset.samples)))


@pytest.mark.parametrize(
    "split_of", [by_video("train", "train", "val", "test"), by_time("train", "val", "test")]
)
def test_the_split_that_a_model_trained_with_stays_whole(barn, blank, split_of):
    dataset = dealt(barn, split_of)
    assert unseen(dataset, trained_on(blank, dataset), blank) is dataset


def test_a_recording_stays_out_when_renamed_extended_and_split_anew(barn, blank, capsys):
    model = trained_on(
        blank, dealt(barn, lambda video, frame: video < 2 and frame < 12 and "train")
    )
    later = dealt(barn, by_video("val", "test", "val", "test"))
    renamed = (replace(sample, recording=f"2025/{sample.recording}") for sample in later.samples)
    left = unseen(replace(later, samples=tuple(renamed)), model)
    assert (names(left, "val"), names(left, "test")) == (frames([2]), frames([3]))
    assert "Left out 30 of the 60 val images" in capsys.readouterr().err
    assert unseen(left, model) is left


def test_blocks_of_time_that_were_held_out_survive_a_new_split(barn, blank):
    model = trained_on(blank, dealt(barn, by_time("train", "val", "test")))
    left = unseen(dealt(barn, by_video("val", "val", "train", "train")), model)
    assert names(left, "val") == frames([0, 1], range(10, 30))


def test_a_block_of_time_can_be_added_to(barn, blank):
    model = trained_on(blank, dealt(barn, by_time("train", "val", None)))
    grown = dealt(barn, by_time("train", "val", "val"))
    assert unseen(grown, model) is grown


def test_other_frames_of_a_recording_are_known_by_its_name_and_scene(barn, blank):
    even = dealt(barn, lambda video, frame: video < 3 and frame % 2 == 0 and "train")
    odd = dealt(barn, lambda video, frame: (frame % 2 or video == 3) and "val")
    assert names(unseen(odd, trained_on(blank, even.samples)), "val") == frames([3])


def test_another_farm_with_the_same_names_is_unseen(barn, blank, tmp_path):
    other = dealt(filmed(tmp_path, 2), by_video(*["val"] * 4))
    assert unseen(other, trained_on(blank, barn)) is other


def test_copies_that_were_encoded_again_are_known(barn, blank, tmp_path):
    model = trained_on(blank, barn)
    with pytest.raises(CalfnetError, match="30 of the 30 images"):
        unseen(encoded_again(dealt(barn, by_video("val", None, None, None)), tmp_path), model)


def test_a_duplicate_of_an_image_that_was_left_out_of_training_is_known(barn, blank):
    dataset = dealt(barn, by_video("train", "train", "val", "test"))
    first = dataset.split("val")[0]
    duplicate = replace(first, name="x.jpg", digest="0", recording="x", split="train")
    left = unseen(replace(dataset, left_out=(duplicate,)), trained_on(blank, [duplicate]))
    assert first.name not in names(left, "val")
    assert len(names(left, "val")) > 20


def test_a_model_without_a_record_has_seen_the_supplied_training_split(barn, blank):
    def at_random(video, frame):
        return "train" if video < 3 and frame % 3 else "val"

    theirs = replace(blank, record=NO_RECORD)
    redone = dealt(barn, by_video("train", "test", "val", "val"), at_random)
    for model in (theirs, trained_on(theirs, redone), transfer(theirs, blank)[0]):
        left = unseen(redone, blank, model)
        assert (names(left, "val"), names(left, "test")) == (frames([3]), set())
    with pytest.raises(CalfnetError, match=r"presumed to have seen.*too few are left\. Label"):
        unseen(redone, theirs, split="test")


def test_a_sound_supplied_split_stays_whole_for_a_model_without_a_record(barn, blank):
    theirs, blocks = replace(blank, record=NO_RECORD), by_time("train", "val", "test")
    for supplied_of in (blocks, lambda video, frame: None):
        dataset = dealt(barn, blocks, supplied_of)
        assert unseen(dataset, theirs) is dataset
    whole = dealt(barn, by_video(*["val"] * 4), blocks)
    assert names(unseen(whole, theirs), "val") == frames(range(4), range(10, 30))


def test_data_that_was_listed_for_training_and_validation_alike_has_all_been_seen(barn, blank):
    dataset = dealt(barn, by_video("train", "train", "val", "test"), lambda video, frame: "train")
    with pytest.raises(CalfnetError, match="30 of the 30 images"):
        unseen(dataset, replace(blank, record=NO_RECORD))


def test_stock_weights_have_seen_none_of_the_data(barn, blank):
    coco = new_detector("yolov8n", [*map(str, range(79)), barn.classes[0]], 64)
    start, _ = transfer(replace(coco, record=NO_RECORD), blank)
    redone = dealt(barn, by_video("train", "train", "val", "val"), by_time("train", "train", "val"))
    assert unseen(redone, start, trained_on(start, redone)) is redone


def test_the_record_is_saved_compactly_and_names_no_file(barn, blank, tmp_path):
    model = trained_on(blank, barn)
    save_detector(model, path := tmp_path / "model.safetensors")
    assert load_detector(path).record == model.record == transfer(model, blank)[0].record
    assert b"video" not in path.read_bytes()
    assert len(json.dumps(model.record.as_json())) < 18 * len(barn.samples)


def test_weights_of_format_1_open_without_a_record(blank, tmp_path):
    save_detector(blank, path := tmp_path / "model.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["calfnet"]) | {"format_version": 1}
    del description["trained_on"]
    tensors = blank.network.state_dict()
    safetensors.torch.save_file(tensors, path, {"calfnet": json.dumps(description)})
    assert load_detector(path).record == NO_RECORD

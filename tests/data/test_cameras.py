from collections import Counter

import cv2
import numpy as np
import pytest

from calfnet.data.checks.checking import Choices, check_dataset


def film(folder, name, camera, count, night=False):
    """An animal that wanders over a floor whose pattern is the camera's."""
    floor = np.random.default_rng(camera).integers(70, 200, (9, 12, 3), np.uint8)
    floor, rng = cv2.resize(floor, (128, 96)), np.random.default_rng(list(name.encode()))
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        pixels, (left, top) = floor.copy(), rng.integers(0, 70, 2)
        pixels[top : top + 24, left : left + 24] = (
            rng.integers(0, 255, (3, 3, 3)).repeat(8, 0).repeat(8, 1)
        )
        cv2.imwrite(folder / f"{name}_frame{number}.png", pixels // 4 if night else pixels)
        row = f"0 {(left + 12) / 128} {(top + 12) / 96} {24 / 128} {24 / 96}"
        (folder / f"{name}_frame{number}.txt").write_text(row)
    (folder / "classes.txt").write_text("calf")


def dataset_of(*sources):
    return check_dataset(sources, Choices(), {}).dataset


def test_one_camera_is_no_slice_by_day_or_by_night(tmp_path):
    for day in "abc":
        film(tmp_path, day, 1, 20, night=day == "c")
    assert {sample.camera for sample in dataset_of(tmp_path).samples} == {""}


def test_cameras_are_told_apart_by_their_views_and_the_table_names_them(tmp_path):
    for camera, name in enumerate(("gate", "yard")):
        for day in "ab":
            film(tmp_path, f"{name}_{day}", camera, 20, night=day == "b")
    dataset = dataset_of(tmp_path)
    assert all(sample.name.startswith(sample.camera + "_") for sample in dataset.samples)
    (tmp_path / "images.csv").write_text("image,camera\ngate_a_frame0.png,North")
    assert {s.camera for s in dataset_of(tmp_path).samples if "gate" in s.name} == {"North"}


@pytest.mark.parametrize("added", ["as a source", "to train"])
def test_a_new_camera_s_one_recording_is_split_by_blocks_of_time(tmp_path, added):
    for day, split in zip("abcdefgh", ["train"] * 6 + ["val", "test"], strict=True):
        film(tmp_path / "barn" / split, f"gate_{day}", 1, 20)
    before = dataset_of(tmp_path / "barn")
    film(tmp_path / ("barn/train" if added == "to train" else "new"), "yard", 2, 50)
    after = dataset_of(
        *([tmp_path / "barn"] if added == "to train" else [before, tmp_path / "new"])
    )
    splits = {sample.digest: sample.split for sample in after.samples}
    assert all(splits[sample.digest] == sample.split for sample in before.samples)
    new = Counter(sample.split for sample in after.samples if sample.camera == "yard_frame")
    assert new["train"] >= 30 and new["val"] >= 5 and new["test"] >= 5

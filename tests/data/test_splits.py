import shutil
from collections import defaultdict
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np
import pytest

from calfnet.data.dataset import SPLITS, count_boxes
from calfnet.data.loading import load_dataset
from calfnet.data.splitting.splits import split_record
from calfnet.errors import CalfnetError
from tests.data import exports
from tests.data.exports import CLASSES, check, content, footage, found, save, stills, truth


def pens(numbers, frames=6):
    return [item for number in numbers for item in footage(number, f"pen{number}", frames)]


def splits_by_pen(dataset):
    splits = defaultdict(set)
    for sample in dataset.samples:
        splits[sample.name.rpartition("/")[2].partition("_")[0]].add(sample.split)
    return splits


def duplicate_of(item, name, split):
    noise = np.random.default_rng(0).normal(8, 3, item.pixels.shape)
    return replace(
        item, name=name, split=split, pixels=(item.pixels + noise).clip(0, 255).astype(np.uint8)
    )


def test_recordings_stay_whole_and_a_rare_class_reaches_every_split(tmp_path):
    items = [item for n in range(12) for item in footage(n, f"pen{n}", 6, CLASSES[: 2 + (n < 3)])]
    dataset = load_dataset(exports.ultralytics(tmp_path, items))
    assert all(len(splits) == 1 for splits in splits_by_pen(dataset).values())
    assert [len(dataset.split(split)) for split in SPLITS] == [48, 12, 12]
    assert all(all(count_boxes(CLASSES, dataset.split(split)).values()) for split in SPLITS)


def test_one_recording_is_split_into_blocks_of_time_with_gaps(tmp_path):
    exports.ultralytics(tmp_path, footage(0, "pen", 140))
    dataset = load_dataset(tmp_path)
    runs = [
        [int(s.name[-8:-4]) for s in run] for _, run in groupby(dataset.samples, lambda s: s.split)
    ]
    assert {sample.split for sample in dataset.samples} == set(SPLITS)
    assert min(map(len, runs)) >= 16
    assert all(later[0] - earlier[-1] == 3 for earlier, later in pairwise(runs))
    assert load_dataset(tmp_path).version == dataset.version


def test_a_recording_keeps_its_split_as_the_folder_grows(tmp_path):
    before = splits_by_pen(load_dataset(exports.ultralytics(tmp_path, pens(range(4)))))
    grown = load_dataset(exports.ultralytics(tmp_path, pens(range(14), frames=8)))
    assert before.items() <= splits_by_pen(grown).items()
    assert 0.6 <= len(grown.split("train")) / len(grown.samples) <= 0.8


def test_blocks_of_time_keep_their_splits_as_a_recording_grows(tmp_path):
    before = check(exports.ultralytics(tmp_path, footage(0, "pen", 70))).dataset
    exports.ultralytics(tmp_path, footage(0, "pen", 140))
    after = check(tmp_path, record=split_record(before)).dataset
    now = {sample.name: sample.split for sample in after.samples + after.left_out}
    assert all(now[sample.name] == sample.split for sample in before.samples)


def test_a_split_by_frame_is_made_again_by_recording(tmp_path, capsys):
    items = pens(range(8), frames=10)
    for item in items[::4]:
        item.split = "val"
    dataset = load_dataset(exports.ultralytics(tmp_path, items))
    assert "the supplied split leaks" in capsys.readouterr().err
    assert all(len(splits) == 1 for splits in splits_by_pen(dataset).values())
    assert len(dataset.samples) == 80 and dataset.split("test")


def test_a_stray_frame_joins_its_recording(tmp_path):
    items = pens(range(4), frames=10)
    for item in items[30:]:
        item.split = "val"
    expected = truth(items)
    items[3].split = "val"
    checked = check(exports.ultralytics(tmp_path, items))
    assert content(checked.dataset) == expected
    assert [problem.file for problem in found(checked, "shared recording")] == [
        "images/val/pen0_0003.jpg"
    ]


def test_isolated_duplicates_and_copies_leave_train_and_the_split_is_kept(tmp_path):
    items = stills(count=12)
    items += [
        duplicate_of(items[0], "again.jpg", "val"),
        replace(items[1], name="b.jpg", split="test"),
    ]
    checked = check(exports.ultralytics(tmp_path, items))
    assert content(checked.dataset) == truth(items[2:])
    assert [p.file[-12:] for kind in ("near twin", "copy") for p in found(checked, kind)] == [
        "photo0x0.jpg",
        "photo0x1.jpg",
    ]


def test_duplicates_with_unrelated_names_end_in_one_split(tmp_path):
    items = [replace(item, split="train") for item in stills(count=20)]
    items += [duplicate_of(item, f"{chr(97 + n)}.jpg", "val") for n, item in enumerate(items)]
    checked = check(exports.ultralytics(tmp_path, items))
    splits = {name: split for name, (split, _) in content(checked.dataset).items()}
    assert found(checked, "leaking split") and len(splits) == 40
    assert all(splits[a.name] == splits[b.name] for a, b in zip(items, items[20:], strict=False))


@pytest.mark.parametrize("animals", [0, 1, 6])
def test_a_fixed_background_alone_makes_no_duplicates(tmp_path, animals):
    rng = np.random.default_rng(1)
    floor = exports.scene(rng)
    items = [
        exports.still(rng, f"{number:03}.jpg", SPLITS[number % 5 // 3], floor, animals=animals or 1)
        for number in range(60)
    ]
    if not animals:
        items[1:] = [
            replace(i, boxes=[], pixels=floor + rng.integers(0, 4, floor.shape, np.uint8))
            for i in items[1:]
        ]
    assert content(load_dataset(exports.ultralytics(tmp_path, items))) == truth(items)


@pytest.mark.parametrize("name", ["{:05}.jpg", "IMG_{}.jpg", "{:03}_jpg.rf.5e1f.jpg"])
def test_plainly_numbered_frames_that_were_split_at_random_are_split_again(tmp_path, name):
    rng = np.random.default_rng(2)
    floor, items = exports.scene(rng), []
    for number in range(70):  # The animals move too fast to make duplicates, and a shadow slowly.
        shaded = floor.copy()
        shaded[:, number : number + 20] //= 2
        split = SPLITS[rng.choice(3, p=[0.6, 0.2, 0.2])]
        items.append(exports.still(rng, name.format(number), split, shaded))
    checked = check(exports.ultralytics(tmp_path, items))
    assert "leaks: 0 of its" in found(checked, "leaking split")[0].message
    used = {sample.name.rpartition("/")[2]: sample.split for sample in checked.dataset.samples}
    splits = [used.get(item.name) for item in items]
    assert set(SPLITS) <= set(splits)
    assert all(a == b or not (a and b) for a, b in pairwise(splits))


def darkened(items):
    return [replace(item, pixels=item.pixels // 4) for item in items]


def lightings(dataset, split):
    return {sample.lighting for sample in dataset.split(split)}


@pytest.mark.parametrize(("days", "nights"), [(2, 1), (3, 1), (7, 1), (5, 2), (8, 3)])
@pytest.mark.parametrize("first", [0, 20, 40])
def test_a_new_split_gives_each_lighting_to_train_then_val_then_test(tmp_path, days, nights, first):
    items = pens(range(first, first + days), 8) + darkened(pens(range(90, 90 + nights), 8))
    dataset = check(exports.ultralytics(tmp_path, items)).dataset
    assert all("night" in lightings(dataset, split) for split in SPLITS[:nights])
    assert all("day" in lightings(dataset, split) for split in SPLITS[:2])


def test_train_keeps_a_lighting_even_where_classes_would_be_better_balanced_without(tmp_path):
    classes = list("abcdefgh")
    items = [i for n in range(4) for i in footage(n, f"pen{n}", 8, classes[: 8 if n == 0 else 1])]
    items += darkened(footage(9, "pen9", 8, classes))
    before = check(exports.ultralytics(tmp_path, items, classes)).dataset
    record = {"pen0_#": "train", "pen1_#": "train", "pen2_#": "val", "pen3_#": "test"}
    for dataset in (before, check(tmp_path, record=record).dataset):
        assert lightings(dataset, "train") == {"day", "night"}


def test_a_supplied_split_by_time_is_kept(tmp_path):
    items = footage(0, "cam1", 40)
    for item in items[33:]:
        item.split = "val"
    assert content(load_dataset(exports.ultralytics(tmp_path, items))) == truth(items)


def test_folders_that_each_number_from_one_are_not_one_recording(tmp_path):
    items = footage(0, "frame", 12) + [replace(i, split="val") for i in footage(1, "frame", 6)]
    dataset = load_dataset(exports.ultralytics(tmp_path, items))
    assert [len(dataset.split(split)) for split in SPLITS] == [12, 6, 0]


def test_the_same_folder_for_train_and_val_is_no_split(tmp_path):
    exports.ultralytics(tmp_path, pens(range(7)))
    save(tmp_path / "data.yaml", f"train: images/train\nval: images/train\nnames: {CLASSES}")
    dataset = load_dataset(tmp_path)
    assert [len(dataset.split(split)) for split in SPLITS] == [30, 6, 6]
    assert {sample.supplied_split for sample in dataset.samples} == {"train"}


def test_roboflows_augmented_copies_stay_together(tmp_path):
    items = [
        replace(
            item,
            name=f"{chr(97 + n)}_jpg.rf.{flip + 1}e5f.jpg",
            pixels=item.pixels[::flip],
            split="train",
        )
        for n, item in enumerate(stills(count=14))
        for flip in (1, -1)
    ]
    by_origin = splits_by_pen(load_dataset(exports.ultralytics(tmp_path, items)))
    assert len(by_origin) == 14 and all(len(splits) == 1 for splits in by_origin.values())


def test_frames_named_by_the_clock_are_grouped_by_camera_and_day(tmp_path):
    items = [
        replace(item, name=f"barn_2024-06-1{day}_15-{minute}0-00.jpg")
        for day in range(4)
        for minute, item in enumerate(footage(day, "", 5))
    ]
    dataset = load_dataset(exports.ultralytics(tmp_path, items))
    assert {s.recording for s in dataset.samples} == {f"barn_2024-06-1{day}#" for day in range(4)}


def test_a_video_in_which_nothing_moves_cannot_be_split(tmp_path):
    exports.ultralytics(tmp_path, footage(0, "pen", 1))
    for number in range(1, 30):
        for file in list(tmp_path.rglob("pen_0000.*")):
            shutil.copy(file, file.with_stem(f"pen_{number:04}"))
    with pytest.raises(CalfnetError, match="too much alike"):
        load_dataset(tmp_path)
    whole = load_dataset(tmp_path, whole=True).split("test")
    assert [(s.recording, s.supplied_split) for s in whole] == [("pen_#", None)] * 30

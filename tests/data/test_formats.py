import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from calfnet.data.loading import load_dataset
from calfnet.errors import CalfnetError
from tests.data import exports
from tests.data.exports import CLASSES, WRITERS, Still, check, content, found, save, stills, truth


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("seed", range(5))
def test_a_random_dataset_imports_to_the_same_boxes_from_every_format(tmp_path, write, seed):
    items = stills(seed, count=6 + seed)
    source = write(tmp_path / "barn", items)
    if seed % 2:
        source = Path(shutil.make_archive(tmp_path / "export", "zip", tmp_path, "barn"))
    assert content(load_dataset(source)) == truth(items)


@pytest.mark.parametrize("write", WRITERS)
def test_damaged_label_files_give_a_message_and_never_a_traceback(tmp_path, write):
    rng = np.random.default_rng(0)
    write(tmp_path, stills(count=3))
    files = sorted(file for file in tmp_path.rglob("*.*") if file.suffix != ".jpg")
    scraps = [b"", b"nan", b"1e999", b"-", b"null", b"[]", b"{}", b'"', b"\xff", b"\n", b"<", b","]
    refused = 0
    for _ in range(60):
        file = files[rng.integers(len(files))]
        clean = file.read_bytes()
        start = rng.integers(len(clean) + 1)
        scrap = scraps[rng.integers(len(scraps))]
        file.write_bytes(clean[:start] + scrap + clean[start + rng.integers(8) :])
        try:
            dataset = check(tmp_path).trusted()
        except CalfnetError:
            refused += 1
        else:
            for sample in dataset.samples:
                for _, left, top, right, bottom in sample.boxes:
                    assert 0 <= left < right <= sample.width and 0 <= top < bottom <= sample.height
        file.write_bytes(clean)
    assert refused > 10


def test_the_version_follows_content_and_not_format_or_place(tmp_path):
    items = stills()
    versions = {
        load_dataset(write(tmp_path / write.__name__, items)).version
        for write in (exports.ultralytics, exports.roboflow, exports.cvat)
    }
    assert len(versions) == 1
    items[0].boxes.pop()
    assert load_dataset(exports.ultralytics(tmp_path / "less", items)).version not in versions


def test_a_data_yaml_may_list_some_images_of_a_folder(tmp_path):
    items = stills()
    exports.darknet(tmp_path, items)
    save(tmp_path / "data.yaml", f"train: train.txt\nval: [valid.txt]\nnames: {CLASSES}")
    assert content(load_dataset(tmp_path / "data.yaml")) == truth(items[:-1])


def test_yaml_class_names_stay_text(tmp_path):
    exports.ultralytics(tmp_path, stills())
    save(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [no, 007, 1.10]")
    assert load_dataset(tmp_path).classes == ("no", "007", "1.10")


def test_each_labelimg_folder_is_read_with_its_own_class_list(tmp_path):
    items = stills()
    exports.labelimg(tmp_path, items[:-1])
    exports.labelimg(tmp_path, items[-1:], CLASSES[::-1])
    assert content(load_dataset(tmp_path)) == truth(items)


def test_cocos_unused_parent_category_is_no_class(tmp_path):
    assert load_dataset(exports.coco(tmp_path, stills())).classes == tuple(CLASSES)


def test_coco_files_that_disagree_about_an_image_are_refused(tmp_path):
    exports.coco(tmp_path, stills())
    labels = json.loads((tmp_path / "annotations/instances_val2024.json").read_text())
    save(tmp_path / "annotations/all.json", json.dumps(labels))
    assert check(tmp_path).images == 10
    labels["annotations"].pop()
    save(tmp_path / "annotations/all.json", json.dumps(labels))
    with pytest.raises(CalfnetError, match="labelled again, and differently"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ('box xtl="20" ytl="25" xbr="40" ybr="35" rotation="90"', (25, 20, 35, 40)),
        ('polygon points="10,12;30,8;22,40"', (10, 8, 30, 40)),
        ('ellipse cx="30" cy="30" rx="10" ry="5" rotation="90"', (25, 20, 35, 40)),
        ('mask rle="0, 12" left="5" top="6" width="4" height="3"', (5, 6, 9, 9)),
    ],
)
def test_cvat_shapes_become_the_boxes_around_them(tmp_path, shape, box):
    save(tmp_path / "a.jpg", stills()[0].pixels)
    body = f'<image name="a.jpg"><{shape} label="站立"/><points label="站立" points="1,1"/></image>'
    save(tmp_path / "annotations.xml", exports.cvat_xml(body))
    checked = check(tmp_path)
    assert checked.dataset.samples[0].boxes == ((2, *box),)
    assert found(checked, "not a box")[0].line == 3


def test_a_cvat_track_ends_where_it_is_outside(tmp_path):
    for number, item in enumerate(stills(count=3)):
        save(tmp_path / "images" / f"frame_{number:06}.PNG", item.pixels)
    boxes = "".join(
        f'<box frame="{n}" outside="{n}" xtl="1" ytl="2" xbr="9" ybr="8"/>' for n in (0, 1)
    )
    save(tmp_path / "annotations.xml", exports.cvat_xml(f'<track label="站立">{boxes}</track>'))
    samples = check(tmp_path).trusted().samples
    assert [sample.boxes for sample in samples] == [((2, 1, 2, 9, 8),), (), ()]


def test_each_of_many_cvat_tasks_gets_its_own_frames(tmp_path):
    for number, item in enumerate(stills(count=12)):
        save(tmp_path / f"task{number}/images/frame_000000.jpg", item.pixels)
        box = f'<box frame="0" xtl="{number}" ytl="2" xbr="30" ybr="8"/>'
        save(
            tmp_path / f"task{number}/annotations.xml",
            exports.cvat_xml(f'<track label="站立">{box}</track>'),
        )
    lefts = {
        sample.name.split("/")[0]: sample.boxes[0].left for sample in load_dataset(tmp_path).samples
    }
    assert lefts == {f"task{number}": number for number in range(12)}


def test_a_via_box_takes_its_last_listed_label_that_is_kept(tmp_path):
    boxes = [("ruminating+lying", 0, 0, 9, 9), ("standing", 20, 20, 30, 30)]
    classes = ["standing", "lying", "ruminating"]
    exports.via(tmp_path, [Still("a.jpg", stills()[0].pixels, boxes)], classes)
    assert check(tmp_path).boxes == {"standing": 1, "lying": 0, "ruminating": 1}
    assert check(tmp_path, drop=["ruminating"]).boxes == {"standing": 1, "lying": 1}


@pytest.mark.parametrize("write", [exports.via, exports.via2_csv])
def test_vias_rows_may_have_been_through_a_spreadsheet(tmp_path, write):
    items = stills()
    (file,) = write(tmp_path, items).glob("*.csv")
    lines = file.read_text().splitlines()
    start = next(n for n, line in enumerate(lines) if "_id," in line)
    header, *rows = csv.reader(lines[start:])
    with file.open("w") as saved:
        saved.writelines(f"{line}\n" for line in lines[:start])
        rows = [row[::-1] for row in ([title.upper() for title in header], *rows)]
        csv.writer(saved, delimiter=";", quoting=csv.QUOTE_ALL).writerows(rows)
    assert content(load_dataset(tmp_path)) == truth(items)


def test_a_label_file_without_its_images_is_still_counted(tmp_path):
    items = stills()
    exports.via(tmp_path, items)
    shutil.rmtree(tmp_path / "train")
    checked = check(tmp_path / "labels.csv")
    assert sum(checked.boxes.values()) == sum(len(item.boxes) for item in items)
    assert len(found(checked, "missing image")) == 8


def test_several_formats_in_one_folder_need_a_choice(tmp_path):
    items = stills()
    exports.labelimg(tmp_path, items)
    for item in items:
        save(tmp_path / item.split / f"{exports.stem(item)}.xml", exports.voc_xml(item))
    with pytest.raises(CalfnetError, match=r"several formats: yolo .*, voc"):
        load_dataset(tmp_path)
    assert content(check(tmp_path, label_format="voc").trusted()) == truth(items)


def test_a_folder_that_is_marked_as_ignored_is_no_part_of_the_dataset(tmp_path):
    items = stills()
    save(exports.voc(tmp_path, items) / "pictures" / "drawn.jpg", items[0].pixels)
    save(tmp_path / "pictures" / ".calfnetignore", "")
    assert content(load_dataset(tmp_path)) == truth(items)


def test_ava_is_refused_by_name(tmp_path):
    save(tmp_path / "annotations" / "ava_train_v2.2.csv", "video0,000000,0,0,4,4,0,0\n")
    with pytest.raises(CalfnetError, match="AVA format"):
        load_dataset(tmp_path)


def test_images_alone_are_refused(tmp_path):
    save(tmp_path / "a.jpg", stills()[0].pixels)
    with pytest.raises(CalfnetError, match="1 images and no labels"):
        load_dataset(tmp_path)

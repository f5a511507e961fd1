"""What each labelling tool can draw, against boxes worked out by hand."""

import json
import math

import numpy as np
import pytest

from calfnet.errors import CalfnetError
from tests.data import exports
from tests.data.exports import check, save


@pytest.fixture
def boxes(tmp_path):
    """Saves a label file beside a.png, of 100 x 100 pixels, and gives the boxes that are read."""
    save(tmp_path / "a.png", np.zeros((100, 100, 3), np.uint8))

    def boxes(name, content):
        save(tmp_path / name, content if isinstance(content, str) else json.dumps(content))
        dataset = check(tmp_path).trusted()
        return [(dataset.classes[box.label], *box[1:]) for box in dataset.samples[0].boxes]

    return boxes


BNDBOX = "<bndbox><xmin>20</xmin><ymin>45</ymin><xmax>60</xmax><ymax>55</ymax></bndbox>"
ATTRIBUTE = "<attribute><name>{}</name><value>{}</value></attribute>".format
POLYGON = "<polygon><pt><x>20</x><y>45</y></pt><pt><x>60</x><y>55</y></pt></polygon>"
ROBNDBOX = f"<cx>40</cx><cy>50</cy><w>40</w><h>10</h><angle>{math.pi / 2}</angle>"


@pytest.mark.parametrize(
    ("body", "box"),
    [
        (
            f"{BNDBOX}<attributes>{ATTRIBUTE('tag', 9)}{ATTRIBUTE('rotation', 30)}</attributes>",
            (20.18, 35.67, 59.82, 64.33),
        ),
        (f"<robndbox>{ROBNDBOX}</robndbox>", (35, 30, 45, 70)),
        (POLYGON, (20, 45, 60, 55)),
        (f"{POLYGON}<attributes>lame=no, rotation=270.0</attributes>", (35, 30, 45, 70)),
        (f"<part><name>head</name>{BNDBOX.replace('20', '50')}</part>{BNDBOX}", (20, 45, 60, 55)),
    ],
    ids=range(5),
)
def test_voc(boxes, body, box):
    deleted = f"<object><name>cow</name><deleted>1</deleted>{POLYGON}</object>"
    text = f"<annotation><object><name>calf</name>{body}</object>{deleted}</annotation>"
    assert boxes("a.xml", text) == [("calf", *box)]


@pytest.mark.parametrize(
    "row",
    [
        "0.4 0.5 0.4 0.2 17",
        "0.4 0.5 0.4 0.2 0",
        "0.2 0.5 0.4 0.4 0.6 0.5 0.4 0.6 3",
        "0.4 0.5 0.4 0.2 0.3 0.5 2 0 0 0",
        "0.4 0.5 0.4 0.2 0.3 0.5 2 0.9 0.9 1 0.3 0.5 2",
    ],
)
def test_yolo_rows_with_a_track_or_keypoints_beside_label_studios_notes(tmp_path, boxes, row):
    save(tmp_path / "classes.txt", "calf")
    save(tmp_path / "notes.json", json.dumps({"categories": [{"id": 0, "name": "calf"}]}))
    assert boxes("a.txt", f"0 {row}") == [("calf", 20, 40, 60, 60)]


@pytest.mark.parametrize(
    "shape",
    [
        {"bbox": [0, 0, 0, 0], "segmentation": [[20, 40, 30, 60], [60, 50, 55, 45]]},
        {"segmentation": [20, 40, 60, 45, 30, 60]},
    ],
)
def test_coco_polygons_on_an_image_that_is_named_by_its_address(boxes, shape):
    content = {
        "images": [{"id": 1, "file_name": "/data/local-files/?d=pen%2F%61.png"}],
        "categories": [{"id": 1, "name": "calf"}],
        "annotations": [{"image_id": "1", "category_id": 1, **shape}],
    }
    assert boxes("result.json", content) == [("calf", 20, 40, 60, 60)]


def test_cvat_polygons_of_one_group_are_one_animal(boxes):
    shapes = "".join(
        f'<polygon label="站立" points="{x},10;{x + 5},20;{x},30" {group}/>'
        for x, group in [(10, 'group_id="1"'), (30, 'group_id="1"'), (50, ""), (70, "")]
    )
    found = boxes("all.xml", exports.cvat_xml(f'<image name="a.png">{shapes}</image>'))
    assert [(box[1], box[3]) for box in found] == [(10, 35), (50, 55), (70, 75)]


def test_labelme(boxes):
    shapes = [
        ("circle", [[50, 50], [53, 54]], None, "a"),
        ("mask", [[10, 10], [19, 14]], None, "b"),
        ("oriented_rectangle", [[20, 10], [30, 20], [20, 30], [10, 20]], None, "c"),
        (None, [[1, 1], [9, 1], [5, 8]], 0, "d"),
        ("polygon", [[21, 2], [29, 2], [25, 9]], 0, "d"),
        ("polygon", [[41, 2], [49, 2], [45, 9]], 1, "d"),
        ("linestrip", [[1, 1], [9, 9]], None, "rail"),
        ("polygon", [[1, 1], [9, 1], [5, 8]], None, "__ignore__"),
    ]
    keys = ("shape_type", "points", "group_id", "label")
    assert boxes("a.json", {"shapes": [dict(zip(keys, s, strict=True)) for s in shapes]}) == [
        ("a", 45, 45, 55, 55),
        ("b", 10, 10, 20, 15),
        ("c", 10, 10, 30, 30),
        ("d", 1, 1, 29, 9),
        ("d", 41, 2, 49, 9),
    ]


@pytest.mark.parametrize(
    ("numbers", "box"),
    [
        ([3, 50, 40, 10], (40, 30, 60, 50)),
        ([4, 50, 40, 10, 5], (40, 35, 60, 45)),
        ([8, 10, 30, 20, 15, 40, 30, 25, 45], (10, 15, 40, 45)),
        ([9, 53, 44, 45, 40, 54, 37], (45, 35, 55, 45)),
    ],
)
def test_via_3(boxes, numbers, box):
    project = {
        "attribute": {"1": {"options": {"0": "calf"}}},
        "file": {"1": {"fname": "a.png"}},
        "view": {"1": {"fid_list": ["1"]}},
        "metadata": {"1_x": {"vid": "1", "xy": numbers, "av": {"1": "0"}}},
    }
    assert boxes("project.json", project) == [("calf", *box)]


CIRCLE = {"name": "circle", "cx": 50, "cy": 40, "r": 10}


def via2(shape, attributes):
    """Regions by their numbers, as VIA 1 keeps them."""
    regions = {"0": {"shape_attributes": shape, "region_attributes": attributes}}
    return {"a.png99": {"filename": "a.png", "regions": regions}}


@pytest.mark.parametrize(
    ("shape", "attributes", "box"),
    [
        (CIRCLE, {}, ("object", 40, 30, 60, 50)),
        (
            {"name": "ellipse", "cx": 50, "cy": 40, "rx": 10, "ry": 5, "theta": math.pi / 2},
            {"animal": {"calf": True, "cow": False}, "notes": ""},
            ("calf", 45, 30, 55, 50),
        ),
        (
            {"name": "polygon", "all_points_x": [5, 30, 9], "all_points_y": [8, 2, 40]},
            {"label": "2041", "Class": "calf"},
            ("calf", 5, 2, 30, 40),
        ),
    ],
)
def test_via_2(boxes, shape, attributes, box):
    assert boxes("via_region_data.json", via2(shape, attributes)) == [box]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"animal": "calf", "posture": "lying"}, "animal, posture, and any could be the class"),
        ({"class": {"lying": True, "drinking": True}}, "lying and drinking, but a box has one"),
    ],
)
def test_a_via_2_region_without_one_class_is_refused(boxes, attributes, message):
    with pytest.raises(CalfnetError, match=message):
        boxes("via.json", via2(CIRCLE, attributes))

import importlib
import unicodedata

import cv2
import numpy as np
import pytest
from PIL import Image

from calfnet.data.images import read_image
from calfnet.data.loading import load_dataset
from calfnet.errors import CalfnetError
from tests.data import exports
from tests.data.exports import WRITERS, check, content, found, save, stills, truth

FIRST_LABELS, FIRST_IMAGE = "labels/train/photo0x0.txt", "images/train/photo0x0.jpg"


@pytest.fixture
def items():
    return stills()


@pytest.fixture
def barn(tmp_path, items):
    return exports.ultralytics(tmp_path, items)


@pytest.mark.parametrize("write", WRITERS)
def test_files_as_people_save_them_give_the_same_dataset(tmp_path, write, items):
    items[0].name, items[1].name, items[2].name = "veau été.JPG", "犊牛.png", "a.b c.jpeg"
    items[2].pixels = cv2.cvtColor(items[2].pixels, cv2.COLOR_BGR2GRAY)
    write(tmp_path, items)
    for file in list(tmp_path.rglob("*.*")):
        if file.suffix in (".txt", ".names", ".yaml", ".xml", ".json", ".csv"):
            text = file.read_text().replace("\n", "\r\n\r\n")
            text = text.replace(" 0.", "\t0.") if file.suffix == ".txt" else text
            save(file, b"\xef\xbb\xbf" + text.encode())
        save(tmp_path / "__MACOSX" / file.relative_to(tmp_path), b"\0\5\26\7")
        save(file.with_name(f"._{file.name}"), b"\0\5\26\7")
        save(file.with_name("Thumbs.db"), b"\xd0\xcf")
        if file.name == items[0].name:
            file.rename(file.with_name(unicodedata.normalize("NFD", file.name)))
        elif file.stem == "photo0x3":
            file.rename(file.with_suffix(file.suffix.upper()))
    items[3].name = "photo0x3.JPG"
    assert content(load_dataset(tmp_path)) == truth(items)


def test_loading_changes_no_file(barn):
    def snapshot():
        return {file: file.is_file() and file.read_bytes() for file in barn.rglob("*")}

    before = snapshot()
    load_dataset(barn)
    assert snapshot() == before


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("labelled_upright", [True, False])
def test_boxes_stay_on_the_animal_under_exif_rotation(
    tmp_path, suffix, orientation, labelled_upright
):
    stored = np.zeros((60, 100, 3), np.uint8)
    stored[8:24, 16:48] = 255
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(stored).save(tmp_path / f"a{suffix}", exif=exif)
    upright = read_image(tmp_path / f"a{suffix}")
    left, top, width, height = cv2.boundingRect((upright[..., 0] > 128).astype(np.uint8))
    box = (left, top, left + width, top + height)
    seen, drawn = (upright, box) if labelled_upright else (stored, (16, 8, 48, 24))
    save(tmp_path / "a.xml", exports.voc_xml(exports.Still("a", seen, [("calf", *drawn)])))
    (sample,) = check(tmp_path).trusted().samples
    assert (sample.height, sample.width) == upright.shape[:2] == (100, 60)
    assert sample.boxes == ((0, *box),)


def test_a_voc_size_is_checked_against_the_image(tmp_path, items):
    exports.voc(tmp_path, items)
    first, (width, height) = tmp_path / "Annotations/photo0x0.xml", items[0].size
    save(first, exports.voc_xml(items[0], (0, 0)))
    assert content(load_dataset(tmp_path)) == truth(items)
    save(first, exports.voc_xml(items[0], (2 * width, 2 * height)))
    assert check(tmp_path).dataset.samples[0].boxes[0].right == items[0].boxes[0][3] / 2
    save(first, exports.voc_xml(items[0], (2 * width, height)))
    with pytest.raises(CalfnetError, match="cropped, turned or replaced"):
        load_dataset(tmp_path)


def test_polygons_are_boxed_and_empty_and_repeated_boxes_dropped(barn, items):
    rows = ["0 0 0 0.5 0.25 0.25 0.5", "1 0.5 0.5 0 0.2", "2 1 0.5 0.2 1", "2 1 0.5 0.2 1"]
    save(barn / FIRST_LABELS, "\n".join(rows))
    checked, (width, height) = check(barn), items[0].size
    expected = [(0, 0, 0, width / 2, height / 2), (2, 0.9 * width, 0, width, height)]
    assert np.allclose(checked.trusted().samples[0].boxes, expected)
    notes = {
        problem.kind: problem.line for problem in checked.problems if problem.file == FIRST_LABELS
    }
    assert notes == {"polygon": 1, "zero-size box": 2, "clipped box": 3, "repeated box": 4}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("7 0.5 0.5 0.1 0.1", "class 7, but data.yaml names 3 classes"),
        ("0 0,5 0,5 0,1 0,1", "is not 'class x y width height'"),
        ("0 0.5 0.5 0.1 0.1 0.93", "seems to hold a confidence"),
        ("0 0.5 0.5 0.1 0.1 0.93 1", "seems to hold a confidence"),
        ("0 0.5 0.5 0.1 0.1 0.5 0.5 2", "is not 'class x y width height'"),
        ("0 nan 0.5 0.1 0.1", "is not 'class x y width height'"),
        ("0 50 40 10 10", "shares, not pixels"),
        ("0 1.08 0.5 0.1 0.1", "lies outside"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(barn, items, row, message):
    save(barn / FIRST_LABELS, f"0 0.5 0.5 0.1 0.1\n\n{row}\n")
    with pytest.raises(CalfnetError, match=f"{FIRST_LABELS} line 3: .*{message}"):
        load_dataset(barn)
    assert content(check(barn, skip_bad=True).trusted()) == truth(items[1:])


def test_a_missing_label_file_is_not_background_but_an_empty_one_is(barn, items):
    (barn / FIRST_LABELS).unlink()
    with pytest.raises(CalfnetError, match=f"{FIRST_IMAGE}: no label file"):
        load_dataset(barn)
    assert content(check(barn, unlabelled="skip").trusted()) == truth(items[1:])
    items[0].boxes = []
    assert content(check(barn, unlabelled="background").trusted()) == truth(items)
    save(barn / FIRST_LABELS, "")
    assert content(load_dataset(barn)) == truth(items)


def test_many_empty_label_files_are_pointed_out(barn):
    for file in barn.glob("labels/train/*[123].txt"):
        save(file, "")
    assert "3 of 10 images have no box" in found(check(barn), "many empty")[0].message


def test_a_label_file_without_its_image_is_named(barn):
    (barn / FIRST_IMAGE).unlink()
    with pytest.raises(CalfnetError, match=f"{FIRST_LABELS}: no one image"):
        load_dataset(barn)


@pytest.mark.parametrize("share", [0, 0.1, 0.8])
def test_a_corrupt_image_is_named(barn, share):
    whole = (barn / FIRST_IMAGE).read_bytes()
    save(barn / FIRST_IMAGE, whole[: int(share * len(whole))])
    with pytest.raises(CalfnetError, match=f"{FIRST_IMAGE}: corrupt"):
        load_dataset(barn)


def test_a_corrupt_image_is_named_once_ultralytics_has_patched_pillow(barn):
    importlib.import_module("ultralytics")
    save(barn / FIRST_IMAGE, b"text")
    assert found(check(barn), "bad image")[0].message.startswith("corrupt")


def test_a_huge_image_is_refused_from_its_header(barn):
    Image.new("1", (9000, 6000)).save(barn / FIRST_IMAGE, "PNG")
    assert "9000 x 6000 pixels, over the limit" in found(check(barn), "bad image")[0].message


def test_text_in_another_encoding_is_named(barn):
    save(barn / FIRST_LABELS, "0 0.5 0.5 0.1 0.1".encode("utf-16"))
    with pytest.raises(CalfnetError, match=f"{FIRST_LABELS}: is not UTF-8"):
        load_dataset(barn)

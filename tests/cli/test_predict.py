import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image

from calfnet.cli import main
from calfnet.data.formats import read_export
from calfnet.data.images import read_image
from calfnet.deploy.formats import export_onnx


def calfnet(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def model(square_detector, tmp_path_factory):
    export_onnx(square_detector, path := tmp_path_factory.mktemp("model") / "m.onnx", (64, 96))
    return path


@pytest.fixture
def photos(squares, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for sample in squares.split("val")[:12]:
        shutil.copy(sample.path, "photos")
    return {sample.name: sample for sample in squares.split("val")[:12]}


def test_the_labels_are_the_true_boxes_and_open_as_a_dataset(model, photos, squares):
    made = calfnet("predict", model, "photos", "--out", "out", "--confidence", 0.5, "--json")
    result = json.loads(made.stdout)
    checked = json.loads(calfnet("data", "check", "out", "--json").stdout)
    assert (result["images"], result["boxes"], checked["images"]) == (12, 24, 12)
    for entry in read_export(Path("out")).entries:
        shapes = sorted(entry.shapes, key=lambda shape: shape.left)
        truth = photos[entry.image.name].boxes
        assert [shape.name for shape in shapes] == [squares.classes[box.label] for box in truth]
        np.testing.assert_allclose([s[1:5] for s in shapes], [box[1:] for box in truth], atol=8)
    with Path("out/boxes.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 24
    first = result["files"][0]
    drawn = np.abs(read_image(first["picture"]).astype(int) - read_image(first["source"])).max(2)
    box = {key: round(first["boxes"][0][key]) for key in ("left", "top", "bottom")}
    assert drawn[box["top"] : box["bottom"], box["left"]].mean() > 60


def test_files_as_users_have_them_give_the_same_boxes_or_a_note(model, photos):
    Path("mixed/Stall ä").mkdir(parents=True)
    upright = Image.open(next(iter(photos.values())).path)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    upright.save("mixed/a.png")
    upright.save("mixed/A.BMP")
    upright.convert("RGBA").save("mixed/Stall ä/a.png")
    upright.rotate(90, expand=True).save("mixed/phone.jpg", exif=exif, quality=98)
    Path("mixed/broken.jpg").write_bytes(b"no picture")
    made = calfnet("predict", model, "mixed", "mixed/a.png", "--out", "out", "--json")
    files = json.loads(made.stdout)["files"]
    assert len({file["labels"].casefold() for file in files}) == len(files) == 4
    lefts = [min(box["left"] for box in file["boxes"]) for file in files]
    assert lefts == pytest.approx([lefts[0]] * 4, abs=1)
    assert "broken.jpg is corrupt" in made.stderr


def test_a_second_run_replaces_the_first_but_not_corrected_labels(model, photos):
    one = f"photos/{next(iter(photos))}"
    assert calfnet("predict", model, "photos", "--out", "out").exit_code == 0
    assert calfnet("predict", model, one, "--out", "out").exit_code == 0
    (labels,) = Path("out").rglob("*.xml")
    labels.write_text("corrected")
    refused = calfnet("predict", model, one, "--out", "out")
    assert (refused.exit_code, labels.read_text()) == (1, "corrected")
    assert "among the images" in calfnet("predict", model, "photos", "--out", "photos/x").stderr
    assert "does not exist" in calfnet("predict", model, "fotos", "--out", "other").stderr

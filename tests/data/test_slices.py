import numpy as np
import pytest

from calfnet.data.dataset import Box
from calfnet.data.inspection import inspect
from calfnet.data.loading import load_dataset
from calfnet.data.pen_dataset import pen_dataset
from calfnet.data.slices import estimate_occlusion
from calfnet.errors import CalfnetError
from tests.data import exports
from tests.data.exports import check, found, save, stills


def test_lighting_is_recognised_in_the_synthetic_pen(tmp_path):
    samples = pen_dataset(tmp_path, {"train": 12}, frames=1, width=192).samples
    assert [inspect(sample.path).lighting for sample in samples] == [s.lighting for s in samples]


ACROSS = np.linspace(-1, 1, 96)[:, None]
POOL = 0.35 + 0.4 * np.exp(-4 * ACROSS**2) + 2 * (abs(ACROSS) < 0.02)


@pytest.mark.parametrize(
    ("light", "expected"),
    [
        pytest.param(POOL * (1, 1.05, 0.85), "night", id="white lamp"),
        pytest.param((0.3, 0.8, 1.3), "night", id="sodium lamp"),
        pytest.param((0.3, 0.5, 2), "night", id="heat lamp"),
        pytest.param(0.45 + 1.2 * (ACROSS > 0.8), "day", id="open door"),
        pytest.param((0.6, 0.9, 1.1), "day", id="evening sun"),
        pytest.param(0.75, "day", id="overcast"),
    ],
)
def test_lamps_are_told_from_daylight(tmp_path, light, expected):
    pixels = (exports.scene(np.random.default_rng(0)) * light).clip(0, 255).astype(np.uint8)
    assert pixels.mean() > 60
    save(tmp_path / "pen.png", pixels)
    assert inspect(tmp_path / "pen.png").lighting == expected


@pytest.mark.parametrize(("left", "expected"), [(95, "light"), (70, "medium"), (50, "heavy")])
def test_occlusion_follows_the_most_covered_box(left, expected):
    assert estimate_occlusion([Box(0, 0, 0, 100, 10), Box(0, left, 0, 900, 90)]) == expected


@pytest.mark.parametrize("delimiter", ",;\t")
def test_the_users_table_overrides_the_estimates(tmp_path, delimiter):
    exports.voc(tmp_path, stills())
    rows = [
        "\ufeffJune trial",
        "File name,Notes,Lighting,Occlusion,Recording ID,#pen",
        "C:\\barn\\photo0x0.jpg,,Night ,heavy,Pen 1",
        ",,,,",
        "photo0x1,wet,,medium,Pen 1",
        "deleted.jpg,,day,,",
    ]
    save(tmp_path / "images.csv", "\r\n".join(rows).replace(",", delimiter))
    checked = check(tmp_path)
    described = [(s.lighting, s.occlusion, s.recording) for s in checked.dataset.samples[:2]]
    assert described == [("night", "heavy", "Pen 1"), ("day", "medium", "Pen 1")]
    assert found(checked, "unused row")[0].line == 6


def test_a_lighting_that_validation_lacks_is_pointed_out(tmp_path):
    exports.voc(tmp_path, stills())
    checked = check(tmp_path)
    assert not found(checked, "night not in val")
    dark = [f"{sample.name},night" for sample in checked.dataset.split("train")]
    save(tmp_path / "images.csv", "\n".join(["image,lighting", *dark]))
    (note,) = found(check(tmp_path), "night not in val")
    assert f"none of the {len(dark)} night images" in note.message


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("image,lighting\nphoto0x0.jpg,dusk", "line 2: lighting is 'dusk'"),
        (
            "image,split\nphoto0x0.jpg,val\nphoto0x0.jpg,test",
            "line 3: .* an earlier row says 'val'",
        ),
        ("image,lighting,video\nphoto0x0.jpg,day,1", "the column 'video' is none of"),
        ("image,lighting,oclusion\nphoto0x0.jpg,day,", "did you mean 'occlusion'"),
        ("image,split,Split\nphoto0x0.jpg,val,test", "two columns give the split"),
        ("image,recording\nphoto0x0.jpg,pen 1, June", "line 2 has more cells"),
        ("photo0x0.jpg,day", "needs a header row"),
        ("image,lighting\nother.jpg,day", "no row names an image"),
    ],
)
def test_a_table_that_cannot_be_followed_is_refused(tmp_path, table, message):
    save(exports.voc(tmp_path, stills()) / "images.csv", table)
    with pytest.raises(CalfnetError, match=message):
        load_dataset(tmp_path)


def test_a_row_that_fits_several_images_is_refused(tmp_path):
    for pen in (1, 2):
        exports.labelimg(tmp_path / f"pen{pen}", exports.footage(pen, "frame", 2))
    save(tmp_path / "Images.CSV", "image,lighting\nframe_0000.jpg,night")
    with pytest.raises(CalfnetError, match=r"2 images are called .* as in pen1/train/frame_0000"):
        check(tmp_path)

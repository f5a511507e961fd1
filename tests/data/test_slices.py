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


@pytest.mark.parametrize(("left", "expected"), [(95, "light"), (70, "medium"), (50, "heavy")])
def test_occlusion_follows_the_most_covered_box(left, expected):
    assert estimate_occlusion([Box(0, 0, 0, 100, 10), Box(0, left, 0, 900, 90)]) == expected


@pytest.mark.parametrize("delimiter", ",;\t")
def test_the_users_table_overrides_the_estimates(tmp_path, delimiter):
    exports.voc(tmp_path, stills())
    rows = [
        "\ufeffJune trial",
        "Image,Notes,Lighting,Occlusion,Recording",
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
        ("photo0x0.jpg,day", "needs a header row"),
        ("image,lighting\nother.jpg,day", "no row names an image"),
    ],
)
def test_a_table_that_cannot_be_followed_is_refused(tmp_path, table, message):
    save(exports.voc(tmp_path, stills()) / "images.csv", table)
    with pytest.raises(CalfnetError, match=message):
        load_dataset(tmp_path)

import random
from datetime import datetime
from urllib.parse import unquote, urlsplit

import pytest

from calfnet.errors import CalfnetError
from calfnet.monitor.settings import Settings
from calfnet.monitor.sources import sources_of


@pytest.fixture
def source(tmp_path):
    def source(name, camera=""):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return sources_of(f"{camera}{path}")[0]

    return source


@pytest.mark.parametrize(
    ("name", "camera"),
    [
        ("ch01_20240612153005.mp4", "ch01"),
        ("NVR_ch1_main_20240612153005_20240612160000.dav", "NVR_ch1_main"),
        ("north/2024-06-12 15.30.05.mkv", "north"),
        ("north/2024-06-12T15-30-05-pen2.mp4", "pen2"),
        ("north/2024/06/12/153005.mp4", "north"),
        ("north/2024-06-12/15.30.05-16.00.00.mp4", "north"),
        ("north/2024-06-12/15/VID_20240612_153005123.mp4", "VID"),
    ],
)
def test_a_recorders_name_gives_the_start_and_the_camera(name, camera, source):
    file = source(name)
    assert (file.start, file.name) == (datetime(2024, 6, 12, 15, 30, 5).timestamp(), camera)


@pytest.mark.parametrize("name", ["6.mp4", "20240231_120000.mp4", "20240612_153005/part2.mp4"])
def test_other_files_are_undated(name, source):
    assert source(name).start is None


def test_cameras_are_never_merged_unless_named_alike(source):
    names = [
        "a/cam/20240612_120000.mp4",
        "b/cam/20240612_120000.mp4",
        "a/cam/20240612_120000_2.mp4",
    ]
    names += ["20240612/01/x_20240612_120000.mp4", "20240612/02/x_20240612_120000.mp4"]
    assert len({source(name).key for name in names}) == len(names)
    assert len({source(name, "north=").key for name in names}) == 1


def test_any_password_reaches_the_camera_and_is_in_no_name_or_key():
    rng, plain = random.Random(0), sources_of("rtsp://cam.test:554/live?channel=1")[0]
    for _ in range(300):
        password = "".join(rng.choices("abcXYZ09@:/?#&=+ []ä$", k=12))
        (stream,) = sources_of(f"rtsp://admin:{password}@cam.test:554/live?channel=1")
        parts = urlsplit(stream.url)
        assert (unquote(parts.password), parts.hostname) == (password, "cam.test")
        assert repr(stream) == repr(plain)


def test_a_password_in_the_path_is_in_no_name_or_key():
    address = "rtsp://cam.test/user=admin_password={}_channel={}_stream=0.sdp"
    first, again, other = (
        sources_of(address.format(*v))[0] for v in [("p@ss", 1), ("new", 1), ("new", 2)]
    )
    assert first.url == address.format("p@ss", 1) and first.name == "cam.test"
    assert first.key == again.key != other.key


@pytest.mark.parametrize(
    "address",
    ["rtps://a:hunter2@cam/", "rtsp:/a:hunter2@cam", "a:hunter2@cam/live", "rtsp://a:hunter2/live"],
)
def test_a_mistyped_address_is_not_quoted(address):
    with pytest.raises(CalfnetError) as failure:
        sources_of(address)
    assert "hunter2" not in str(failure.value)


def test_classes_get_their_roles_by_whole_names():
    roles = Settings().for_classes(["not mounting", "in heat", "Drink", "cow_feeding", "Mount"])
    assert (roles.mounting, roles.feeder, roles.drinker) == ("Mount", "cow_feeding", "Drink")

import random
from urllib.parse import unquote, urlsplit

import pytest

from calfnet.errors import CalfnetError
from calfnet.monitor.footage.sources import sources_of
from calfnet.monitor.settings import Settings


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


@pytest.mark.parametrize(
    ("feeder", "drinker", "others"),
    [
        (["foraging"], ["drinking water"], ["stand", "lying down", "rumination"]),
        (["feeding head up", "feeding head down"], ["drinking"], ["licking", "feeder"]),
        (["CowEating", "grazing"], ["calf-drink"], ["not eating", "feeding_area", "drinker"]),
    ],
)
def test_the_public_datasets_classes_are_visits(feeder, drinker, others):
    classes = [*others, *feeder, *drinker]
    places = Settings().for_classes(classes).places(classes)
    assert places == dict.fromkeys(feeder, "feeder") | dict.fromkeys(drinker, "drinker")

"""Masks and named zones: their results, recomputing them, their file, and their page."""

import json
import random
import shutil

import cv2
import numpy as np
import pytest

from calfnet.data.images import read_image
from calfnet.errors import CalfnetError
from calfnet.monitor.behaviour.zones import Polygon, Zones, read_zones
from tests.monitor.barn import DAY, decoded, film, rows, run, tables

LEFT = {"name": "feed fence", "points": [[0, 0], [0.4, 0], [0.4, 1], [0, 1]]}
MASK = {"ignore": True, "points": [[0.8, 0], [1, 0], [1, 0.5], [0.8, 0.5]]}


@pytest.fixture
def zones(tmp_path):
    def zones(*polygons, camera="pen"):
        (tmp_path / "zones.json").write_text(json.dumps({camera: polygons}))
        return "--zones", tmp_path / "zones.json"

    return zones


@pytest.fixture
def video(tmp_path):
    return film(tmp_path / "pen_20240612_120000.mp4")


def test_a_zone_has_its_time_and_visits_and_a_mask_hides_a_mount(monitor, video, zones, hook, out):
    result = monitor(video, *zones(LEFT, MASK), "--webhook", hook.url)
    assert [event["start"][-4:] for event in hook.taken] == ["05.0"] and result["events"] == 1
    shares = result["cameras"][0]["zones"]["feed fence"]
    assert shares == pytest.approx({"mounting": 0, "eating": 8 / 29, "lying": 12 / 29})
    budget = rows(out / "zone_budget_hourly.csv", "zone", "behaviour", "animal_seconds")
    assert budget[1:] == [("feed fence", "eating", "8.0"), ("feed fence", "lying", "12.0")]
    assert rows(out / "zone_visits.csv", "zone", "seconds") == [("feed fence", "20.0")]
    assert ("mounting", "3.0") in rows(out / "budget_daily.csv", "behaviour", "animal_seconds")


def test_an_animal_that_walks_in_and_out_makes_whole_visits(monitor, zones, out, tmp_path):
    steps = [(2, 0, 4), (1, 4, 9), (2, 9, 12), (1, 12, 15), (2, 15, 30), (1, 30, 33), (2, 33, 36)]
    monitor(film(tmp_path / "pen.mp4", [("lying", *step) for step in steps], end=36), *zones(LEFT))
    assert rows(out / "zone_visits.csv", "start", "seconds", "whole") == [
        ("0:00:04.0", "11.0", "yes"),
        ("0:00:30.0", "3.0", "yes"),
    ]


def test_recomputing_needs_no_video_and_equals_a_new_run(monitor, model, zones, out, tmp_path):
    for start, end in ((0, 7), (7, 20)):
        film(tmp_path / f"videos/pen_20240612_1200{start:02}.mp4", DAY, start, end)
    changes = [*zones(LEFT, MASK), "--set", "least_bout=6.5"]
    run("monitor", tmp_path / "videos", "--model", model, "--out", tmp_path / "new", *changes)
    monitor(tmp_path / "videos")
    before = tables(out)
    shutil.rmtree(tmp_path / "videos")
    assert run("monitor", "--out", out, *changes)["events"] == 1
    assert tables(out) == tables(tmp_path / "new") != before
    assert run("monitor", "--out", out)["events"] == 1
    run("monitor", "--out", out, *zones(), "--set", "least_bout=1")
    assert tables(out) == before


def test_a_mount_that_recomputing_finds_gets_its_snapshot_and_clip(monitor, video, zones, out):
    monitor(video, *zones(MASK))
    assert monitor(*zones())["events"] == 2
    snapshot, clip = rows(out / "events.csv", "snapshot", "clip")[1]
    assert read_image(out / snapshot)[16, 144, 0] > 200
    assert sum(pixels[16, 144, 0] > 200 for pixels in decoded(out / clip).values()) == 40


def test_what_cannot_be_recomputed_is_refused(monitor, video, zones):
    monitor(video)
    assert "no detection under 0.1" in monitor("--set", "confidence=0.05")
    assert "class of mounts was mounting" in monitor("--set", "mounting=lying")
    assert "did you mean 'pen'" in monitor(*zones(MASK, camera="pan"))


def test_points_are_in_polygons_as_opencv_has_it():
    rng = np.random.default_rng(0)
    polygons = [Polygon(name, rng.random((7, 2)).tolist()) for name in ("", "a", "b", "a")]
    points = rng.random((500, 2))
    mask, a, b, more = np.array(
        [
            [cv2.pointPolygonTest(np.float32(each.points), point, False) > 0 for point in points]
            for each in polygons
        ]
    )
    counted, inside = Zones(polygons).locate(np.hstack([points - 0.1, points + 0.1]))
    assert (counted == ~mask).all() and (np.stack([a | more, b]) == inside.T).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": [], "a": []}', "'a' twice"),
        ('{"a": [{"ignor": true}]}', "did you mean 'ignore'"),
        ('{"a": [{"points": []}]}', 'needs a "name"'),
        ('{"a": [{"name": "b", "points": [[0, 0], [640, 0], [0, 360]]}]}', "from 0 to 1"),
        ('{"a": [{"name": "b", "points": [[0, 0], [0.5, 0.5], [1, 1]]}]}', "in one line"),
        ("a:\n  - name: b", "line 1"),
    ],
)
def test_a_file_of_zones_that_cannot_be_trusted_is_refused(text, message, tmp_path):
    (tmp_path / "zones.json").write_text(text)
    with pytest.raises(CalfnetError, match=message):
        read_zones(tmp_path / "zones.json")


def test_any_text_is_read_as_zones_or_refused_by_name(tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(500):
        text = json.dumps({"pen": [LEFT, MASK]}).split(" ")
        text[rng.randrange(len(text))] = rng.choice(["NaN],", "null,", "[],", '"x":', "1],", "{},"])
        (tmp_path / "zones.json").write_text(" ".join(text))
        try:
            outcomes.add(len(Zones(read_zones(tmp_path / "zones.json")["pen"]).names))
        except CalfnetError as error:
            outcomes.add(str(error)[:10])
    assert outcomes == {1, "zones.json"}


def test_zones_are_drawn_with_the_mouse_saved_and_shown_again(monitor, page, video, out, tmp_path):
    name = "<b>pen\"'"
    monitor(f"{name}={video}")
    page.set_viewport_size({"width": 1000, "height": 1200})
    page.goto((out / "zones.html").as_uri())
    assert page.evaluate("document.querySelector('img').naturalWidth") == 160
    assert page.locator("option").inner_text() == name

    def at(x, y):
        box = page.locator("svg").bounding_box()
        return box["x"] + x * (box["width"] - 2) + 1, box["y"] + y * (box["height"] - 2) + 1

    for point in [(0, 0), (0.4, 0), (0.4, 0.8), (0, 1), (0, 0)]:
        page.mouse.click(*at(*point))
    page.keyboard.type("feed fence")
    for point in [*MASK["points"], (0.6, 0.3)]:
        page.mouse.click(*at(*point))
    page.keyboard.press("Escape")
    page.keyboard.press("Enter")
    page.get_by_label("ignore").nth(1).check()
    page.mouse.move(*at(0.4, 0.8))
    page.mouse.down()
    page.mouse.move(*at(0.4, 1))
    page.mouse.up()
    with page.expect_download() as download:
        page.get_by_role("button", name="Save").click()
    download.value.save_as(tmp_path / "saved.json")
    zone, mask = read_zones(tmp_path / "saved.json")[name]
    assert (zone.name, mask.name) == ("feed fence", "")
    drawn = np.array([zone.points, mask.points])
    assert drawn == pytest.approx(np.array([LEFT["points"], MASK["points"]]), abs=0.004)
    assert monitor("--zones", tmp_path / "saved.json")["events"] == 1
    page.reload()
    page.get_by_role("button", name="Delete").last.click()
    assert page.locator("polygon").count() == 1
    assert page.get_by_label("Name").input_value() == "feed fence"

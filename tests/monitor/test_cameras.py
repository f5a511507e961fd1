"""Which camera a file is from, and when it began."""

import os
import random
import shutil
from datetime import datetime
from pathlib import Path

import pytest

from calfnet.errors import CalfnetError
from calfnet.monitor.footage.cameras import place_files
from calfnet.monitor.footage.sources import File
from tests.monitor.barn import BERLIN, DAY, film, rows

START = datetime.fromisoformat("2024-06-12 15:30:05+02:00").timestamp()


@pytest.fixture(autouse=True)
def berlin(time_zone):
    time_zone(BERLIN)


def placed(*names, camera="", patterns=()):
    return place_files([File(Path("/farm", name), camera) for name in names], patterns)


@pytest.mark.parametrize(
    ("camera", "name", "later"),
    [
        ("ch01", "ch01_20240612153005.mp4", "ch01_20250101000000.mp4"),
        ("NVR_ch1", "NVR_ch1_20240612153005_20240612160000.dav", "NVR_ch1_20240612160000.dav"),
        ("north", "north/2024-06-12 15.30.05.mkv", "north/2024-06-13 01.00.00.mkv"),
        ("pen2", "2024-06-12T15-30-05-pen2.mp4", "2024-06-12T16-30-05-pen2.mp4"),
        ("north", "north/2024/06/12/153005.mp4", "north/2025/01/02/030405.mp4"),
        ("a", "a/2024/06/12/15/30/05.mp4", "a/2024/06/12/15/31/05.mp4"),
        ("a", "a/2024/06/20240612_153005.mp4", "a/2025/01/20250102_030405.mp4"),
        ("north", "north/2024-06-12/15.30.05-16.00.00.mp4", "north/2024-06-12/16.00.00.mp4"),
        ("VID", "20240612/15/VID_20240612_153005123.mp4", "20240612/16/VID_20240612_160000001.mp4"),
        ("Barn", "Barn 2024-06-12 03.30.05 PM.mp4", "Barn 2024-06-13 12.00.00 AM.mp4"),
        ("Pen", "Pen 2024-06-12 at 3.30.05\u202fpm.mov", "Pen 2024-06-13 at 11.00.00\u202fam.mov"),
        ("a", "a_2024-06-12T13-30-05Z.mp4", "a_2024-06-12T18-00-00+0200.mp4"),
        ("a", "a - 2024-06-12 - 08.30.05-0500.mp4", "a - 2024-12-12 - 08.30.05-0600.mp4"),
        ("pen", "2024-06-12/13/pen/30.05.mp4", "2024-06-13/00/pen/00.15.mp4"),
        (
            "calves",
            "calves/Mp4Record/2024-06-12/RecM02_DST20240612_153005_153105_2B14808_32F1DF.mp4",
            "calves/Mp4Record/2024-12-01/RecM07_20241201_000000_000100_0_A714C0A000_21E67C.mp4",
        ),
        (
            "001",
            "2024-06-12/001/dav/15/15.30.05-15.45.00[R][0@0][0].dav",
            "2024-06-13/001/dav/01/1/0/2129/01.58.16-02.00.02[M][0@0][0].dav",
        ),
        ("Pen 2", "Pen 2 - 6-12-2024, 3.30.05pm.mp4", "Pen 2 - 12-1-2024, 11.21.12am.mp4"),
        (
            "Pen",
            "Pen 6-12-2024, 14.30.05 GMT+1 - 6-12-2024, 14.45.00 GMT+1.mp4",
            "Pen 6-13-2024, 9.00.00 GMT+1 - 6-13-2024, 9.45.00 GMT+1.mp4",
        ),
        (
            "Barn",
            "Barn/20240612PM/Barn-20240612-153005-1718199005.mp4",
            "Barn/20240613AM/Barn-20240613-000000-1718229600123-1.mp4",
        ),
        (
            "axis-1",
            "axis-1/20240612/15/20240612_150000_AB12_ACCC/20240612_15/20240612_153005_9F3C.mkv",
            "axis-1/20240612/15/20240612_150000_AB12_ACCC/20240612_16/20240612_160005_0A11.mkv",
        ),
        ("78DF", "78DF/2024061221/30M05S_1718199005.mp4", "78DF/2024061222/00M05S_1718200805.mp4"),
        ("pen", "pen/2024-06-12_15-30-05-123456.mp4", "pen/2024-06-12_16-30-05-987654.mp4"),
    ],
)
def test_a_recorders_paths_give_one_camera_and_the_start(camera, name, later):
    first, second = placed(name, later)
    assert (first.name, first.starts) == (camera, [pytest.approx(START, abs=0.2)])
    assert second.key == first.key and second.starts[0] > START


@pytest.mark.parametrize(
    "name", ["0900-1000", "09.00-10.00", "09.00.00-10.00.00", "090000-100000", "090000_PM2"]
)
def test_an_end_or_a_pens_name_is_no_zone_and_no_afternoon(name):
    assert placed(f"a_20240612_{name}.mp4")[0].starts == [datetime(2024, 6, 12, 9).timestamp()]


@pytest.mark.parametrize("name", ["a/record/20240612/15/30.mp4", "a_20240612_1530.mp4"])
def test_a_name_may_give_the_minute_alone(name):
    assert [(file.name, file.starts) for file in placed(name)] == [("a", [START - 5])]


@pytest.mark.parametrize(
    "name",
    ["6.mp4", "20240231_120000.mp4", "20240612_153005/part2.mp4", "20240612/0102.mp4"],
)
def test_other_files_are_undated(name):
    assert placed(name)[0].starts == []


def test_cameras_are_never_merged_unless_named_alike():
    folders = ["a/cam", "b/cam", "2041", "2042", "2024", "202406", "204101", "20240612/01"]
    names = [f"{folder}/20240612_120000.mp4" for folder in [*folders, "20240612/12"]]
    names += ["20240612_120000.mp4", "20240612_120000_2.mp4"]
    assert len({file.key for file in placed(*names)}) == len(names)
    assert len({file.key for file in placed(*names, camera="north")}) == 1


def test_a_substream_is_left_out_beside_its_main_stream():
    names = ["M01_20240612_120001", "S01_20240612_120000", "S01_20240612_130000"]
    files = placed(*(f"Rec{name}_140000_6D28808_1B20C4.mp4" for name in names))
    assert [file.path.name[3:22] for file in files] == names[::2]


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("{camera}_%d.%m.%Y_%H%M%S", "pen_12.06.2024_153005.mp4"),
        ("{camera}/*-%Y%m%d%H%M%S.mkv", "pen/17-20240612153005.mkv"),
        ("utc:%y%m%d/{camera} %I-%M-%S %p", "240612/pen 1-30-05 PM.avi"),
        ("{camera}-%s", "pen-1718199005.ts"),
    ],
)
def test_a_users_pattern_reads_any_other_layout(pattern, name):
    assert [(f.name, f.starts) for f in placed(name, patterns=[pattern])] == [("pen", [START])]


def test_any_name_and_pattern_is_read_or_refused():
    rng, outcomes = random.Random(0), set()
    for _ in range(1500):
        texts = [list("a/2024-06-12 03.30.05 PM+0200_1"), list("{camera}/%Y-%m-%d %I.%M.%S %p%z*")]
        for text in rng.choices(texts, k=2):
            text[rng.randrange(len(text))] = rng.choice([*"0129/_-.%{}*(\\HdZ", "", "%-m", "٣"])
        name, pattern = map("".join, texts)
        try:
            outcomes.add(len(placed(f"{name}.mp4", patterns=[pattern])[0].starts))
        except CalfnetError as error:
            outcomes.add("--pattern" in str(error) and "refused")
    assert outcomes == {0, 1, "refused"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pen_20240612_1530_part{}.mp4", []),
        ("ch01_20240612153000_{}.mp4", []),
        ("pen_20240612_1530_0{}.mp4", ["--pattern", "{camera}_%Y%m%d_%H%M_{part}"]),
    ],
)
def test_parts_follow_one_another(name, options, monitor, out, tmp_path):
    for part, start in ((1, 0), (2, 10)):
        film(tmp_path / "videos" / name.format(part), start=start, end=start + 10)
        if options and part == 1:
            assert "its seconds, its part or its camera" in monitor(tmp_path / "videos")
        result = monitor(tmp_path / "videos", *options * (part == 1))
    assert len(result["cameras"]) == 1 and result["observed_seconds"] == 20
    assert [start[11:] for (start,) in rows(out / "events.csv", "start")] == [
        "15:30:05.0",
        "15:30:14.0",
    ]


@pytest.mark.parametrize("has_times", [True, False])
def test_the_hour_that_autumn_repeats_is_observed_twice(has_times, monitor, out, tmp_path):
    summer = datetime.fromisoformat("2024-10-27 02:30:00+02:00").timestamp()
    for name, acts, end in [("023000", DAY[:3], 3620), ("023002", DAY, 22)]:
        video = film(tmp_path / f"videos/ch1_20241027{name}.mp4", acts)
        if has_times:
            os.utime(video, (summer + end, summer + end))
    result = monitor(tmp_path / "videos")
    assert (result["observed_seconds"], result["events"], len(result["cameras"])) == (40, 2, 1)
    assert rows(out / "recordings.csv", "start")[0][0][17:] == ("02.0" if has_times else "00.0")
    assert monitor(tmp_path / "videos") == result


def test_different_footage_at_one_time_is_refused_and_never_dropped(monitor, tmp_path):
    first = film(tmp_path / "videos/pen_20240612_120000.mp4", DAY[:3])
    second = film(first.with_name("pen_20240612_120002.mp4"), DAY, start=2)
    assert "show different footage" in monitor(first.parent)
    assert monitor(first)["observed_seconds"] == 20
    assert "show different footage" in monitor(second)
    shutil.move(film(tmp_path / "other.mp4", DAY[1:]), first)
    assert "the file that had its name" in monitor(first)
    assert monitor(f"south={second}")["events"] == 2


def test_a_clock_that_was_reset_adds_no_years_of_empty_rows(monitor, out, tmp_path):
    for seconds, date in enumerate(["20240612", "20180101", "20000101"], 2):
        film(tmp_path / f"videos/ch1_{date}000000.mp4", end=seconds)
    result = monitor(tmp_path / "videos")
    assert (result["observed_seconds"], result["unobserved_seconds"]) == (9, 0)
    assert "clock that was reset" in result["problems"][0]
    hours = {hour for (hour,) in rows(out / "budget_hourly.csv", "hour")}
    assert hours == {"2024-06-12 00:00", "2018-01-01 00:00", "0:00"}

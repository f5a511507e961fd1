import random
from contextlib import closing
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest

from calfnet.data.images import read_image
from calfnet.errors import CalfnetError
from calfnet.monitor.storage.database import ResultsDatabase
from calfnet.monitor.validation.observer_log import read_log
from tests.monitor.barn import DAY, film, rows, run

START = datetime(2024, 6, 12, 15, 30).timestamp()


@pytest.fixture(scope="module")
def results(model, tmp_path_factory):
    """Mounts at 5 to 8 s and 14 to 18 s, and no picture from 24 s to 28 s."""
    folder = tmp_path_factory.mktemp("scored")
    video = film(folder / "pen_20240612_153000.mp4", DAY, end=30, keep=lambda t: not 24 <= t < 28)
    run("monitor", video, "--model", model, "--out", folder / "out")
    return folder / "out"


@pytest.fixture
def read(results, tmp_path):
    def read(text, results=results, name="log.csv", **options):
        if text:
            (tmp_path / name).write_bytes(text.encode())
        with closing(ResultsDatabase(results)) as database:
            return [
                (s.start - START, s.end - START)
                for s in read_log(tmp_path / name, database, **options).sightings
            ]

    return read


def test_events_are_scored_and_false_alarms_become_a_dataset(results, tmp_path):
    (log := tmp_path / "log.csv").write_text("start,end\n4,7\n21,23\n25,26\n")
    figures = run("score", results, log, "--negatives", tmp_path / "negatives")
    counts = [
        figures[key] for key in ("found", "missed", "unobserved", "false_alarms", "negatives")
    ]
    assert counts == [1, 1, 1, 1, 1] and figures["false_alarms_per_hour"] == pytest.approx(
        3600 / 26
    )
    outcomes = [("found", "2"), ("false alarm", ""), ("missed", "3"), ("unobserved", "4")]
    assert rows(results / "score.csv", "outcome", "log_line") == outcomes
    (image,) = (tmp_path / "negatives").glob("*.jpg")
    assert read_image(image)[16, 144, 0] > 200
    assert run("data", "check", tmp_path / "negatives")["boxes"] == {"eating": 1}


def test_an_alarm_during_a_logged_mount_is_no_negative(results, tmp_path):
    (log := tmp_path / "log.csv").write_text("start,end\n5,18\n")
    figures = run("score", results, log, "--negatives", tmp_path / "negatives")
    assert (figures["found"], figures["false_alarms"], figures["negatives"]) == (1, 1, 0)


def test_only_the_time_that_the_observer_watched_counts(results, tmp_path):
    (log := tmp_path / "log.csv").write_text("time\n15:30:06\n")
    figures = run("score", results, log, "--to", "15:30:10")
    assert (figures["recall"], figures["false_alarms"], figures["observed_seconds"]) == (1, 0, 10)


@pytest.mark.parametrize(
    "text",
    [
        "start,end\n2024-06-12 15:30:05.5,2024-06-12T15:30:08\n",
        "\ufeffMounts, June\r\n\r\nDate;Start time;End time;Notes\r\n"
        "12.06.2024;15:30:05,5;15:30:08;a, b\r\n;;;\r\n",
        "Camera,Start,Stop\nPen,6/12/24 3:30:05.5 PM,6/12/24 3:30:08 PM\n",
        "Behavior\tStart (s)\tStop (s)\nLying\t1\t2\nMount\t5.500\t8.000\n",
        "Time,Behavior,Behavior type,Media file name\n"
        "5.5,mounting,START,C:\\pen_20240612_153000.mp4\n"
        "8,mounting,STOP,C:\\pen_20240612_153000.mp4\n",
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(text, read):
    assert read(text) == [(5.5, 8)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start\n12/06/2024 15:30\n", "line 2: .* lacks its hours or seconds"),
        ("start,end\n8,5\n", "line 2: it ends before"),
        ("start,end\n5,5,8,0\n", "line 2 has more cells"),
        ("camera,start\npan,5\n", "did you mean 'pen'"),
        ("start\n2023-06-12 15:30:05\n", "none of its times"),
        ("when\n5\n", "the column start"),
        ("behaviour,start\nriding,5\n", "only riding"),
    ],
)
def test_a_log_that_cannot_be_trusted_is_refused(text, message, read):
    with pytest.raises(CalfnetError, match=message):
        read(text)


def test_a_time_that_fits_the_footage_in_two_ways_is_refused(read, monitor, out, tmp_path):
    film(tmp_path / "videos/20240607_120000.mp4", end=1)
    film(tmp_path / "videos/20240706_120000.mp4", end=2)
    monitor(tmp_path / "videos")
    for cell, cause in [
        ("06/07/2024 12:00:01", "either way"),
        ("12:00:01", "several days"),
        ("1", "which file"),
    ]:
        with pytest.raises(CalfnetError, match=cause):
            read(f"start\n{cell}\n", results=out)


def test_any_text_is_read_or_refused_by_name(read):
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        text = list("date,start,end\n2024-06-12,15:30:05,15:30:08\n12/6/24,3:30:14 pm,18\n")
        for _ in range(rng.randrange(1, 4)):
            text[rng.randrange(len(text))] = rng.choice(
                [*'0123456789:,;/-."\n Z', "", "+99:00", "٣"]
            )
        try:
            outcomes.add(all(start <= end for start, end in read("".join(text))))
        except CalfnetError as error:
            outcomes.add(str(error)[:7])
    assert outcomes == {True, "log.csv"}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("start,end,activity\n1,2,licking\n5.5,8,Mounts\n", {}),
        ("start,end,behaviour\n5.5E+00,8,\uff4dounting\n", {}),
        ("date,start,end\n12-Jun-24,15:30:05.5,15:30:08\n", {}),
        ("date,start,end\n45455,15:30:05.5,15:30:08\n", {}),
        ("start,duration,Cow ID,Notes\n5.5,2.5,2041,mounting\n", {}),
        ("start,end,behaviour\n5.5,8,cow_mounting\n5.7,8,mounted\n", {}),
        ("start,end,behaviour,weather\n1,2,lying,dry\n5.5,8,Mounted,wet\n", {}),
        ("start,end,behaviour\n1,2,mount attempt\n5.5,8,riding\n", {"behaviours": ["Riding"]}),
        ("Beginn,Ende\n15:30:05.5,15:30:08\n", {"columns": {"Beginn": "start", "Ende": "end"}}),
        ("video,start,end\npen_20240612_153000,0:00:05.5,0:00:08\n", {}),
        (
            "Observation type,Source,Time offset (s),Subject,Behavior,Start (s),Stop (s)\n"
            "Live observation,NA,0,a,mounting,3.5,6\n",
            {"since": "15:30:02"},
        ),
    ],
)
def test_columns_and_spellings_of_the_observers_own_give_the_same_mount(text, options, read):
    assert read(text, **options) == [(5.5, 8)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start,Ende\n15:30:05,15:30:08\n", "'Ende' is unknown, and holds times"),
        ("start,Verhalten\n5,Aufsprung\n9,Lecken\n", "may be behaviours"),
        ("start,confirmed\n5,yes\n9,no\n", "which rows count"),
        ("start,status\n5,rejected\n", "not START or STOP"),
        ("start,behaviour\n5,mounting\n9,mountng\n", "'mountng' beside"),
        ("start,behaviour\n5,mounting\n9,mount attempt\n", "--behaviour"),
        ("video,start\npen_20240612_153000.mp4,95\n", "95 is not in pen_20240612_153000.mp4"),
        ("video,start\npen_20240612_153000.mp4,15:30:50\n", "runs from"),
        ("Observation type,Source,Behavior,Time\nLive observation,NA,mounting,5\n", "--from"),
    ],
)
def test_what_could_change_the_score_unseen_is_refused(text, message, read):
    with pytest.raises(CalfnetError, match=message):
        read(text)


@pytest.mark.parametrize(
    "cells",
    [
        [None, 5.5, 8],
        [date(2024, 6, 12), time(15, 30, 5, 500_000), time(15, 30, 8)],
        [
            None,
            datetime(2024, 6, 12, 15, 30, 5, 500_000),
            timedelta(hours=15, minutes=30, seconds=8),
        ],
    ],
)
def test_a_workbook_reads_like_its_csv(cells, read, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Ethogram"])
    sheet = workbook.create_sheet("Mounts")
    for row in (["June"], [], ["Date", "Start", "End"], cells):
        sheet.append(row)
    workbook.save(tmp_path / "log.xlsx")
    assert read("", name="log.xlsx") == [(5.5, 8)]
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "log.xlsx")
    with pytest.raises(CalfnetError, match="each of the sheets"):
        read("", name="log.xlsx")
    with pytest.raises(CalfnetError, match="does not open as an Excel workbook"):
        read("start\n5\n", name="log.xlsx")


@pytest.fixture(scope="module")
def played(model, tmp_path_factory):
    """Three files of 10 s, a minute apart, each with a mount from 2 s to 5 s."""
    folder = tmp_path_factory.mktemp("played")
    for minute in range(3):
        film(folder / f"pen_20240612_153{minute}00.mp4", [("mounting", minute, 2, 5)], end=10)
    run("monitor", folder, "--model", model, "--out", folder / "out")
    return folder / "out"


FIRST, SECOND = (f"D:\\barn\\pen_20240612_153{minute}00.mp4" for minute in (0, 1))


def boris(offset, start, end, named):
    header = "Observation id,Source,Time offset (s),Media duration (s),Day,Subject,Behavior,"
    header += "Behavior type,Start (s),Stop (s),Media file name\n"
    common = f"june,player #1:{FIRST};{SECOND}|player #2:b.mp4,{offset},10.000;10.000|20.000,3"
    return f"{header}{common},No focal subject,mounting,STATE,{start},{end},{named}\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (boris(0, 12, 15, SECOND), (62, 65)),
        (boris(0, 8, 13, FIRST), (8, 63)),
        (boris(55800, 55812, 55815, "Not found"), (62, 65)),
        (boris(-13, -1, 2, "Not found"), (62, 65)),
        (boris(START, START + 12, START + 15, "Not found"), (62, 65)),
        (
            f"Observation id,june\nPlayer #1,{FIRST}\nPlayer #1,{SECOND}\nTime offset (s),100.0\n"
            "Time,Media file path,Total length,FPS,Subject,Behavior,Status\n"
            f"112,{SECOND},20,10,a,mounting,START\n115,{SECOND},20,10,a,mounting,STOP\n",
            (62, 65),
        ),
    ],
)
def test_boris_counts_through_its_playlist_from_its_offset(text, expected, read, played):
    assert read(text, results=played) == [expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (boris(0, 2, 5, SECOND), "which the row names"),
        (boris(0, 42, 45, SECOND), "outside the 20 s"),
        (boris(0, START + 72, START + 75, SECOND), "creation date"),
        (
            f"Media file,Total length,Subject,Behavior,Start (s)\n{SECOND},20,a,mount,9\n",
            "not list",
        ),
    ],
)
def test_a_boris_time_that_does_not_fit_its_video_is_refused(text, message, read, played):
    with pytest.raises(CalfnetError, match=message):
        read(text, results=played)


def test_a_mount_in_a_video_that_boris_did_not_play_is_no_false_alarm(played, tmp_path):
    (log := tmp_path / "log.csv").write_text(boris(0, 12, 15, SECOND))
    figures = run("score", played, log)
    assert (figures["found"], figures["false_alarms"], figures["observed_seconds"]) == (1, 1, 20)

import random
from contextlib import closing
from datetime import datetime

import pytest

from calfnet.data.images import read_image
from calfnet.errors import CalfnetError
from calfnet.monitor.ledger import Ledger
from calfnet.monitor.observer_log import read_log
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
    def read(text, encoding="utf-8", results=results):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        with closing(Ledger(results)) as ledger:
            return [
                (s.start - START, s.end - START) for s in read_log(tmp_path / "log.csv", ledger)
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

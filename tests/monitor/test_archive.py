"""Folders of recordings: cameras, clocks, and runs that add to earlier ones."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from filelock import FileLock

from calfnet.data.video.files import stated_seconds
from calfnet.models.detector import new_detector
from calfnet.models.weights import save_detector
from calfnet.monitor.footage import archive
from tests.monitor.barn import BERLIN, DAY, film, rows, run, tables, write_model


@pytest.fixture
def videos(tmp_path):
    """One camera's scene in three files across midnight, and another camera at the same time."""
    for name, start, end in [("12_235950", 0, 6), ("12_235956", 6, 16), ("13_000006", 16, 20)]:
        film(tmp_path / f"videos/202406{name[:2]}/ch1_202406{name}.mp4", DAY, start, end)
    film(tmp_path / "videos/20240612/ch2_20240612_235950.mp4", DAY[:1], end=8)
    return tmp_path / "videos"


def test_bouts_and_events_go_on_across_files_and_budgets_part_at_midnight(monitor, videos, out):
    cameras = monitor(videos)["cameras"]
    assert [(c["camera"], c["observed_seconds"]) for c in cameras] == [("ch1", 20), ("ch2", 8)]
    assert rows(out / "events.csv", "start", "end") == [
        ("2024-06-12 23:59:55.0", "2024-06-12 23:59:58.0"),
        ("2024-06-13 00:00:04.0", "2024-06-13 00:00:08.0"),
    ]
    bouts = [("lying", "12.0"), ("eating", "6.0"), ("eating", "8.0"), ("lying", "8.0")]
    assert rows(out / "bouts.csv", "behaviour", "seconds") == bouts
    assert rows(out / "visits.csv", "place", "seconds") == [("feeder", "6.0"), ("feeder", "8.0")]
    for name, period in [("daily", "day"), ("hourly", "hour")]:
        budget = rows(out / f"budget_{name}.csv", "camera", "behaviour", period, "animal_seconds")
        lying = [(row[2][:10], row[3]) for row in budget if row[:2] == ("ch1", "lying")]
        assert lying == [("2024-06-12", "10.0"), ("2024-06-13", "2.0")]


def test_a_track_outlasts_changes_of_behaviour_and_a_pause_ends_no_visit(monitor, out, tmp_path):
    spells = [("lying", 0, 4), ("eating", 4, 9), ("lying", 9, 9.4), ("eating", 9.4, 12)]
    spells += [("lying", 12, 16), ("eating", 16, 20), ("lying", 20, 35), ("eating", 35, 40)]
    monitor(film(tmp_path / "a.mp4", [(name, 6, *span) for name, *span in spells], end=40))
    bouts = rows(out / "bouts.csv", "seconds", "whole")
    assert [float(seconds) for seconds, _ in bouts] == [4, 8, 4, 4, 15, 5]
    assert [whole for _, whole in bouts] == ["no", "yes", "yes", "yes", "yes", "no"]
    assert rows(out / "visits.csv", "seconds") == [("16.0",), ("5.0",)]


def test_a_long_mount_is_one_event_with_a_short_clip(monitor, out, tmp_path):
    monitor(film(tmp_path / "a.mp4", [("mounting", 7, 3, 83)], end=90))
    ((seconds, clip),) = rows(out / "events.csv", "seconds", "clip")
    assert seconds == "80.0" and 30 < stated_seconds(out / clip) < 40


def test_an_interrupted_run_resumes_to_the_same_results(monitor, videos, out, monkeypatch):
    monitor(videos)
    expected, watched, watch_file = tables(out), [], archive.watch_file
    shutil.rmtree(out)

    def failing(job):
        watched.append(job.recording.path)
        findings = watch_file(job)
        if len(watched) == 2:
            raise KeyboardInterrupt
        return findings

    monkeypatch.setattr(archive, "watch_file", failing)
    assert "Aborted" in monitor(videos)
    monitor(videos)
    monitor(videos, videos)
    assert tables(out) == expected and len(watched) == 5


def test_copies_overlaps_and_a_growing_file_count_once(monitor, out, tmp_path):
    first = film(tmp_path / "videos/pen_20240612_120000.mp4", end=7)
    assert monitor(first)["observed_seconds"] == 7
    film(first, end=15)
    film(first.with_name("pen_20240612_120004.mp4"), start=4)
    shutil.copy(first, first.with_name("z copy.mp4"))
    result = monitor(first.parent)
    assert (result["observed_seconds"], result["events"], len(result["cameras"])) == (20, 2, 1)
    assert ("eating", "14.0") in rows(out / "budget_daily.csv", "behaviour", "animal_seconds")


def test_an_hour_without_video_is_blank_and_not_zero(monitor, out, tmp_path):
    film(tmp_path / "videos/20240612_105950.mp4", end=10)
    film(tmp_path / "videos/20240612_120000.mp4", start=10)
    (tmp_path / "videos/20240612_110000.mp4").write_bytes(b"unfinished")
    assert "does not open" in monitor(tmp_path / "videos")["problems"][0]
    columns = ["hour", "observed_seconds", "unobserved_seconds", "share", "mean_animals"]
    assert ("2024-06-12 11:00", "0.0", "3600.0", "", "") in rows(
        out / "budget_hourly.csv", *columns
    )


def test_the_day_on_which_clocks_go_forward_has_23_hours(monitor, out, tmp_path, time_zone):
    time_zone(BERLIN)
    film(tmp_path / "videos/20240330_235950.mp4", end=10)
    film(tmp_path / "videos/20240401_000000.mp4", start=10)
    monitor(tmp_path / "videos")
    time_zone("UTC")
    days = rows(out / "budget_daily.csv", "day", "unobserved_seconds")
    assert ("2024-03-31", f"{23 * 3600}.0") in days
    assert "time zone" in monitor(tmp_path / "videos")


def test_results_inside_the_folder_of_videos_are_not_watched(model, tmp_path):
    film(tmp_path / "a.mp4")
    for _ in range(2):
        result = run("monitor", tmp_path, "--model", model, "--out", tmp_path / "out", "--annotate")
        assert result["observed_seconds"] == 20


def test_thresholds_are_recorded_and_kept(monitor, out, tmp_path):
    video = film(tmp_path / "a.mp4")
    monitor(video, "--set", "confidence=0.6", "--start", "2024-06-12 08:00:00")
    assert monitor(video)["settings"]["confidence"] == 0.6
    assert json.loads((out / "method.json").read_text())["settings"]["confidence"] == 0.6
    assert rows(out / "events.csv", "start")[0] == ("2024-06-12 08:00:05.0",)
    assert "as before" in monitor(video, "--start", "2024-06-12 09:00:00")


def test_a_new_model_goes_on_and_the_history_says_which_saw_what(monitor, model, out, tmp_path):
    monitor(film(tmp_path / "videos/pen_20240612_120000.mp4", end=10))
    film(tmp_path / "videos/pen_20240612_120010.mp4", start=10)
    newer = write_model(tmp_path / model.name, ["lying", "mounting", "eating"], [2, 0, 1])
    assert monitor(tmp_path / "videos", "--model", newer)["events"] == 2
    assert ("lying", "12.0") in rows(out / "budget_daily.csv", "behaviour", "animal_seconds")
    history = rows(out / "history.csv", "start", "observed_seconds", "copy")
    assert [
        (start[11:], seconds, (out / copy).read_bytes()) for start, seconds, copy in history
    ] == [
        ("12:00:00.0", "10.0", model.read_bytes()),
        ("12:00:10.0", "10.0", newer.read_bytes()),
    ]
    assert "then colours.onnx from 2024-06-12 12:00:10" in (out / "timeline.html").read_text()
    other = write_model(tmp_path / "other.onnx", "abc")
    assert "made with the classes eating, lying, mounting" in monitor("--model", other)


def test_results_of_format_1_open_whole_and_take_more_footage(monitor, out, tmp_path, time_zone):
    time_zone("UTC")
    released = Path(__file__).with_name("format_1")
    out.mkdir()
    with closing(sqlite3.connect(out / "monitor.db")) as db:
        db.executescript((released / "monitor.sql").read_text().replace("FARM", str(tmp_path)))
    (log := tmp_path / "log.csv").write_text("camera,start\nch1,12:00:06\nch1,12:00:15\n")
    assert run("score", out, log)["found"] == 2
    assert run("monitor", "--out", out)["settings"]["confidence"] == 0.5
    for table in released.glob("*.csv"):
        assert (out / table.name).read_text() == table.read_text()
    result = monitor(film(tmp_path / "videos/20240612/ch1_20240612_120016.mp4", start=16))
    assert [(c["camera"], c["observed_seconds"], c["events"]) for c in result["cameras"]] == [
        ("ch1", 20, 2),
        ("phone", 10, 1),
    ]
    assert rows(out / "events.csv", "seconds")[:2] == [("3.0",), ("4.0",)]
    before = tables(out)
    assert "0.1 kept no detections" in monitor("--set", "confidence=0.7")
    assert monitor()["settings"]["confidence"] == 0.5 and tables(out) == before


def test_an_export_is_monitored_and_scored_without_the_large_libraries(model, out, tmp_path):
    (log := tmp_path / "log.csv").write_text("start\n1\n")
    commands = [
        ["monitor", film(tmp_path / "a.mp4", end=10), "--model", model, "--out", out, "--boris"],
        ["score", out, log, "--negatives", tmp_path / "negatives"],
    ]
    calls = [f"main({list(map(str, words))}, standalone_mode=False)" for words in commands]
    code = "; ".join(["import sys", "from calfnet.cli import main", *calls, "print(*sys.modules)"])
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    large = {"torch", "ultralytics", "ray", "mlflow", "scipy", "matplotlib", "pandas", "sklearn"}
    assert not large & set(loaded) and list((tmp_path / "negatives").glob("*.xml"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "confidense=0.2"], "did you mean 'confidence'"),
        (["--set", "lost=long"], "must be a number"),
        (["--every", "0"], "every is 0.0"),
        (["--set", "mounting=mount"], "did you mean 'mounting'"),
        (["--model", "gone.onnx"], "gone.onnx"),
        (["--webhook", "example/secret"], "must be an http"),
        (["--notify", "pigeon://secret"], "address 1 of --notify is none"),
        (["--pattern", "%Y%m%d"], "must give a date and a time"),
        (["--pattern", "%Y%m%d%H%M"], "fits the end of no video"),
        (["gone.mp4"], "gone.mp4 does not exist"),
        (["rtsp://127.0.0.1/pen"], "without files"),
        ([], "nothing could be observed"),
    ],
)
def test_a_mistake_gets_one_message(options, message, monitor, tmp_path):
    (tmp_path / "a.mp4").write_text("no video")
    assert message in monitor(tmp_path / "a.mp4", *options)


def test_a_folder_in_use_of_another_format_or_with_own_files_is_refused(monitor, out, tmp_path):
    video = film(tmp_path / "a.mp4", end=2)
    out.mkdir()
    (out / "events.csv").write_text("mine")
    assert "would be overwritten" in monitor(video)
    (out / "events.csv").unlink()
    with FileLock(out / ".lock"):
        assert "another `calfnet monitor`" in monitor(video)
    sqlite3.connect(out / "monitor.db").execute("PRAGMA user_version = 99").connection.close()
    assert "format 99" in monitor(video)


def test_weights_are_exported_once_and_need_no_class_for_mounts(monitor, tmp_path, calfnet_home):
    save_detector(new_detector("yolov8n", ["cow"], 64), weights := tmp_path / "cow.safetensors")
    videos = [film(tmp_path / f"{seconds}.mp4", end=seconds) for seconds in (2, 3)]
    result = monitor(*videos, "--model", weights)
    assert (result["observed_seconds"], result["events"]) == (5, 0)
    assert len(list(calfnet_home.glob("cache/exports/*.onnx"))) == 1


@pytest.mark.slow
def test_the_ray_job_gives_the_same_results(monitor, model, videos, out, tmp_path):
    monitor(videos)
    job = Path(__file__).parents[2] / "jobs" / "monitor_archive.py"
    command = [sys.executable, job, videos, "--model", model, "--out", tmp_path / "ray"]
    subprocess.run(command, check=True, env=os.environ | {"CALFNET_HOME": str(tmp_path / "home")})
    assert tables(tmp_path / "ray") == tables(out)

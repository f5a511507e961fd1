import json
import time
from collections import Counter
from contextlib import closing

import pytest

from calfnet.data.images import read_image
from calfnet.monitor.alerts import notify
from calfnet.monitor.records import Alert, Camera, Findings, Recording
from tests.monitor.barn import DAY, decoded, film, picture, picture_in, rows, write_model
from tests.waiting import until


def test_the_webhook_gets_each_event_once_after_an_outage(monitor, hook, out, tmp_path):
    film(tmp_path / "videos/pen_20240612_120000.mp4", end=16)
    hook.status = 503
    monitor(tmp_path / "videos", "--webhook", hook.url)
    hook.status = 200
    monitor(tmp_path / "videos", "--webhook", hook.url)
    film(tmp_path / "videos/pen_20240612_120016.mp4", [*DAY, ("mounting", 0, 25, 28)], 16, 30)
    for _ in range(2):
        monitor(tmp_path / "videos", "--webhook", hook.url)
    assert [event["start"][-7:] for event in hook.taken] == ["00:05.0", "00:14.0", "00:25.0"]
    assert read_image(hook.taken[0]["snapshot"])[48, 80, 0] > 200
    assert not any(b"t0ken" in file.read_bytes() for file in out.rglob("*") if file.is_file())


def test_an_archive_sends_one_message_and_a_second_run_none(monitor, hook, out, tmp_path):
    film(tmp_path / "videos/north_20240612_120000.mp4")
    film(tmp_path / "videos/south_20240612_120000.mp4", DAY[:4])
    for _ in range(2):
        monitor(tmp_path / "videos", "--notify", hook.apprise_url)
    (message,) = hook.taken
    assert message["title"].endswith(": 3") and "south at 2024-06-12 12:00:05" in message["message"]
    assert (picture_in(message)[..., 0] > 200).mean() > 0.05
    assert not any(b"t0ken" in file.read_bytes() for file in out.rglob("*") if file.is_file())


def test_the_cooldown_is_each_cameras_own_and_a_refused_message_is_sent_again(hook, monkeypatch):
    monkeypatch.setattr(notify, "FIRST_RETRY", 0.05)
    north, south = Camera(1, "north", False), Camera(2, "south", False)
    hook.status = 503
    with closing(notify.Notifier(notify.Alerts([hook.apprise_url], cooldown=60))) as notifier:
        for camera, start in [(north, 0), (north, 20), (south, 30), (north, 50), (north, 61)]:
            notifier.mount(Alert(camera, start, 0.9, picture(DAY, 6)))
        until(lambda: hook.calls > 1)
        hook.status = 200
        until(lambda: hook.taken)
    assert [
        (m["title"][-5:], m["message"][3:10], "2 more" in m["message"]) for m in hook.taken
    ] == [
        ("north", "0:00:00", False),
        ("south", "0:00:30", False),
        ("north", "0:01:01", True),
    ]


def test_cameras_that_are_down_are_told_of_once_and_when_they_are_back(hook):
    north, south = Camera(1, "north", True), Camera(2, "south", True)
    run = Recording(identity="", camera=north, path="", start=0, end=0, faults=("no connection",))
    with closing(notify.Notifier(notify.Alerts([hook.apprise_url], down_after=0.5))) as notifier:
        notifier.expect([north, south])
        notifier.follow([Findings(run)])
        time.sleep(0.6)
        for found in ([], [], [Findings(run, [(0, 1)])], []):
            notifier.follow(found)
    assert [m["title"] for m in hook.taken] == ["Camera down: north, south", "Camera back: north"]
    assert "no connection" in hook.taken[0]["message"]


def test_the_timeline_fits_a_phone_and_lines_up_its_days(monitor, page, out, tmp_path):
    for name in ("20240612_060000", "20240613_180000", "20240614_060000"):
        film(tmp_path / f"videos/2041/{name}.mp4", [("mounting", int(name[7]), 0, 3)], end=4)
    (tmp_path / "videos/2041/20240614_070000.mp4").write_text("damaged")
    zone = {"name": "the whole of the pen", "points": [[0, 0], [1, 0], [1, 1], [0, 1]]}
    (zones := tmp_path / "zones.json").write_text(json.dumps({"2041": [zone]}))
    monitor(tmp_path / "videos", "--zones", zones)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((out / "timeline.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("h2").first.inner_text() == "Camera 2041"
    marks = page.locator(".events").evaluate_all("all => all.map(mark => mark.getBBox().x)")
    assert marks == [250, 750, 250] and page.locator(".view polygon").count() == 1
    assert page.locator("svg.zone").count() == 3
    assert page.locator("tr td:last-child").all_inner_texts() == ["100.0"] * 3


def test_users_names_stay_text_in_the_page_and_the_tables(monitor, browse, out, tmp_path):
    names = ["mounting", "=1+1", "<script>document.title='run'</script>"]
    video = film(tmp_path / "=cmd <img src=x> Kälber.mp4", keep=lambda now: not 9 <= now < 13)
    monitor(video, "--model", write_model(tmp_path / "odd.onnx", names))
    page = browse(out / "timeline.html")
    assert not page.xpath("//script") and page.findtext(".//h2") == video.stem
    assert (
        names[2] in page.text_content() and "16 s observed, 4 s unobserved" in page.text_content()
    )
    assert page.xpath("//path[@class='gaps']/@d") == ["M450.0 0.0H650.0V100.0H450.0Z"]
    assert len(page.xpath("//img[starts-with(@src, 'data:image/jpeg')]")) == 2
    assert ("'" + video.stem, "'=1+1") in rows(out / "bouts.csv", "camera", "behaviour")


def test_the_boris_project_pairs_every_state_and_is_kept_once_edited(monitor, out, tmp_path):
    video = film(tmp_path / "a.mp4", [*DAY, ("eating", 10, 4, 10)])
    monitor(video, "--boris")
    project = json.loads((out / "project.boris").read_text())
    (observation,) = project["observations"].values()
    assert observation["file"]["1"] == [str(video)]
    begun, seconds = {}, Counter()
    for now, subject, code, *_ in observation["events"]:
        if (subject, code) in begun:
            seconds[code] += now - begun.pop((subject, code))
        else:
            begun[subject, code] = now
    assert not begun and seconds == {"lying": 12, "eating": 20, "mounting": 7}
    assert {event[1] for event in observation["events"]} == {
        s["name"] for s in project["subjects_conf"].values()
    }
    (out / "project.boris").write_text("corrected")
    monitor(video, "--boris")
    assert (out / "project.boris").read_text() == "corrected"


def test_another_try_at_a_damaged_file_leaves_its_annotated_video_whole(monitor, out, tmp_path):
    video = film(tmp_path / "a.mkv")
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 3 // 4])
    for _ in range(2):
        result = monitor(video, "--annotate")
        (path,) = (out / "annotated").iterdir()
        assert result["problems"]
        assert len(decoded(path)) == pytest.approx(2 * result["observed_seconds"], abs=1)


def test_an_annotated_video_can_be_asked_for_later(monitor, out, tmp_path):
    video = film(tmp_path / "a.mp4")
    monitor(video)
    assert monitor(video, "--annotate")["observed_seconds"] == 20
    (path,) = (out / "annotated").iterdir()
    frames = decoded(path)
    assert list(frames) == [n / 2 for n in range(40)]
    drawn = abs(frames[6].astype(int) - picture(DAY, 6)).max(2) > 60
    assert drawn[63, 70:90].all() and not drawn[75:, :50].any()

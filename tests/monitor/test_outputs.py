import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from calfnet.data.images import read_image
from tests.monitor.barn import DAY, decoded, film, picture, rows, write_model


@pytest.fixture
def hook():
    """A server that keeps what it accepts, and answers with its `status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.taken += [body] * (server.status == 200)
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.taken, server.status = [], 200
        server.url = f"http://127.0.0.1:{server.server_port}/t0ken"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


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

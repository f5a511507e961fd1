"""However a scene is recorded, and however its file is damaged, time stays right."""

import random

import av
import numpy as np
import pytest

from benchmarks.monitor_videos import H265, write_video
from calfnet.data.video import decoding
from calfnet.data.video.decoding import frame_pixels
from calfnet.data.video.files import open_video
from calfnet.data.video.reel import Reel, seconds_of
from calfnet.data.video.sampling import Video
from tests.monitor.barn import DAY, FLOOR, H264, decoded, film, picture, rows

OPEN_H265 = (H265[0], {"preset": "veryfast", "x265-params": "log-level=none:keyint=17:scenecut=0"})
OPEN_H264 = (H264[0], {"x264-params": "open-gop=1:keyint=17:scenecut=0:b-adapt=0"})
WAYS = {
    "h264.mp4": {},
    "h265.mp4": {"codec": OPEN_H265},
    "open-gop.mkv": {"codec": OPEN_H264},
    "intra.mp4": {"codec": (H264[0], {"g": "1"})},
    "one-keyframe.ts": {"codec": (H264[0], {"g": "1000", "sc_threshold": "0"})},
    "mpeg4.avi": {"codec": ("mpeg4", {"qscale": "2"})},
    "sorenson.flv": {"codec": ("flv", {})},
    "variable.mp4": {"keep": lambda now: now % 8 < 4 or now % 0.5 == 0},
}


def found(out):
    budget = rows(out / "budget_daily.csv", "behaviour", "animal_seconds")
    events = rows(out / "events.csv", "start", "seconds")
    times = [(float(start[-4:]), float(seconds)) for start, seconds in events]
    return {name: float(seconds) for name, seconds in budget}, np.array(times)


@pytest.mark.parametrize("name", WAYS)
def test_every_encoding_gives_the_scenes_truth(name, monitor, out, tmp_path):
    result = monitor(film(tmp_path / name, **WAYS[name]))
    assert result["observed_seconds"] == pytest.approx(20, abs=0.11) and not result["problems"]
    budget, events = found(out)
    assert budget == pytest.approx({"mounting": 7, "eating": 14, "lying": 12}, abs=0.9)
    assert events == pytest.approx(np.array([(5, 3), (14, 4)]), abs=0.5)
    for (clip,) in rows(out / "events.csv", "clip"):
        reds = [(pixels[..., 0] > 200).mean() > 0.05 for pixels in decoded(out / clip).values()]
        assert any(reds) and not reds[0] and not reds[-1]


@pytest.mark.parametrize("codec", [H264, OPEN_H264, OPEN_H265])
@pytest.mark.parametrize("every", [0.01, 0.3, 1.7, 5])
def test_chosen_frames_tile_the_time_and_equal_those_of_a_full_decode(codec, every, tmp_path):
    moving = ((n / 10, np.roll(picture(DAY, n / 10), 3 * n, 1)) for n in range(60))
    full = decoded(path := write_video(tmp_path / "a.mp4", moving, 10, codec))
    with open_video(path) as container:
        reel = Reel(container, every)
        chosen = [pair for g in reel.groups() for pair in decoding.chosen_frames(g, reel.stream)]
    assert [0, *(look.end for look, _ in chosen)] == pytest.approx(
        [*(look.start for look, _ in chosen), 6]
    )
    assert len(chosen) == pytest.approx(min(60, 6 / every), abs=1)
    for look, frame in chosen:
        assert look.start <= seconds_of(frame) < look.end
        assert np.array_equal(frame_pixels(frame, 0), full[round(seconds_of(frame), 3)])
    times = [round(seconds_of(frame), 3) for _, frame in chosen]
    again = dict(Video(path).at(times))
    assert list(again) == times and all(np.array_equal(again[now], full[now]) for now in times)


def test_sampling_as_sparse_as_the_keyframes_decodes_nothing_else(monitor, tmp_path, monkeypatch):
    video = film(tmp_path / "a.mp4", codec=(H264[0], {"g": "20", "sc_threshold": "0"}))
    given, decode = [], decoding._decode
    monkeypatch.setattr(
        decoding, "_decode", lambda some, *rest: given.append(len(some)) or decode(some, *rest)
    )
    assert monitor(video, "--every", 2)["observed_seconds"] == 20
    assert given == [1] * 10


def test_the_default_sampling_catches_three_seconds_at_any_phase_but_no_flicker(monitor, tmp_path):
    mounts = [("mounting", 7, 1 + 6.1 * n, 4 + 6.1 * n) for n in range(10)]
    flickers = [("mounting", 0, 2 + 7 * n, 2.3 + 7 * n) for n in range(8)]
    assert monitor(film(tmp_path / "a.mp4", mounts + flickers, end=62))["events"] == 10


@pytest.mark.parametrize("name", ["h264.mkv", "h265.mkv", "h264.ts"])
def test_a_truncated_file_is_right_up_to_the_cut(name, monitor, out, tmp_path):
    video = film(tmp_path / name, codec=OPEN_H265 if "265" in name else H264)
    with av.open(video) as container:
        cut = next(
            p.pos + 8
            for p in container.demux()
            if p.pts * p.time_base > 11 + (container.start_time or 0) / 1e6
        )
    video.write_bytes(video.read_bytes()[:cut])
    result = monitor(video)
    seen = result["observed_seconds"]
    budget, events = found(out)
    assert 10 < seen < 11.5 and events == pytest.approx(np.array([(5, 3)]), abs=0.5)
    assert budget == pytest.approx({"mounting": 3, "eating": 6, "lying": seen}, abs=0.6)
    if video.suffix == ".mkv":  # A transport stream states no length.
        assert result["unobserved_seconds"] == pytest.approx(20 - seen, abs=0.01)
        assert "could be decoded" in result["problems"][0]


def test_a_gap_and_a_lost_signal_are_unobserved_and_no_empty_pen(monitor, out, tmp_path):
    frames = [
        (n / 10, picture([("lying", 0, 0, 99)], 0) * (not 300 <= n < 350)) for n in range(400)
    ]
    result = monitor(write_video(tmp_path / "a.mp4", frames[:100] + frames[200:], 10, H264))
    assert (result["observed_seconds"], result["unobserved_seconds"]) == (25, 15)
    assert rows(out / "unobserved.csv", "start", "seconds") == [
        ("0:00:10.0", "10.0"),
        ("0:00:30.0", "5.0"),
    ]
    assert ("lying", "1.0") in rows(out / "budget_hourly.csv", "behaviour", "mean_animals")


def test_timestamps_that_start_again_go_on_counting(monitor, out, tmp_path):
    video = film(tmp_path / "a.ts")
    video.write_bytes(video.read_bytes() * 2)
    assert monitor(video)["observed_seconds"] == pytest.approx(40)
    assert found(out)[1][:, 0] == pytest.approx([5, 14, 25, 34], abs=0.5)


def test_a_raw_stream_is_read_and_its_assumed_rate_is_told(monitor, tmp_path):
    result = monitor(film(tmp_path / "a.h264", codec=(H264[0], {"x264-params": "force-cfr=1"})))
    assert result["events"] == 2 and "lacks timestamps" in result["problems"][0]
    assert result["observed_seconds"] == pytest.approx(20)


@pytest.mark.parametrize("name", ["h264.mp4", "h265.ts", "h264.mkv"])
def test_random_damage_adds_no_time_and_spares_the_other_files(name, monitor, tmp_path):
    whole = film(tmp_path / name, codec=OPEN_H265 if "265" in name else H264).read_bytes()
    film(tmp_path / "videos/good.mp4", DAY[:4])
    for seed in range(15):
        rng, data = random.Random(seed), bytearray(whole)
        at = rng.randrange(len(data))
        data[at : at + 300] = rng.choice([rng.randbytes(300), bytes(300), b""])
        (tmp_path / "videos" / f"{seed}-{name}").write_bytes(data)
    *damaged, good = monitor(tmp_path / "videos")["cameras"]
    assert (good["camera"], good["observed_seconds"], good["events"]) == ("good", 20, 1)
    assert all(camera["observed_seconds"] <= 20.2 for camera in damaged)
    assert any(5 < camera["observed_seconds"] < 19.9 for camera in damaged)


def test_a_rotated_video_and_its_clip_are_upright(monitor, out, tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=FLOOR.shape[0], height=FLOOR.shape[1])
        stream.set_display_rotation(90)
        for n in range(40):
            sideways = np.rot90(picture([("mounting", 4, 0, 4)], n / 10), -1).copy()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(sideways, "rgb24")))
        container.mux(stream.encode())
    monitor(tmp_path / "a.mp4")
    ((x, y, clip),) = rows(out / "events.csv", "x", "y", "clip")
    assert (x, y) == ("0.9", "0.167")
    assert next(Video(out / clip).at([0]))[1][16, 144, 0] > 200

"""However a scene is recorded, and however its file is damaged, time stays right."""

import random

import av
import numpy as np
import pytest

from benchmarks.monitor_videos import H265, write_video
from calfnet.data.video import decoding
from calfnet.data.video.decoding import frame_pixels
from calfnet.data.video.demuxer import Demuxer, seconds_of
from calfnet.data.video.files import open_video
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
    "mpeg4.avi": {"codec": ("mpeg4", {"qmin": "2", "qmax": "2"})},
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
        demuxer = Demuxer(container, every)
        chosen = [
            pair for g in demuxer.groups() for pair in decoding.chosen_frames(g, demuxer.stream)
        ]
    assert [0, *(sample.end for sample, _ in chosen)] == pytest.approx(
        [*(sample.start for sample, _ in chosen), 6]
    )
    assert len(chosen) == pytest.approx(min(60, 6 / every), abs=1)
    for sample, frame in chosen:
        assert sample.start <= seconds_of(frame) < sample.end
        assert np.array_equal(frame_pixels(frame, 0), full[round(seconds_of(frame), 3)])
    times = [round(seconds_of(frame), 3) for _, frame in chosen]
    again = dict(Video(path).at(times))
    assert list(again) == times and all(np.array_equal(again[now], full[now]) for now in times)


def test_sampling_as_sparse_as_the_keyframes_decodes_nothing_else(monitor, tmp_path, monkeypatch):
    video = film(tmp_path / "a.mp4", codec=(H264[0], {"g": "20", "sc_threshold": "0"}))
    given, decode = [], decoding._decode
    monkeypatch.setattr(
        decoding, "_decode", lambda some, *rest: given.append(some) or decode(some, *rest)
    )
    assert monitor(video, "--every", 2)["observed_seconds"] == 20
    assert list(map(len, given)) == [1] * 10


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


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.h264", "libx264", "force-cfr=1"),
        ("a.h264", "libx264", "force-cfr=1:open-gop=1:keyint=17:scenecut=0:b-adapt=0"),
        ("a.hevc", "libx265", "log-level=none:keyint=17:scenecut=0"),
    ],
)
def test_a_raw_stream_is_read_whole_and_in_order(name, codec, options, monitor, out, tmp_path):
    with av.open(tmp_path / name, "w") as container:
        settings = {"preset": "veryfast", f"{codec[3:]}-params": options}
        stream = container.add_stream(codec, 10, settings, width=160, height=96)
        for n in range(200):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(DAY, n / 10), "rgb24")))
        container.mux(stream.encode())
    result = monitor(tmp_path / name)
    (problem,) = result["problems"]
    assert "10 frames a second are assumed" in problem
    assert result["observed_seconds"] == pytest.approx(20)
    assert found(out)[1] == pytest.approx(np.array([(5, 3), (14, 4)]), abs=0.5)


@pytest.mark.parametrize("codec", [H264, OPEN_H265, (H264[0], {"g": "23", "bf": "0"})])
@pytest.mark.parametrize("every", [0.1, 0.5])
def test_prompt_frames_come_within_a_second_and_equal_a_full_decode(codec, every, tmp_path):
    moving = ((n / 10, np.roll(picture(DAY, n / 10), 3 * n, 1)) for n in range(80))
    full = decoded(path := write_video(tmp_path / "a.mp4", moving, 10, codec))
    chosen = []
    with open_video(path) as container:
        demuxer = Demuxer(container, every)
        decoder = decoding.Decoder(demuxer.stream)
        for group in demuxer.groups(promptly=True):
            assert max(map(seconds_of, group.packets + group.borrowed)) < group.samples[0].end + 1
            chosen += decoder.chosen_frames(group)
    starts, ends = zip(*(sample[:2] for sample, _ in chosen), strict=True)
    assert starts == pytest.approx((0, *ends[:-1])) and ends[-1] > 7.4
    assert all(np.array_equal(frame_pixels(f, 0), full[round(seconds_of(f), 3)]) for _, f in chosen)


def test_darkness_is_unobserved_and_a_dim_night_is_not(monitor, out, tmp_path):
    rng = np.random.default_rng(0)

    def lit(now):
        gain, level = [(1, 0), (0.05, 8), (0.01, 70), (0.45, 5)][int(now // 5)]
        noise = rng.normal(level, 4, (96, 160, 1))
        pixels = (gain * picture([("lying", 0, 0, 5)], now) + noise).clip(0, 255).astype(np.uint8)
        pixels[90:94, 100:150] = 255  # The camera's clock.
        return now, pixels

    video = write_video(tmp_path / "a.mp4", map(lit, np.arange(0, 20, 0.5)), 2, H264)
    assert "10.0 s of it are too dark" in monitor(video)["problems"][0]
    assert rows(out / "unobserved.csv", "start", "seconds") == [("0:00:05.0", "10.0")]


def test_an_export_of_another_shape_sees_animals_at_their_own_size(monitor, out, tmp_path):
    acts = [("mounting", 0, 1, 4), ("mounting", 7, 6, 9), ("mounting", 14, 11, 14)]
    upright = ((n / 2, np.rot90(picture(acts, n / 2)).copy()) for n in range(30))
    monitor(write_video(tmp_path / "a.mp4", upright, 2, H264))
    assert rows(out / "events.csv", "start", "seconds", "x", "y") == [
        ("0:00:01.0", "3.0", "0.167", "0.9"),
        ("0:00:06.0", "3.0", "0.5", "0.5"),
        ("0:00:11.0", "3.0", "0.833", "0.1"),
    ]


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

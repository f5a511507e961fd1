import csv
import json
import os
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch
from click.testing import CliRunner

from calfnet.cli import main
from calfnet.data.images import read_image
from calfnet.data.video.sampling import Video
from calfnet.errors import CalfnetError
from calfnet.labelling import embeddings
from calfnet.labelling.choice import choose_frames
from calfnet.labelling.dino import Dino
from calfnet.models.detector import new_detector
from calfnet.models.weights import save_detector
from tests.data.exports import check, found

RARE = range(31, 34)


def write_video(path, pictures, seconds=None, rotation=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 1, {"g": "10", "bf": "0"}, width=64, height=48)
        stream.cctx.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for picture, now in zip(pictures, seconds or range(len(pictures)), strict=True):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts, frame.time_base = round(now * 1000), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def pictures(seed=0):
    """A minute of a grey animal that drifts about, and turns red for three seconds."""
    frames = np.random.default_rng(seed).integers(90, 110, (60, 48, 64, 3), np.uint8)
    for second, frame in enumerate(frames):
        frame[8:40, second // 6 :][:, :40] = (250, 20, 20) if second in RARE else 180
    return frames


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=56, patch_size=4
    )
    folder = tmp_path_factory.mktemp("dino")
    Dinov2Model(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def choose(tmp_path, embedder):
    def run(*videos, count=4, **options):
        videos = videos or [write_video(tmp_path / "pen.mp4", pictures())]
        return choose_frames(videos, count, tmp_path / "out", every=1, embedder=embedder, **options)

    return run


def test_a_rare_sight_is_chosen_and_each_file_shows_its_stated_time(choose, tmp_path):
    chosen = choose()
    rows = list(csv.DictReader((tmp_path / "out/frames.csv").read_text("utf-8-sig").splitlines()))
    assert (len(rows), chosen.sampled) == (4, 60)
    assert any(float(row["seconds"]) in RARE for row in rows)
    for row in rows:
        second = round(float(row["seconds"]))
        assert row["video"] == str(tmp_path / "pen.mp4") and f"_t{second:06}000ms" in row["image"]
        shown = read_image(tmp_path / "out" / row["image"]).astype(float)
        assert abs(shown - pictures()[second]).mean() < 7


def test_an_interrupted_run_resumes_and_a_finished_one_embeds_nothing(
    choose, monkeypatch, calfnet_home
):
    batches, embed = [], Dino.embed

    def counted(self, images):
        batches.append(len(images))
        if len(batches) == 3:
            raise KeyboardInterrupt
        return embed(self, images)

    monkeypatch.setattr(Dino, "embed", counted)
    monkeypatch.setattr(embeddings, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        choose()
    resumed = choose()
    assert choose() == resumed
    assert batches == [16, 16, 16, 16, 12]
    shutil.rmtree(calfnet_home / "cache/embeddings")
    assert choose() == resumed


def command(*words):
    done = CliRunner().invoke(main, ["data", "frames", *map(str, words), "--json"])
    assert done.exit_code == 0, done.output
    return [Path(file["image"]) for file in json.loads(done.stdout)["files"]]


def test_a_hub_detector_s_boxes_only_train_and_never_replace_corrections(
    embedder, hub_detector, tmp_path
):
    video, out = write_video(tmp_path / "pen.mp4", pictures()), tmp_path / "out"
    options = [video, "--count", 4, "--out", out, "--embedder", embedder, "--model", hub_detector]
    first, *_ = command(*options, "--class", "<站立>=cow+horse")
    checked = check(out)
    assert checked.boxes == {"<站立>": 4} and len(found(checked, "model-labelled")) == 4
    for sample in checked.dataset.samples:
        assert (sample.split, sample.model_labelled) == ("train", True)
        assert sample.boxes == ((0, 16, 12, 48, 36),)
    first.with_suffix(".xml").write_text("corrected")
    assert first not in command(*options)
    assert first.with_suffix(".xml").read_text() == "corrected"


def test_stills_are_copied_and_scenes_that_have_labels_are_passed_over(embedder, tmp_path):
    for second, picture in enumerate(pictures()):
        folder = tmp_path / ("labelled" if second in (0, 31) else "stills")
        folder.mkdir(exist_ok=True)
        cv2.imwrite(folder / f"{second}.png", picture[..., ::-1])
        if second in (0, 31):
            (folder / f"{second}.txt").write_text("0 .5 .5 .5 .5")
    (tmp_path / "labelled/classes.txt").write_text("calf")
    shutil.copy(tmp_path / "labelled/31.png", tmp_path / "stills/copy.png")

    def red(*words):
        options = ["--count", 2, "--embedder", embedder, "--out", tmp_path / f"out{len(words)}"]
        return [
            read_image(f)[20, 20, 2] < 50 for f in command(tmp_path / "stills", *options, *words)
        ]

    assert sorted(red()) == [False, True]
    assert red("--data", tmp_path / "labelled") == [False, False]


def test_the_command_proposes_boxes_with_a_detector(embedder, tmp_path):
    save_detector(new_detector("yolov8n", ["calf"]), tmp_path / "model.safetensors")
    video = write_video(tmp_path / "pen.mp4", pictures()[30:32])
    words = f"data frames {video} --count 1 --out {tmp_path}/out --embedder {embedder} "
    words += f"--model {tmp_path}/model.safetensors --confidence 0"
    assert "model-labelled" in CliRunner().invoke(main, words, catch_exceptions=False).stdout
    assert check(tmp_path / "out").boxes["calf"] > 0


def test_namesakes_stay_apart_and_a_broken_video_is_reported(choose, tmp_path):
    for camera in (1, 2):
        video = write_video(tmp_path / f"videos/cam{camera}/=a.mp4", pictures(camera)[:3])
    shutil.copy(video, video.with_name("copy.mp4"))
    video.with_name("cut.mp4").write_bytes(video.read_bytes()[:200])
    chosen = choose(tmp_path / "videos", count=10)
    assert len(list((tmp_path / "out").glob("_a-*.jpg"))) == chosen.sampled == 6
    assert [problem.kind for problem in chosen.problems] == ["unreadable video", "few frames"]
    with pytest.raises(CalfnetError, match=r"cut\.mp4 does not open as a video"):
        choose(video.with_name("cut.mp4"))


def test_time_comes_from_timestamps_and_a_short_file_is_reported(tmp_path):
    seconds = [0, 0.1, 0.2, 5, *range(20, 76)]
    path = write_video(tmp_path / "a.mkv", pictures(), [now + 100 for now in seconds])
    assert [now for now, _ in Video(path).sampled(0.01)] == pytest.approx(seconds)
    path = write_video(tmp_path / "b.mkv", pictures())
    video = Video(path)
    assert len(list(video.sampled(1))) == 60 and not video.faults
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert 10 < len(list(video.sampled(1))) < 50 and "could be decoded" in video.faults[0]


def test_a_title_that_is_not_utf_8_does_no_harm(tmp_path):
    path = write_video(tmp_path / "a.mkv", pictures()[:3])
    content = path.read_bytes()
    assert b"Lavf" in content
    path.write_bytes(content.replace(b"Lavf", "牛棚".encode("gbk")))
    assert len(list(Video(path).sampled(1))) == 3


def test_a_rotated_video_gives_upright_frames(tmp_path):
    ((_, pixels),) = Video(write_video(tmp_path / "a.mp4", pictures()[31:32], rotation=90)).at([0])
    assert abs(pixels.astype(float) - np.rot90(pictures()[31])).mean() < 7


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(CalfnetError, match="Cannot load the model"):
        Dino(str(tmp_path))


@pytest.mark.slow
def test_the_ray_job_chooses_the_same_frames(choose, embedder, tmp_path):
    videos = [write_video(tmp_path / f"{seed}.mp4", pictures(seed)) for seed in (1, 2)]
    job = Path(__file__).parents[2] / "jobs" / "choose_frames.py"
    options = ["--count", "4", "--out", tmp_path / "ray", "--embedder", embedder, "--json"]
    printed = subprocess.check_output(
        [sys.executable, job, *videos, *options],
        env=os.environ | {"CALFNET_HOME": str(tmp_path / "home")},
    )
    images = [Path(file["image"]) for file in json.loads(printed)["files"]]
    assert [image.name for image in images] == [frame.name for frame in choose(*videos).frames]
    assert all(image.exists() for image in images)

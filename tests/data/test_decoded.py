import numpy as np
import pytest
from ultralytics.data.augment import LetterBox

from calfnet.data import decoded
from calfnet.data.decoded import Frames
from calfnet.data.images import read_image
from calfnet.data.letterbox import input_shape, letterbox, placement


@pytest.mark.parametrize("size", [(1080, 1920), (480, 640), (333, 211), (50, 50)])
def test_frames_are_those_of_ultralytics_predictor(size):
    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    shape = input_shape([size], 320)
    assert np.array_equal(letterbox(image, shape, 320), LetterBox(320, auto=True)(image=image))
    place, box = placement(size, shape, 320), np.array([[5.0, 10, 40, 45]])
    np.testing.assert_allclose(place.to_image(place.to_frame(box)), box)


def test_images_are_decoded_once(pen, monkeypatch):
    samples = pen.split("train")
    Frames(samples, 96)
    monkeypatch.setattr(decoded, "read_image", None)
    frames = Frames(samples, 96).read([70, 0])
    assert np.array_equal(frames[0], letterbox(read_image(samples[70].path), (64, 96), 96))


def test_a_full_cache_drops_its_oldest_file_and_its_reader_goes_on(pen, monkeypatch, calfnet_home):
    monkeypatch.setattr(decoded, "CACHE_BYTES", 30 * 64 * 96 * 3)
    first = Frames(pen.split("val"), 96)
    expected = first.read([5])
    Frames(pen.split("test"), 96)
    assert len(list(calfnet_home.rglob("*.rgb"))) == 1
    assert np.array_equal(first.read([5]), expected)

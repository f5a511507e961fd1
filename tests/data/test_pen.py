import itertools

from calfnet.data.pen import BEHAVIOURS, Pen, moments
from calfnet.data.pen_dataset import pen_dataset


def test_the_pen_holds_every_behaviour_and_condition_and_splits_by_recording(pen):
    assert {box.label for s in pen.samples for box in s.boxes} == set(range(len(BEHAVIOURS)))
    assert {s.lighting for s in pen.samples} == {"day", "overexposed", "night"}
    assert {s.occlusion for s in pen.samples} == {"light", "medium", "heavy"}
    assert len({(s.recording, s.split) for s in pen.samples}) == 18
    assert pen.synthetic


def test_the_seed_decides_the_pictures(tmp_path):
    first, again, other = (
        pen_dataset(tmp_path / str(number), {"train": 2}, 2, seed=seed).version
        for number, seed in enumerate((1, 1, 2))
    )
    assert first == again != other


def test_what_happens_does_not_depend_on_the_frame_rate():
    often = itertools.islice(moments(Pen(seed=3), 0.5), 0, 200, 10)
    assert list(often) == list(itertools.islice(moments(Pen(seed=3), 5), 20))

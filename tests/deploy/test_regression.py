from dataclasses import replace

import numpy as np

from calfnet.deploy.regression import compare, unseen
from calfnet.evaluation.accuracy import Matches

CLASSES = ("lying", "mounting")


def scene(sample, lightings, labels):
    """A function from the images whose one animal is missed to a model's matches."""

    def matches(missed=()):
        return [
            Matches(
                replace(sample, lighting=lighting, recording=str(index)),
                np.full((1, 10), index not in missed),
                np.array([0.1 if index in missed else 0.9]),
                np.array([label]),
                np.array([label]),
                np.zeros((1, 4)),
            )
            for index, (lighting, label) in enumerate(zip(lightings, labels, strict=True))
        ]

    return matches


def regressed(before, after, margin=0.01, **more):
    return {row.part for row in compare(before, after, CLASSES, margin, **more) if row.regressed}


def test_the_whole_may_lose_its_margin_and_no_more(squares):
    model = scene(squares.samples[0], ["day"] * 200, [0] * 200)
    assert regressed(model(), model(range(8)), margin=0.05) == set()
    assert regressed(model(), model(range(8))) == {"overall"}


def test_a_gain_by_day_does_not_hide_a_collapse_by_night(squares):
    model = scene(squares.samples[0], ["night"] * 30 + ["day"] * 170, [0] * 200)
    assert regressed(model(range(100, 120)), model(range(15))) == {"lighting/night"}


def test_a_gain_on_one_class_does_not_hide_a_collapse_of_another(squares):
    model = scene(squares.samples[0], ["day"] * 60, [1] * 30 + [0] * 30)
    assert regressed(model(range(30, 48)), model(range(15))) == {"class/mounting"}
    assert regressed(model(range(30, 48)), model(range(15)), class_margin=0.5) == set()


def test_a_small_slice_may_differ_by_chance(squares):
    for size, missed in [(3, 3), (12, 2)]:
        model = scene(squares.samples[0], ["night"] * size + ["day"] * 100, [0] * (size + 100))
        rows = compare(model(range(50, 53)), model(range(missed)), CLASSES, 0.01)
        night = next(row for row in rows if row.part == "lighting/night")
        assert night.baseline - night.candidate > 0.1
        assert not any(row.regressed for row in rows)


def test_what_the_baseline_trained_on_is_left_out_under_any_name(squares):
    first, second, third, *rest = squares.split("val")
    renamed = replace(first, split="train", recording="another name")
    neighbour = replace(second, split="train", digest="another frame")
    baseline = replace(squares, samples=(renamed, neighbour, third))
    assert unseen(squares, baseline) == [third, *rest]

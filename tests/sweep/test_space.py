import random

import pytest

from calfnet.errors import CalfnetError
from calfnet.models.detector import new_detector
from calfnet.sweep.loading import load_recipe
from calfnet.sweep.recipe import Range
from calfnet.sweep.space import Space, plan_space

POINT = {"sr": 0.0, "method": "lamp", "drop": "none", "activation": "same", "imgsz": 640}


def planned(architecture, *settings):
    recipe = load_recipe("default", ["search.method=lamp", *settings])
    return plan_space(new_detector(architecture, "abc"), recipe, None)


def test_a_range_ends_where_each_shape_does_but_a_listed_sp_is_refused():
    space = planned("yolov8n-p2", "search.sp=2..900")
    whole, shallow = (space.top_sp(POINT | {"drop": drop}) for drop in ("none", "P2"))
    assert 2 < whole < shallow < 900
    with pytest.raises(CalfnetError, match="sp 900 cannot be reached"):
        planned("yolov8n", "search.sp=2,900")


def test_a_gflops_budget_raises_what_would_miss_it():
    space = planned("yolov8n", "search.sp=2, 3..20, 8", "best.max_gflops=2")
    least = space.options["sp"][0]
    assert least == pytest.approx(8.1 / 2, abs=0.05)
    assert space.options["sp"] == [least, Range(least, 20), 8]


def test_a_scale_that_the_model_lacks_is_left_out_or_if_alone_refused():
    assert planned("yolov8n", "search.sp=2").options["drop"] == ["none"]
    with pytest.raises(CalfnetError, match="P2 cannot be dropped: the model's scales are P3"):
        planned("yolov8n", "search.drop=P2")


def test_points_survive_the_way_through_optuna_and_have_names_of_their_own():
    options = {key: [value] for key, value in POINT.items()}
    options |= {
        "sp": [1.5, Range(2.0, 20.0)],
        "sr": [0.0, Range(1e-4, 0.01)],
        "drop": ["none", "P2"],
    }
    space = Space(options | {"finetune.epochs": [Range(5, 50)]}, 640)
    points = list(space.points(random.Random(0)))
    assert all(space.holds(p) and space.point(space.params(p)) == p for p in points)
    assert len({space.name(point) for point in points}) == len(points) > 100
    assert {type(point["finetune.epochs"]) for point in points} == {int}
    assert space.name(POINT | {"sp": 3.0, "sr": 0.001, "drop": "P2"}) == "sp3-sr0.001-no-P2-lamp"

import pytest

from calfnet.errors import CalfnetError
from calfnet.models.detector import new_detector
from calfnet.sweep.plan import plan_cuts
from calfnet.sweep.recipe import Goal, Search


def planned(architecture="yolov8n-p2", goal=None, **search):
    search = Search(**{"sr": (0,), "method": ("lamp",), "trials": 1, **search})
    plan = plan_cuts(new_detector(architecture, "abc"), search, goal or Goal())
    return {(round(each.sp, 1), each.drop): cut.round for each, cut in plan.items()}


def test_widths_suit_the_runtime_unless_only_finer_ones_reach_the_sp():
    assert planned(sp=(3, 9), drop=("none", "P2")) == {
        (3, "none"): 16,
        (9, "none"): 8,
        (3, "P2"): 16,
        (9, "P2"): 16,
    }
    assert planned(sp=(3,), goal=Goal(runtime="engine")) == {(3, "none"): 8}


def test_the_default_ladder_ends_where_the_model_does_but_an_asked_sp_is_refused():
    assert 2 <= max(planned("yolo12n"))[0] < 13
    with pytest.raises(CalfnetError, match="sp 13 cannot be reached"):
        planned("yolo12n", sp=(2, 13))


def test_a_gflops_budget_replaces_the_cuts_that_miss_it():
    assert planned(sp=(2, 3, 8), goal=Goal(max_gflops=2)).keys() == {(6.1, "none"), (8, "none")}


def test_a_scale_that_the_model_lacks_is_left_out_or_if_alone_refused():
    assert planned("yolov8n", sp=(2,), drop=("none", "P2")).keys() == {(2, "none")}
    with pytest.raises(CalfnetError, match="P2 cannot be dropped: the model's scales are P3"):
        planned("yolov8n", sp=(2,), drop=("P2",))

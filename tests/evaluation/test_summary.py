from dataclasses import replace

import numpy as np
import pytest

from calfnet.data.dataset import Box
from calfnet.evaluation.accuracy import match_image
from calfnet.evaluation.bootstrap import intervals
from calfnet.evaluation.summary import Summary

HOSTILE = ("<script>document.title='x'</script>", '站立 $x^$ & "b"')
LEFT, RIGHT, BELOW = (0, 0, 40, 40), (100, 0, 140, 40), (0, 60, 40, 100)


def seen(sample, labels, detections, **fields):
    boxes = tuple(Box(label, *box) for label, box in labels)
    rows = np.array([(*box, score, label) for label, box, score in detections], np.float32)
    return match_image(replace(sample, boxes=boxes, **fields), rows.reshape(-1, 6))


@pytest.fixture
def summary(pen):
    both = [(0, LEFT), (1, RIGHT)]
    right = [seen(pen.samples[0], both, [(0, LEFT, 0.9), (1, RIGHT, 0.8), (0, BELOW, 0.2)])] * 8
    confused = seen(pen.samples[1], both, [(1, BELOW, 0.95), (0, LEFT, 0.9), (0, RIGHT, 0.85)])
    missed = seen(pen.samples[2], both, [(0, LEFT, 0.9)], name="<img src=x>.jpg")
    return Summary([*right, confused, missed], HOSTILE)


def test_mistakes_are_counted_at_the_threshold_that_sheds_the_weak_false_alarms(summary):
    assert 0.2 < summary.scores.threshold <= 0.8
    assert summary.fields["confusion"] == [[10, 0, 0], [1, 8, 1], [0, 1, 0]]
    (alarm,), (miss,) = summary.mistakes.false_alarms, summary.mistakes.misses
    assert (tuple(alarm.box), tuple(miss.box), miss.sample.name) == (
        BELOW,
        RIGHT,
        "<img src=x>.jpg",
    )


def test_a_confused_behaviour_is_pictured(summary):
    (confused,) = summary.mistakes.confused
    assert (tuple(confused.box), confused.label, confused.actual) == (RIGHT, 0, 1)
    assert "0.85, labelled 站立" in summary.page("model", False)


def test_slices_and_classes_are_counted_at_the_one_threshold(pen):
    def image(lighting, right, wrong):
        detections = [(0, LEFT, right), (0, BELOW, wrong)]
        return seen(pen.samples[0], [(0, LEFT)], detections, lighting=lighting)

    # By night alone, a threshold under 0.2 would find every calf and raise no false alarm.
    day = [image("day", 0.9, 0.4)] * 20
    night = [image("night", 0.9, 0.05), *[image("night", 0.2, 0.05)] * 3]
    fields = Summary(day + night, ["calf"]).fields
    assert 0.4 < fields["threshold"] <= 0.9
    dark = fields["slices"]["lighting/night"]
    assert (dark["threshold"], dark["precision"], dark["recall"]) == (fields["threshold"], 1, 0.25)
    assert dark["classes"]["calf"]["recall"] == 0.25
    assert fields["classes"]["calf"]["recall"] == 21 / 24


def test_names_stay_text_in_a_browser(summary, browse, tmp_path):
    (tmp_path / "page.html").write_text(summary.page("<b>model</b>", False), "utf-8")
    document = browse(tmp_path / "page.html")
    assert document.findtext(".//title") == "<b>model</b>"
    assert not document.xpath("//script | //img[@src='x']")
    assert [cell.text for cell in document.get_element_by_id("confusion").iter("th")][1:3] == [
        *HOSTILE
    ]
    assert "<img src=x>.jpg" in [caption.text for caption in document.iter("figcaption")]


def test_copies_within_a_recording_do_not_narrow_an_interval(pen):
    def width(copies):
        matches = [
            seen(pen.samples[0], [(0, LEFT)], [(0, LEFT, 0.9)] * (index % 2), recording=str(index))
            for index in range(40)
        ]
        low, high = intervals(matches * copies, ["calf"])[None]
        return high - low

    # With half of 40 found, mAP50 is a binomial share.
    assert width(1) == pytest.approx(2 * 1.96 * (0.25 / 40) ** 0.5, rel=0.25)
    assert width(9) == pytest.approx(width(1))

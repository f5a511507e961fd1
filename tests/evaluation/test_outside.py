import json
import random

import pytest

from calfnet.errors import CalfnetError
from calfnet.evaluation.accuracy import score
from calfnet.evaluation.outside import match_results


def perfect(pen, category):
    return [
        {
            "image_id": sample.name,
            "category_id": category(box.label),
            "bbox": [box.left, box.top, box.right - box.left, box.bottom - box.top],
            "score": 0.9,
        }
        for sample in pen.samples
        for box in sample.boxes
    ]


@pytest.fixture
def scored(pen, tmp_path):
    def scored(entries):
        (tmp_path / "results.json").write_text(json.dumps(entries), "utf-8-sig")
        return score(match_results(tmp_path / "results.json", pen, pen.split("test")), pen.classes)

    return scored


def test_classes_go_by_name_or_by_number_from_0_or_1(pen, scored):
    for category in (pen.classes.__getitem__, int, lambda label: label + 1):
        assert scored(perfect(pen, category)).map50_95 > 0.99


def test_what_is_ambiguous_is_refused(pen, scored):
    entries = perfect(pen, int)
    with pytest.raises(CalfnetError, match="do not show which classes"):
        scored([entry for entry in entries if 0 < entry["category_id"] < 5])
    with pytest.raises(CalfnetError, match="image_id 25 fits 18 images"):
        scored([*entries, {**entries[0], "image_id": 25}])
    with pytest.raises(CalfnetError, match="no detection on the test split"):
        scored(entries[:100])


def test_any_damage_gives_scores_or_a_message(pen, scored):
    rng, refused = random.Random(0), 0
    junk = [None, "", "x", -1, 0.5, 1e9, float("nan"), [], [1, 2, 3], [0, 0, 9, "9"], {}]
    for _ in range(60):
        entries = perfect(pen, int)
        rng.choice(entries)[rng.choice(list(entries[0]))] = rng.choice(junk)
        try:
            assert scored(entries).map50 > 0.9
        except CalfnetError:
            refused += 1
    assert refused > 40

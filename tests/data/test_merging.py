from collections import Counter

import pytest

from calfnet.errors import CalfnetError
from tests.data import exports
from tests.data.exports import CLASSES, check, content, stills, truth


def test_sources_merge_by_class_name_whatever_their_ids(tmp_path):
    june, july = stills(1), stills(2)
    sources = (
        exports.ultralytics(tmp_path / "june", june, CLASSES[::-1]),
        exports.coco(tmp_path / "july", july),
    )
    assert content(check(*sources).trusted()) == truth(june + july)


def test_sources_may_use_the_same_file_names(tmp_path):
    sources = [
        exports.ultralytics(tmp_path / str(n) / "export", exports.footage(n, "frame", 5))
        for n in range(3)
    ]
    samples = check(*sources).trusted().samples
    assert len({sample.name for sample in samples}) == 15
    assert sorted(Counter((s.recording, s.split) for s in samples).values()) == [5, 5, 5]


def test_classes_are_renamed_merged_and_dropped(tmp_path):
    items = stills()
    counts = Counter(box[0] for item in items for box in item.boxes)
    exports.voc(tmp_path, items)
    checked = check(tmp_path, rename={"lying down": "calf", "站立": "calf"}, drop=["allaité"])
    assert checked.boxes == {"calf": counts["lying down"] + counts["站立"]}
    with pytest.raises(CalfnetError, match="Did you mean 'lying down'"):
        check(tmp_path, drop=["lying_down"])


def test_two_spellings_of_a_class_need_a_decision(tmp_path):
    items = stills()
    items[0].boxes.append(("Lying_down", 1, 1, 9, 9))
    with pytest.raises(CalfnetError, match="differ only in how they are typed"):
        check(exports.voc(tmp_path, items))
    assert len(check(tmp_path, rename={"Lying_down": "lying down"}).dataset.classes) == 3

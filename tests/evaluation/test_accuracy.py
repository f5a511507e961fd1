import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.baseline import validate_ultralytics, write_yolo
from calfnet.data.images import read_image
from calfnet.errors import CalfnetError
from calfnet.evaluation.accuracy import evaluate, match, slices
from calfnet.evaluation.predictor import detect, torch_predictor
from calfnet.models.pretrained import in_class_order


def test_map_agrees_with_ultralytics_validator(dense, pen, tmp_path):
    square = replace(torch_predictor(dense), shape=(96, 96))
    ours = evaluate(square, pen.split("val"), pen.classes)
    theirs = validate_ultralytics(dense, write_yolo(pen, tmp_path))
    assert ours.map50 > 0.2
    assert (ours.map50, ours.map50_95) == pytest.approx(theirs, abs=0.005)


def test_map_agrees_with_pycocotools(dense, pen, tmp_path):
    def entry(image, label, left, top, right, bottom):
        box = [float(value) for value in (left, top, right - left, bottom - top)]
        return {"image_id": image, "category_id": int(label), "bbox": box, "area": 1, "iscrowd": 0}

    samples, predictor = pen.samples, torch_predictor(dense)
    boxes = [entry(index, *box) for index, sample in enumerate(samples) for box in sample.boxes]
    truth = {
        "images": [{"id": index} for index in range(len(samples))],
        "categories": [{"id": index} for index in range(len(pen.classes))],
        "annotations": [{"id": number, **box} for number, box in enumerate(boxes, 1)],
    }
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    found = detect(predictor, [read_image(sample.path) for sample in samples], 0.001)
    results = [
        {**entry(index, row[5], *row[:4]), "score": float(row[4])}
        for index, rows in enumerate(found)
        for row in rows
    ]
    coco = COCO(tmp_path / "truth.json")
    scorer = COCOeval(coco, coco.loadRes(results), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    ours = evaluate(predictor, samples, pen.classes)
    assert (ours.map50_95, ours.map50) == pytest.approx(tuple(scorer.stats[:2]), abs=0.01)


def test_classes_are_paired_by_name(dense, pen):
    shuffled = torch_predictor(in_class_order(dense, sorted(pen.classes)))
    expected = evaluate(torch_predictor(dense), pen.split("val"), pen.classes)
    assert evaluate(shuffled, pen.split("val"), pen.classes).map50 == pytest.approx(expected.map50)
    with pytest.raises(CalfnetError, match="does not know: goat"):
        evaluate(shuffled, pen.split("val"), ("goat", *pen.classes[1:]))


def test_a_model_that_finds_nothing_scores_zero(dense, pen):
    blind = replace(torch_predictor(dense), run=lambda images: torch.zeros(len(images), 10, 50))
    assert evaluate(blind, pen.split("val"), pen.classes).map50 == 0
    assert np.size(detect(blind, [np.zeros((50, 70, 3), np.uint8)])[0]) == 0


def test_each_image_is_in_one_slice_of_each_kind(dense, pen):
    parts = slices(match(torch_predictor(dense), pen.split("val"), pen.classes))
    assert [len(parts[f"lighting/{name}"]) for name in ("day", "overexposed", "night")] == [8] * 3
    assert sum(len(part) for name, part in parts.items() if "occlusion" in name) == 24

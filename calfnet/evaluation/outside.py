"""Detections from a model that calfnet cannot run, in a COCO results file."""

import json
import math
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from calfnet.data.dataset import Dataset, Sample
from calfnet.errors import CalfnetError
from calfnet.evaluation.accuracy import Matches, match_image
from calfnet.evaluation.suppression import MAX_DETECTIONS

LARGEST_FILE = 500 * 10**6
Row = tuple[float, ...]


def match_results(path: Path, dataset: Dataset, samples: Sequence[Sample]) -> list[Matches]:
    """Match a results file's detections to `samples`. Those of other splits are passed over.

    `image_id` is an image's path, file name or stem, and `category_id` a class's name or number.
    """
    known: dict[str, set[str]] = {}
    for sample in dataset.samples + dataset.left_out:
        file = PurePosixPath(sample.name)
        # Darknet and Ultralytics write the stem 0042 as the number 42.
        for key in (sample.name, file.name, file.stem, file.stem.lstrip("0") or "0"):
            known.setdefault(key, set()).add(sample.name)
    entries = _entries(path)
    labels = _labels(path, {entry["category_id"] for entry in entries}, dataset.classes)
    found: dict[str, list[Row]] = {sample.name: [] for sample in samples}
    for entry in entries:
        names = known.get(str(entry["image_id"]), set())
        if len(names) != 1:
            raise CalfnetError(
                f"{path}: image_id {entry['image_id']!r} fits {len(names)} images of the data."
                f" Use an image's name, such as {samples[0].name!r}."
            )
        left, top, width, height = entry["bbox"]
        row = (left, top, left + width, top + height, entry["score"], labels[entry["category_id"]])
        found.get(min(names), []).append(row)
    if entries and not any(found.values()):
        raise CalfnetError(f"{path} has no detection on the {samples[0].split} split. See --split.")
    ranked = (sorted(rows, key=lambda row: -row[4])[:MAX_DETECTIONS] for rows in found.values())
    tables = (np.array(rows, np.float32).reshape(-1, 6) for rows in ranked)
    return list(map(match_image, samples, tables))


def _entries(path: Path) -> list[dict[str, Any]]:
    if not path.is_file() or path.stat().st_size > LARGEST_FILE:
        raise CalfnetError(f"{path} is missing, or over {LARGEST_FILE // 10**6} MB.")
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CalfnetError(f"{path} is not JSON: {error}") from error
    if not isinstance(entries, list):
        raise CalfnetError(f"{path} is no COCO results file, which is a list of detections.")
    for number, entry in enumerate(entries, 1):
        match entry:
            case {
                "image_id": int() | str(),
                "category_id": int() | str(),
                "score": score,
                "bbox": [*box],
            } if (
                len(box) == 4
                and all(isinstance(v, int | float) and math.isfinite(v) for v in (*box, score))
                and 0 <= score <= 1
            ):
                continue
        raise CalfnetError(
            f"{path}: detection {number} needs image_id, category_id, a score from 0 to 1 and a"
            " bbox of four numbers."
        )
    return entries


def _labels(path: Path, used: set[int | str], classes: Sequence[str]) -> dict[int | str, int]:
    """Tools number classes from 0 or from 1. The numbers in use must fit one of these alone."""
    if used <= set(classes):
        return {name: index for index, name in enumerate(classes)}
    fitting = [first for first in (0, 1) if used <= set(range(first, first + len(classes)))]
    if len(fitting) != 1:
        raise CalfnetError(
            f"{path}: the category_id values {sorted(used, key=str)[:20]} do not show which classes"
            f" they mean. Give each as one of the names {', '.join(classes)}."
        )
    return {fitting[0] + index: index for index in range(len(classes))}

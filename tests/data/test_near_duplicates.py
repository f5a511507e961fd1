from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from calfnet.data.dataset import Box, Sample
from calfnet.data.splitting import near_duplicates
from tests.data.exports import footage

BLANK = Sample(
    name="",
    path=Path(),
    digest="",
    width=96,
    height=64,
    boxes=(),
    split="train",
    recording="",
    lighting="day",
    occlusion="light",
)


def test_the_tree_search_finds_planted_duplicates_and_no_others(monkeypatch):
    monkeypatch.setattr(near_duplicates, "LEAF", 64)
    rng, items = np.random.default_rng(0), footage(0, "pen", 1500)
    samples, thumbnails = [], []
    for number, item in enumerate(items + items[:100]):
        boxes = tuple(
            Box(0, *(corners + rng.normal(0, 0.3, 4)).clip(0)) for _, *corners in item.boxes
        )
        samples.append(replace(BLANK, digest=str(number), boxes=boxes))
        grey = cv2.resize(item.pixels.mean(2), (48, 48), interpolation=cv2.INTER_AREA)
        thumbnails.append((grey + rng.normal(0, 1, grey.shape)).clip(0, 255).astype(np.uint8))
    indices = np.arange(1600)
    found = near_duplicates.DuplicateFinder(samples, thumbnails).find(
        indices[:1500], indices[1400:], indices
    )
    planted = sum(found.get(1500 + number) == number for number in range(100))
    assert planted >= 97
    assert sum(index < 1500 for index in found) <= 2

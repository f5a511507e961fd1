"""Labelled stills of the synthetic pen: the demo's data."""

import hashlib
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2

from calfnet.data.dataset import Dataset, Sample, Split
from calfnet.data.pen import BEHAVIOURS, LIGHTINGS, Pen, moments
from calfnet.data.pen_pictures import Camera
from calfnet.files import replacing

DEMO_RECORDINGS: Mapping[Split, int] = {"train": 36, "val": 9, "test": 9}
SECONDS_APART = 25


def pen_dataset(
    folder: Path,
    recordings: Mapping[Split, int] = DEMO_RECORDINGS,
    frames: int = 10,
    width: int = 384,
    seed: int = 0,
    **pen: Any,
) -> Dataset:
    """Write `frames` stills of each recording into `folder`. `pen` sets fields of each `Pen`.

    A recording has its own floor, animals and light, and belongs to one split.
    """
    samples = []
    splits = [split for split, count in recordings.items() for _ in range(count)]
    for number, split in enumerate(splits):
        lighting = LIGHTINGS[number % len(LIGHTINGS)]
        scene = Pen(seed=seed * 10_000 + number, lighting=lighting, **pen)
        camera = Camera(scene, width)
        for now, animals in itertools.islice(moments(scene, SECONDS_APART), frames):
            pixels, boxes, hidden = camera.picture(now, animals)
            data = cv2.imencode(".jpg", pixels[..., ::-1])[1].tobytes()
            recording = f"synthetic-pen-{scene.seed:03}"
            name = f"{recording}/{now:05.0f}.jpg"
            with replacing(folder / name) as draft:
                draft.write_bytes(data)
            samples.append(
                Sample(
                    name=name,
                    path=folder / name,
                    digest=hashlib.sha256(data).hexdigest(),
                    width=camera.size[0],
                    height=camera.size[1],
                    boxes=boxes,
                    split=split,
                    supplied_split=split,
                    recording=recording,
                    lighting=lighting,
                    occlusion=("light", "medium", "heavy")[(hidden > 0.2) + (hidden > 0.45)],
                )
            )
    return Dataset(classes=BEHAVIOURS, samples=tuple(samples), synthetic=True)

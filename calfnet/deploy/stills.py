"""A model's boxes for still images: as pictures to look at, and as labels to correct."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from calfnet.data.checks.contact_sheet import COLOURS
from calfnet.data.formats.folder import IGNORE_FILE, IMAGE_SUFFIXES, normal
from calfnet.data.formats.proposals import write_proposals
from calfnet.data.images import read_image
from calfnet.data.stills import files_in, inspect_stills, is_still
from calfnet.errors import CalfnetError
from calfnet.evaluation.predictor import Predictor, detect
from calfnet.progress import progress
from calfnet.spreadsheets import write_csv

# All that is written into the folder.
OUTPUTS = IMAGES, PICTURES, TABLE, CLASSES = "images", "pictures", "boxes.csv", "classes.txt"


class Found(NamedTuple):
    """One box, in the pixels of the upright image."""

    name: str
    confidence: float
    left: float
    top: float
    right: float
    bottom: float


class Still(NamedTuple):
    source: Path
    picture: Path
    labels: Path
    boxes: list[Found]


def find_stills(paths: Iterable[Path]) -> tuple[list[Path], list[str]]:
    """The images that `paths` name or hold, and a sentence about each that cannot be used."""
    files = files_in(paths, *IMAGE_SUFFIXES)
    usable, problems = inspect_stills(filter(is_still, files))
    videos = (file for file in files if not is_still(file))
    problems += [f"{file} is no still image (video goes to `calfnet monitor`)" for file in videos]
    if not usable:
        kinds = f"found no image ({', '.join(IMAGE_SUFFIXES)})"
        raise CalfnetError(f"{problems[0] if problems else kinds}.")
    return list(usable), problems


def predict_stills(
    predictor: Predictor, images: Sequence[Path], out: Path, confidence: float
) -> list[Still]:
    """Fill `out`, in the place of any earlier run's `OUTPUTS`."""
    for folder in (out / IMAGES, out / PICTURES):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    (out / PICTURES / IGNORE_FILE).touch()
    (out / CLASSES).write_text("".join(f"{name}\n" for name in predictor.classes), "utf-8")
    stills = [
        _predict(predictor, image, out, name, confidence)
        for image, name in progress(zip(images, _names(images), strict=True), "boxes", len(images))
    ]
    rows = ((normal(str(still.source)), *box) for still in stills for box in still.boxes)
    write_csv(out / TABLE, [("image", *Found._fields), *rows])
    return stills


def _names(images: Sequence[Path]) -> list[Path]:
    """Each image's path below the folder that they share, with a stem that no other has there."""
    root, taken, names = os.path.commonpath([image.parent for image in images]), Counter[str](), []
    for image in images:
        name = Path(normal(str(image.relative_to(root))))
        while taken[key := str(name.with_suffix("")).casefold()]:
            taken[key] += 1
            name = name.with_stem(f"{name.stem}-{taken[key]}")
        taken[key] += 1
        names.append(name)
    return names


def _predict(predictor: Predictor, image: Path, out: Path, name: Path, confidence: float) -> Still:
    pixels = read_image(image)
    (rows,) = detect(predictor, [pixels], confidence)
    # As in the labels, a box has only its likeliest class, and lies inside the image.
    corners = rows[:, :4].round()
    first = np.sort(np.unique(corners, axis=0, return_index=True)[1])
    rows = rows[first[(corners[first, :2] < corners[first, 2:]).all(1)]]
    copy, picture = out / IMAGES / name, (out / PICTURES / name).with_suffix(".jpg")
    for file in (copy, picture):
        file.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(image, copy)
    write_proposals(copy, pixels.shape, rows, predictor.classes)
    picture.write_bytes(cv2.imencode(".jpg", _drawn(pixels, rows, predictor.classes))[1].data)
    boxes = [
        Found(predictor.classes[int(label)], round(score, 3), *(round(side, 1) for side in box))
        for *box, score, label in rows.tolist()
    ]
    return Still(image, picture, copy.with_suffix(".xml"), boxes)


def _drawn(pixels: np.ndarray, rows: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """As BGR. OpenCV's own font has accents and Chinese."""
    canvas, font = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), cv2.FontFace("uni")
    size = max(12, max(canvas.shape) // 70)
    for *box, score, label in rows[::-1].tolist():
        left, top, right, bottom = map(round, box)
        colour = tuple(bytes.fromhex(COLOURS[int(label) % len(COLOURS)][1:]))[::-1]
        cv2.rectangle(canvas, (left, top), (right, bottom), colour, size // 6)
        text, corner = f"{classes[int(label)]} {score:.2f}", (left, max(size, top - size // 3))
        x, y, width, height = cv2.getTextSize(canvas.shape[1::-1], text, corner, font, size)
        cv2.rectangle(canvas, (x, y), (x + width, y + height), colour, cv2.FILLED)
        cv2.putText(canvas, text, corner, (0, 0, 0), font, size)
    return canvas

"""A model's boxes as Pascal VOC files, which LabelImg and CVAT open for correction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lxml import etree
from lxml.builder import E

from calfnet.data.formats.voc import MODEL_LABELLED
from calfnet.data.images import read_image
from calfnet.files import replacing


@dataclass(frozen=True)
class Proposer:
    classes: Sequence[str]
    detect: Callable[[np.ndarray], np.ndarray]
    """An RGB image to rows of left, top, right, bottom, confidence and class."""


def write_proposals(image: Path, proposer: Proposer) -> None:
    """Write the XML beside `image`, unless labels are there: they may have been corrected."""
    if image.with_suffix(".xml").exists() or image.with_suffix(".txt").exists():
        return
    pixels = read_image(image)
    height, width, depth = map(str, pixels.shape)
    root = E.annotation(
        E.folder(image.parent.name),
        E.filename(image.name),
        E.source(E.database("calfnet"), E.annotation(MODEL_LABELLED)),
        E.size(E.width(width), E.height(height), E.depth(depth)),
        E.segmented("0"),
    )
    # A box that scores for several classes is proposed once, as the likeliest.
    rows = sorted(proposer.detect(pixels).tolist(), key=lambda row: row[4])
    labels = {tuple(map(round, row[:4])): int(row[5]) for row in rows}
    for (left, top, right, bottom), label in labels.items():
        if left < right and top < bottom:
            box = E.bndbox(
                E.xmin(str(left)), E.ymin(str(top)), E.xmax(str(right)), E.ymax(str(bottom))
            )
            root.append(
                E.object(E.name(proposer.classes[label]), E.truncated("0"), E.difficult("0"), box)
            )
    with replacing(image.with_suffix(".xml")) as draft:
        draft.write_bytes(etree.tostring(root, encoding="utf-8", pretty_print=True))

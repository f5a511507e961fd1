"""A model's boxes as Pascal VOC files, which LabelImg and CVAT open for correction."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from lxml import etree
from lxml.builder import E

from calfnet.data.formats.voc import MODEL_LABELLED
from calfnet.files import replacing


def label_files(image: Path) -> list[Path]:
    """Those beside it. They may have been corrected, so no proposal should replace them."""
    return list(filter(Path.exists, map(image.with_suffix, (".xml", ".txt", ".json"))))


def write_proposals(
    image: Path, shape: Sequence[int], found: np.ndarray, classes: Sequence[str]
) -> None:
    """Write the XML beside `image`. `found` has rows of four sides, confidence and class."""
    height, width, depth = map(str, shape)
    root = E.annotation(
        E.folder(image.parent.name),
        E.filename(image.name),
        E.source(E.database("calfnet"), E.annotation(MODEL_LABELLED)),
        E.size(E.width(width), E.height(height), E.depth(depth)),
        E.segmented("0"),
    )
    # A box that scores for several classes is proposed once, as the likeliest.
    rows = sorted(found.tolist(), key=lambda row: row[4])
    labels = {tuple(map(round, row[:4])): int(row[5]) for row in rows}
    for (left, top, right, bottom), label in labels.items():
        if left < right and top < bottom:
            box = E.bndbox(
                E.xmin(str(left)), E.ymin(str(top)), E.xmax(str(right)), E.ymax(str(bottom))
            )
            root.append(E.object(E.name(classes[label]), E.truncated("0"), E.difficult("0"), box))
    with replacing(image.with_suffix(".xml")) as draft:
        draft.write_bytes(etree.tostring(root, encoding="utf-8", pretty_print=True))

"""Pascal VOC: one XML file for each image, as LabelImg, roLabelImg, CVAT and Roboflow write it.

The XML of MIT's LabelMe, which CVAT also exports, differs only in having polygons for boxes.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from lxml import etree

from calfnet.data.formats import lists
from calfnet.data.formats.export import Annotations, Entry, stated_size
from calfnet.data.formats.folder import Folder, normal, with_suffix
from calfnet.data.formats.shapes import enclose, turned_corners
from calfnet.progress import progress

MODEL_LABELLED = "model-labelled"


def label_files(folder: Folder) -> list[Path]:
    """XML files whose root is <annotation>, and damaged ones that have an image's name."""
    roots = ((file, folder.xml_root(file)) for file in with_suffix(folder.files, ".xml"))
    return [
        f
        for f, root in roots
        if root == "annotation" or (not root and folder.find_image(f.stem, f))
    ]


def read(folder: Folder, files: Sequence[Path]) -> Annotations:
    export = Annotations(folder)
    splits = lists.listed_splits(export)
    # <filename> goes stale when files are renamed, so the file's own name finds the image.
    pairs = export.pair(folder.images, files, splits)
    for image, file in progress(pairs.items(), "Reading labels"):
        entry = export.entry(image, file, splits.get(image))
        try:
            _read_objects(export, entry, folder.read_xml(file))
        except etree.XMLSyntaxError as error:
            export.error(entry, "unreadable labels", f"not valid XML: {error.msg}", error.lineno)
    lists.name_classes(export)
    return export


def _read_objects(export: Annotations, entry: Entry, root: etree._Element) -> None:
    if root.tag != "annotation":
        export.error(entry, "unreadable labels", f"starts with <{root.tag}>, not <annotation>")
    if root.findtext("source/annotation") == MODEL_LABELLED:
        entry.model_labelled = True
        message = "model-labelled, and not saved by a labelling tool since, so it only trains"
        export.note(entry, MODEL_LABELLED, message)
    entry.stated_size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
    for item in root.iterfind("object"):
        if item.findtext("deleted", "").strip() == "1":
            continue
        try:
            shape = enclose(normal(item.findtext("name", "")), _outline(item), item.sourceline)
        except ValueError as error:
            message = f"<bndbox> needs numbers for xmin, ymin, xmax and ymax: {error}"
            export.error(entry, "bad row", message, item.sourceline)
        else:
            entry.shapes.append(shape)


def _outline(item: etree._Element) -> list[float]:
    def numbers(parent: str, *tags: str) -> list[float]:
        return [float(item.findtext(f"{parent}/{tag}", "")) for tag in tags]

    if item.find("robndbox") is not None:
        x, y, width, height, radians = numbers("robndbox", "cx", "cy", "w", "h", "angle")
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return turned_corners(*corners, math.degrees(radians))
    if item.find("bndbox") is None and item.find("polygon/pt") is not None:
        points = [
            float(pt.findtext(axis, "")) for pt in item.iterfind("polygon/pt") for axis in "xy"
        ]
        left, top, right, bottom = enclose("", points, None)[1:5]
    else:
        left, top, right, bottom = numbers("bndbox", "xmin", "ymin", "xmax", "ymax")
    # CVAT writes a box as it was before it was turned, and the angle as an attribute.
    degrees = item.findtext("attributes/attribute[name='rotation']/value")
    if listed := re.search(r"(?:^|,)\s*rotation=([^,]+)", item.findtext("attributes", "")):
        degrees = listed[1]
    return turned_corners(left, top, right, bottom, float(degrees or 0))

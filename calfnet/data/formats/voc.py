"""Pascal VOC: one XML file for each image, as LabelImg and Roboflow write it."""

import re
from pathlib import Path

from lxml import etree

from calfnet.data.formats import lists
from calfnet.data.formats.export import Entry, Export, Shape, stated_size
from calfnet.data.formats.folder import Folder, normal, with_suffix
from calfnet.progress import progress


def label_files(folder: Folder) -> list[Path]:
    """XML files whose root is <annotation>, and damaged ones that have an image's name."""
    return [
        file
        for file in with_suffix(folder.files, ".xml")
        if (
            (root := re.search(rb"<(annotations?)[\s>/]", folder.read_bytes(file)))
            and root[1] == b"annotation"
        )
        or (not root and folder.find_image(file.stem, file))
    ]


def read(folder: Folder) -> Export:
    export = Export(folder)
    splits = lists.listed_splits(export)
    # <filename> goes stale when files are renamed, so the file's own name finds the image.
    pairs = export.pair(folder.images, label_files(folder))
    for entry in export.unlabelled:
        entry.split = splits.get(entry.image, entry.split)
    for image, file in progress(pairs.items(), "Reading labels"):
        entry = export.entry(image, file, splits.get(image))
        try:
            _read_objects(export, entry, folder.read_xml(file))
        except etree.XMLSyntaxError as error:
            export.error(entry, "unreadable labels", f"not valid XML: {error.msg}", error.lineno)
    export.classes = sorted({shape.name for entry in export.entries for shape in entry.shapes})
    return export


def _read_objects(export: Export, entry: Entry, root: etree._Element) -> None:
    if root.tag != "annotation":
        export.error(entry, "unreadable labels", f"starts with <{root.tag}>, not <annotation>")
    entry.stated_size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
    for item in root.iterfind("object"):
        name = normal(item.findtext("name", ""))
        texts = [item.findtext(f"bndbox/{side}", "") for side in ("xmin", "ymin", "xmax", "ymax")]
        try:
            left, top, right, bottom = map(float, texts)
        except ValueError:
            message = f"<bndbox> needs numbers for xmin, ymin, xmax and ymax, not {texts}"
            export.error(entry, "bad row", message, item.sourceline)
        else:
            entry.shapes.append(Shape(name, left, top, right, bottom, item.sourceline))

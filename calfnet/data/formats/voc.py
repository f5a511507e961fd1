"""Pascal VOC: one XML file for each image, as LabelImg and Roboflow write it."""

from collections.abc import Sequence
from pathlib import Path

from lxml import etree

from calfnet.data.formats import lists
from calfnet.data.formats.export import Entry, Export, Shape, stated_size
from calfnet.data.formats.folder import Folder, normal, with_suffix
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


def read(folder: Folder, files: Sequence[Path]) -> Export:
    export = Export(folder)
    splits = lists.listed_splits(export)
    # <filename> goes stale when files are renamed, so the file's own name finds the image.
    pairs = export.pair(folder.images, files, splits)
    for image, file in progress(pairs.items(), "Reading labels"):
        entry = export.entry(image, file, splits.get(image))
        try:
            _read_objects(export, entry, folder.read_xml(file))
        except etree.XMLSyntaxError as error:
            export.error(entry, "unreadable labels", f"not valid XML: {error.msg}", error.lineno)
    _name_classes(export)
    return export


def _name_classes(export: Export) -> None:
    """In the order of a list of classes, if there is one, else of the alphabet."""
    folder = export.folder
    listed = [line for file in lists.class_lists(folder) for _, line in folder.read_lines(file)]
    first_use = {
        shape.name: (e, shape.line) for e in reversed(export.entries) for shape in e.shapes
    }
    unlisted = sorted(first_use.keys() - set(listed))
    export.classes = [name for name in listed if name in first_use] + unlisted
    for name in unlisted if listed else []:
        entry, line = first_use[name]
        export.note(entry, "unlisted class", f"class {name!r} is not in the list of classes", line)


def _read_objects(export: Export, entry: Entry, root: etree._Element) -> None:
    if root.tag != "annotation":
        export.error(entry, "unreadable labels", f"starts with <{root.tag}>, not <annotation>")
    if root.findtext("source/annotation") == MODEL_LABELLED:
        export.note(
            entry, MODEL_LABELLED, "model-labelled, and not saved by a labelling tool since"
        )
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

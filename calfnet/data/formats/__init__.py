"""Readers for the exports of labelling tools. A new format is one module and one row below."""

from pathlib import Path

from calfnet.data.archives import unpack
from calfnet.data.formats import coco, cvat, data_yaml, labelme, via, via2, voc, yolo
from calfnet.data.formats.export import Annotations
from calfnet.data.formats.folder import ROLE_FOLDERS, Folder, with_suffix
from calfnet.errors import CalfnetError

# Each has `label_files(folder)`, the files in its format, and `read(folder, files)`.
READERS = {
    "yolo": yolo,
    "voc": voc,
    "coco": coco,
    "cvat": cvat,
    "via": via,
    "via2": via2,
    "labelme": labelme,
}
ONE_FILE_FORMATS = ("coco", "cvat", "via", "via2")
SUPPORTED = "calfnet reads YOLO, Pascal VOC, COCO, CVAT XML, VIA and LabelMe"


def read_export(source: Path, label_format: str | None = None, prefix: str = "") -> Annotations:
    """The labels in a folder, a zip, a data.yaml or one COCO, CVAT or VIA file.

    Messages put `prefix` before file names.
    """
    if not source.exists():
        raise CalfnetError(f"{source} does not exist.")
    source, suffix = source.absolute(), source.suffix.lower()
    alone = Folder(source.parent, prefix, [source])
    if source.is_dir() or suffix == ".zip":
        folder = Folder(source if source.is_dir() else unpack(source), prefix)
        label_format, files = _recognise(folder, source, label_format)
        export = READERS[label_format].read(folder, files)
    elif suffix in (".yaml", ".yml"):
        export = yolo.read_settings(Folder(source.parent, prefix), source)
    elif whole := [name for name in ONE_FILE_FORMATS if READERS[name].label_files(alone)]:
        root = source.parents[source.parent.name.lower() in ROLE_FOLDERS]
        export = READERS[whole[0]].read(Folder(root, prefix), [source])
        export.unlabelled.clear()  # The file is the whole dataset, whatever lies beside it.
    else:
        raise CalfnetError(
            f"{source} is not a folder, a zip, a data.yaml or one COCO, CVAT or VIA file. "
            "Name the folder that holds the images and their labels."
        )
    export.finish()
    return export


def _recognise(folder: Folder, source: Path, label_format: str | None) -> tuple[str, list[Path]]:
    settings = data_yaml.settings_files(folder)
    if label_format in (None, "yolo") and any(file.parent == folder.root for file in settings):
        return "yolo", []
    names = [label_format] if label_format else READERS
    found = {name: files for name in names if (files := READERS[name].label_files(folder))}
    if len(found) > 1:
        examples = ", ".join(f"{name} ({folder.name(files[0])})" for name, files in found.items())
        raise CalfnetError(
            f"{source} holds labels in several formats: {examples}. Name the folder of one, "
            "or choose with `calfnet data import --format`."
        )
    if found:
        return found.popitem()
    if settings and not label_format:
        return "yolo", []
    if any(f.name.startswith("ava_") for f in with_suffix(folder.files, ".pbtxt", ".csv")):
        raise CalfnetError(f"{source} is in the AVA format, which is not supported. {SUPPORTED}.")
    labels = f"{label_format} labels" if label_format else "labels"
    raise CalfnetError(f"{source} has {len(folder.images)} images and no {labels}. {SUPPORTED}.")

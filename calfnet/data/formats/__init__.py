"""Readers for the exports of labelling tools. A new format is one module and one row below."""

from pathlib import Path

from calfnet.data.archives import unpack
from calfnet.data.formats import voc, yolo
from calfnet.data.formats.export import Export
from calfnet.data.formats.folder import Folder, with_suffix
from calfnet.errors import CalfnetError

# Each has `label_files(folder)`, the files in its format, and `read(folder)`.
READERS = {"yolo": yolo, "voc": voc}
SUPPORTED = "calfnet reads YOLO, Pascal VOC, COCO, CVAT XML and VIA CSV"


def read_export(source: Path, label_format: str | None = None, prefix: str = "") -> Export:
    """The labels in a folder, a zip or a data.yaml. Messages put `prefix` before file names."""
    if not source.exists():
        raise CalfnetError(f"{source} does not exist.")
    source = source.absolute()
    if source.is_dir():
        folder = Folder(source, prefix)
    elif source.suffix.lower() == ".zip":
        folder = Folder(unpack(source), prefix)
    elif source.suffix.lower() in (".yaml", ".yml"):
        return yolo.read_settings(Folder(source.parent, prefix), source)
    else:
        raise CalfnetError(
            f"{source} is not a folder, a zip or a data.yaml. "
            "Name the folder that holds the images and their labels."
        )
    return READERS[label_format or _recognise(folder, source)].read(folder)


def _recognise(folder: Folder, source: Path) -> str:
    settings = yolo.settings_files(folder)
    if any(file.parent == folder.root for file in settings):
        return "yolo"
    found = {name: files[0] for name in READERS if (files := READERS[name].label_files(folder))}
    if len(found) > 1:
        examples = ", ".join(f"{name} ({folder.name(file)})" for name, file in found.items())
        raise CalfnetError(
            f"{source} holds labels in several formats: {examples}. Name the folder of one, "
            "or choose with `calfnet data import --format`."
        )
    if found or settings:
        return next(iter(found), "yolo")
    if any(f.name.startswith("ava_") for f in with_suffix(folder.files, ".pbtxt", ".csv")):
        raise CalfnetError(f"{source} is in the AVA format, which is not supported. {SUPPORTED}.")
    raise CalfnetError(f"{source} has {len(folder.images)} images and no labels. {SUPPORTED}.")

"""The files of an export: listing them, reading them and matching labels to images."""

import csv
import io
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any

from lxml import etree

from calfnet.data.dataset import Split
from calfnet.errors import CalfnetError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff")
MAX_LABEL_BYTES = 500_000_000
IGNORE_FILE = ".calfnetignore"
"""A folder that holds this file is no part of the dataset around it."""
# Folders that say what kind of file they hold, and nothing about which image it is.
ROLE_FOLDERS = {"images", "image", "img", "imgs", "jpegimages", "labels", "label", "annotations"}
SPLIT_WORDS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def normal(text: str) -> str:
    """One spelling for a name: macOS stores accents apart from their letters, others do not."""
    text = text.encode(errors="replace").decode().replace("\N{NO-BREAK SPACE}", " ")
    return unicodedata.normalize("NFC", text).strip()


def split_named(word: str) -> Split | None:
    """The split that a folder or list is named after: `valid`, `train2017`, `obj_val_data`."""
    word = word.lower().removeprefix("obj_").removesuffix("_data")
    return SPLIT_WORDS.get(word.rstrip("0123456789"))


def split_above(name: str) -> Split | None:
    """The split that a folder in a name such as `images/val/1.jpg` is named after."""
    return next(filter(None, map(split_named, reversed(name.split("/")[:-1]))), None)


def split_in_name(file: Path) -> Split | None:
    """The split of a label file such as `instances_train.json`."""
    return next(filter(None, map(split_named, reversed(re.split(r"[\W_]", file.stem)))), None)


def list_files(folder: Path) -> list[Path]:
    """Every file below `folder`, without hidden files and what macOS adds to archives."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_unreadable):
        here = Path(parent)
        if (real := here.resolve()) in seen or (IGNORE_FILE in names and here != folder):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(n for n in folders if n[0] != "." and n not in ("__MACOSX", "@eaDir"))
        files += [here / name for name in sorted(names) if name[0] != "."]
    return files


def _unreadable(error: OSError) -> None:
    raise CalfnetError(f"{error.filename} cannot be read: {error.strerror}.")


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def _common_length(first: Sequence[str], second: Sequence[str]) -> int:
    return len(list(takewhile(bool, map(str.__eq__, first, second))))


class Folder:
    """The files below `root`. Messages name them relative to it, after `prefix`."""

    def __init__(self, root: Path, prefix: str = "", files: list[Path] | None = None) -> None:
        self.root = root
        self.prefix = prefix
        self._files = files
        self._start = f"{root}{os.sep}"

    @cached_property
    def files(self) -> list[Path]:
        return list_files(self.root) if self._files is None else self._files

    @cached_property
    def images(self) -> list[Path]:
        return with_suffix(self.files, *IMAGE_SUFFIXES)

    def name(self, file: Path) -> str:
        return self.prefix + "/".join(self._parts(file))

    def split_of(self, file: Path) -> Split | None:
        """The split that a folder above `file` is named after."""
        return split_above(self.name(file))

    def _parts(self, file: Path) -> list[str]:
        text = str(file)
        inside = text.startswith(self._start) and ".." not in text  # relpath is slow.
        relative = text[len(self._start) :] if inside else os.path.relpath(file, self.root)
        return normal(relative).replace(os.sep, "/").split("/")

    def read_bytes(self, file: Path) -> bytes:
        try:
            if (size := file.stat().st_size) > MAX_LABEL_BYTES:
                raise CalfnetError(
                    f"{self.name(file)} is {size / 1e6:,.0f} MB; the limit for a label file is "
                    f"{MAX_LABEL_BYTES / 1e6:.0f} MB. Annotations the labels in parts."
                )
            return file.read_bytes()
        except OSError as error:
            raise CalfnetError(f"{self.name(file)} cannot be read: {error.strerror}.") from error

    def read_plain(self, file: Path) -> bytes:
        """Bytes to recognise a format by. UTF-16 must be recognised too, to be refused by name."""
        return self.read_bytes(file).replace(b"\0", b"")

    def marked(self, marks: re.Pattern[bytes], *suffixes: str) -> list[Path]:
        """The files with one of these suffixes in which `marks` is found."""
        return [f for f in with_suffix(self.files, *suffixes) if marks.search(self.read_plain(f))]

    def xml_root(self, file: Path) -> str | None:
        """`annotation` for Pascal VOC and `annotations` for CVAT, even in a damaged file."""
        found = re.search(rb"<(annotations?)[\s>/]", self.read_plain(file))
        return found[1].decode() if found else None

    def read_text(self, file: Path) -> str:
        try:
            text = self.read_bytes(file).decode("utf-8-sig")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise CalfnetError(f"{self.name(file)} is not UTF-8 text. Save it again as UTF-8.")
        return text

    def read_lines(self, file: Path) -> list[tuple[int, str]]:
        """The lines that are not blank, each after its number."""
        lines = enumerate(map(normal, self.read_text(file).splitlines()), 1)
        return [(number, line) for number, line in lines if line]

    def read_table(self, file: Path, heads: Callable[[str], bool]) -> list[tuple[int, list[str]]]:
        """A CSV's filled rows, each after its line, from the first with a cell that `heads` it.

        Spreadsheets differ in their delimiter. The one that gives such a header is taken.
        """
        text, fault = self.read_text(file), None
        for delimiter in ",;\t|":
            lines = io.StringIO(text, newline="")
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            try:
                rows = [(reader.line_num, list(map(normal, cells))) for cells in reader]
            except csv.Error as error:
                fault = CalfnetError(f"{self.name(file)} line {reader.line_num}: {error}.")
                continue
            for position, (_, cells) in enumerate(rows):
                if sum(map(bool, cells)) > 1 and any(map(heads, cells)):
                    return [row for row in rows[position:] if any(row[1])]
        if fault:
            raise fault
        return []

    def read_json(self, file: Path) -> Any:
        try:
            return json.loads(self.read_text(file))
        except (ValueError, RecursionError) as error:
            raise CalfnetError(f"{self.name(file)} is not valid JSON: {error}.") from error

    def read_xml(self, file: Path) -> etree._Element:
        """Raises `etree.XMLSyntaxError`. Entities stay unexpanded."""
        parser = etree.XMLParser(resolve_entities=False, remove_comments=True)
        return etree.fromstring(self.read_bytes(file).lstrip(), parser)

    def pair(self, images: Iterable[Path], labels: Iterable[Path]) -> dict[Path, Path]:
        """Each image's label file: the one in the matching folder, else its only namesake."""
        pairs: dict[Path, Path] = {}
        images, labels = list(images), list(labels)
        for key in (
            lambda file: file.with_suffix(""),
            self._place,
            lambda file: self._place(file)[-1],
        ):
            namesakes: dict[object, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
            for side, files in enumerate((images, labels)):
                for file in files:
                    namesakes[key(file)][side].append(file)
            images, labels = [], []
            for some_images, some_labels in namesakes.values():
                if len(some_images) == len(some_labels) == 1:
                    pairs[some_images[0]] = some_labels[0]
                else:
                    images += some_images
                    labels += some_labels
            if not (images and labels):
                break
        return pairs

    def _place(self, file: Path) -> tuple[str, ...]:
        *folders, name = (part.casefold() for part in self._parts(file))
        return (*(part for part in folders if part not in ROLE_FOLDERS), name.rpartition(".")[0])

    def named(self, written: str) -> list[Path]:
        """The images, in any folder, that have the name at the end of `written`."""
        return self._by_name.get(PureWindowsPath(normal(written).casefold()).name, [])

    def find_image(self, written: str, near: Path, split: Split | None = None) -> Path | None:
        """The image that the label file `near` calls `written`, if just one fits best.

        Tools write the path of the machine they ran on, so its end counts and its start does not.
        """
        parts, namesakes = PureWindowsPath(normal(written).casefold()).parts, self.named(written)
        if len(namesakes) < 2:
            return namesakes[0] if namesakes else None
        if len(namesakes) > 8:  # Every video has a frame 1; ranking them all would be quadratic.
            for image in (base / written for base in (near.parent, near.parent / "images")):
                if found := self._by_name.get(str(image)):
                    return found[0]
            namesakes = self._by_name.get("/".join(parts[-2:]), namesakes)
            if len(namesakes) == 1:
                return namesakes[0]

        def fit(image: Path) -> tuple[int, bool, int]:
            own = [part.casefold() for part in self._parts(image)[:-1]]
            return (
                _common_length(own[::-1], parts[-2::-1]),
                self.split_of(image) == split,
                _common_length(image.parts, near.parts),
            )

        *_, (runner_up, _), (best, image) = sorted((fit(image), image) for image in namesakes)
        return image if best > runner_up else None

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """Images by name, by folder and name, and by path. Lists may leave the extension out."""
        index = defaultdict(list)
        for image in self.images:
            for name in (image.name, image.stem, f"{image.parent.name}/{image.name}"):
                index[normal(name).casefold()].append(image)
            for path in (image, image.with_suffix("")):
                index[str(path)].append(image)
        return index

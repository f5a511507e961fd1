"""Labels as a tool wrote them, before any image has been opened."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from calfnet.data.checks.problems import Problem
from calfnet.data.dataset import SPLITS, Split
from calfnet.data.formats.folder import Folder
from calfnet.data.formats.shapes import Shape, join_parts
from calfnet.errors import CalfnetError

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
"""What a reader meets in JSON of another structure than it expects."""


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """The image size that a label file gives, if it gives one."""
    try:
        return round(float(width)), round(float(height))
    except (TypeError, ValueError, OverflowError):
        return None


@dataclass(kw_only=True, slots=True)
class Entry:
    """One image and what the labels say of it."""

    image: Path
    name: str
    label_file: str
    shapes: list[Shape] = field(default_factory=list)
    relative: bool = False
    """Whether coordinates are shares of the image's size, rather than pixels."""
    stated_size: tuple[int, int] | None = None
    split: Split | None = None
    supplied_split: Split | None = None
    recording: str | None = None
    lighting: str | None = None
    occlusion: str | None = None
    camera: str = ""
    model_labelled: bool = False
    faulty: bool = False


@dataclass
class Annotations:
    """What a reader found in one folder."""

    folder: Folder
    classes: list[str] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    unlabelled: list[Entry] = field(default_factory=list)
    """Images that no label file mentions: perhaps an empty pen, perhaps forgotten."""
    problems: list[Problem] = field(default_factory=list)
    listed: dict[Split, set[Path]] = field(default_factory=lambda: {s: set() for s in SPLITS})
    """The images that the source gives each split. One image may be in several."""

    def entry(self, image: Path, label_file: Path, split: Split | None = None) -> Entry:
        """Add an image, in `split` or else the split that its folder is named after."""
        name = self.folder.name
        split = split or self.folder.split_of(image)
        entry = Entry(image=image, name=name(image), label_file=name(label_file), split=split)
        self.entries.append(entry)
        return entry

    def named_entry(
        self, written: str, label_file: Path, line: int | None, split: Split | None
    ) -> Entry:
        """Add the image that a label file names. A missing one is an error."""
        # Label Studio writes addresses, such as /data/local-files/?d=pen%201.jpg.
        spellings = (written, unquote(written.rpartition("?d=")[2]))
        found = (self.folder.find_image(name, label_file, split) for name in spellings)
        image = next(filter(None, found), None)
        entry = self.entry(image or self.folder.root / written, label_file, split)
        if image is None:
            message = f"labels {written!r}, but the folder has no one image of that name"
            self.error(entry, "missing image", message, line)
        return entry

    def pair(
        self, images: Sequence[Path], label_files: Sequence[Path], splits: Mapping[Path, Split]
    ) -> dict[Path, Path]:
        """Match one label file to each image, and record what is left over on either side."""
        pairs = self.folder.pair(images, label_files)
        self._add_unlabelled((image for image in images if image not in pairs), splits)
        for file in sorted(set(label_files) - set(pairs.values())):
            self.file_error(file, "missing image", "no one image has this label file's name")
        return pairs

    def _add_unlabelled(self, images: Iterable[Path], splits: Mapping[Path, Split]) -> None:
        for image in images:
            name, split = self.folder.name(image), splits.get(image, self.folder.split_of(image))
            self.unlabelled.append(Entry(image=image, name=name, label_file=name, split=split))

    def add_unmentioned(self) -> None:
        mentioned = {entry.image for entry in self.entries}
        self._add_unlabelled((i for i in self.folder.images if i not in mentioned), {})

    def finish(self) -> None:
        """Keep one entry for an image that several files describe alike, and one box an object."""
        kept: dict[Path, Entry] = {}
        for entry in self.entries:
            entry.shapes = join_parts(entry.shapes)
            if entry.split:
                self.listed[entry.split].add(entry.image)
            if (first := kept.setdefault(entry.image, entry)) is entry:
                continue
            if sorted(s[:5] for s in first.shapes) != sorted(s[:5] for s in entry.shapes):
                message = f"{entry.name} is labelled again, and differently, in {entry.label_file}"
                self.error(first, "labelled twice", message)
            elif entry.split and first.split not in (None, entry.split):
                message = f"{entry.name} is in both {first.split} and {entry.split}"
                self.note(first, "listed twice", f"{message}, and is kept for the later one")
            first.split = max(
                filter(None, (first.split, entry.split)), key=SPLITS.index, default=None
            )
            first.faulty |= entry.faulty
        self.entries = list(kept.values())
        if self.listed["val"] or self.listed["test"]:  # Tools without splits call everything train.
            for entry in self.entries + self.unlabelled:
                is_trained_on = entry.image in self.listed["train"]
                entry.supplied_split = "train" if is_trained_on else entry.split

    def error(self, entry: Entry, kind: str, message: str, line: int | None = None) -> None:
        entry.faulty = True
        self.problems.append(Problem("error", kind, message, entry.label_file, line, entry.name))

    def unreadable(self, entry: Entry, error: CalfnetError) -> None:
        """An image's own label file could not be read."""
        reason = str(error).removeprefix(entry.label_file).strip(" .")
        self.error(entry, "unreadable labels", reason)

    def note(self, entry: Entry, kind: str, message: str, line: int | None = None) -> None:
        self.problems.append(Problem("note", kind, message, entry.label_file, line, entry.name))

    def file_error(self, file: Path, kind: str, message: str, line: int | None = None) -> None:
        self.problems.append(Problem("error", kind, message, self.folder.name(file), line))

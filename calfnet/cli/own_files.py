"""Which files a command wrote itself, and so may replace.

CALFNET_HOME/outputs records what each command left at each destination. A file that has no record,
because it was copied here or an earlier release wrote it, is known by its content.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from calfnet.environment import home
from calfnet.files import replacing

WEIGHTS = rb'(?s)\A.{8}\{"__metadata__":\{[^}]*"calfnet":'
PAGE = rb"(?s)\A<!doctype html>.{,500}default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# What each command's output holds near its start or its end.
MARKS = {
    "train": WEIGHTS,
    "prune": WEIGHTS,
    "eval": PAGE,
    "report": PAGE,
    "export": rb"calfnet_format",
    "compare": rb"\A(\| model \| seeds \| |\xef\xbb\xbfmodel,seeds,)|Software\0calfnet compare",
    "score": rb"\A(\xef\xbb\xbf)?camera,outcome,",
}
SEARCHED_BYTES = 1 << 20


def foreign_file(out: Path, command: str, inputs: Sequence[Path]) -> Path | None:
    """A file at or below `out` that has content, and that `command` did not write."""
    record = _record_file(out, command)
    recorded = json.loads(record.read_bytes()) if record.exists() else {}
    for file, name, stamp in _stamps(out):
        if stamp[0] and recorded.get(name) != stamp and not _recognised(file, command, inputs):
            return file
    return None


def remember(out: Path, command: str) -> None:
    """Record all that is at or below `out` as the output of `command`."""
    with suppress(OSError):  # The work is done, and a full or read-only home must not fail it.
        if stamps := {name: stamp for _, name, stamp in _stamps(out)}:
            with replacing(_record_file(out, command)) as draft:
                draft.write_text(json.dumps(stamps))


def _record_file(out: Path, command: str) -> Path:
    key = hashlib.sha256(os.fsencode(f"{command} {out.resolve()}")).hexdigest()[:16]
    return home() / "outputs" / f"{key}.json"


def _stamps(out: Path) -> Iterator[tuple[Path, str, list[int]]]:
    """Each file, its name within `out`, and its size and time of change."""
    for file in out.rglob("[!.]*") if out.is_dir() else [out]:
        if file.is_file():
            status = file.stat()
            yield file, str(file.relative_to(out)), [status.st_size, status.st_mtime_ns]


def _recognised(file: Path, command: str, inputs: Sequence[Path]) -> bool:
    if command in ("check", "explain"):
        return _is_own_picture(file, command, inputs)
    # TensorRT's, OpenVINO's and NCNN's files are described in a YAML file beside them.
    if file.suffix == ".engine":
        file = file.with_name(f"{file.name}.yaml")
    elif file.name in ("model.xml", "model.bin", "model.ncnn.param", "model.ncnn.bin"):
        file = file.with_name("metadata.yaml")
    if command not in MARKS or not file.is_file():
        return False
    with file.open("rb") as opened:
        start = opened.read(SEARCHED_BYTES)
        opened.seek(max(len(start), file.stat().st_size - SEARCHED_BYTES))
        return bool(re.search(MARKS[command], start + opened.read()))


def _is_own_picture(file: Path, command: str, inputs: Sequence[Path]) -> bool:
    """A contact sheet is a grid of tiles. `explain` repeats its image, once for each model."""
    from calfnet.data.checks.contact_sheet import CAPTION, TILE_HEIGHT, TILE_WIDTH
    from calfnet.data.inspection import inspect

    if isinstance(picture := inspect(file), str):
        return False
    if command == "check":
        return not (picture.width % TILE_WIDTH or picture.height % (TILE_HEIGHT + CAPTION))
    images = [image for image in map(inspect, inputs) if not isinstance(image, str)]
    # A picture of the image's own size may as well be another frame of the same camera.
    return file.name == "explained.png" or any(
        picture.height == image.height
        and picture.width > image.width
        and picture.width % image.width == 0
        for image in images
    )

"""From the shapes in a label file to boxes in pixels of the upright image."""

import math
from collections.abc import Mapping

from calfnet.data.dataset import Box
from calfnet.data.formats.export import Annotations, Entry
from calfnet.data.inspection import Inspection

MAX_BOXES = 2000
# EXIF orientations that swap the axes: whether x, and whether y, then runs backwards.
FLIPS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


def place_boxes(
    export: Annotations, entry: Entry, image: Inspection, labels: Mapping[str, int]
) -> tuple[Box, ...]:
    """The entry's boxes, less those of classes that `labels` lacks. Problems go to `export`."""
    if len(entry.shapes) > MAX_BOXES:
        message = f"{len(entry.shapes):,} boxes on {entry.name}; the limit is {MAX_BOXES:,}"
        export.error(entry, "too many boxes", message)
        return ()
    width, height = image.width, image.height
    (frame_width, frame_height), turned = _frame(export, entry, image)
    boxes: dict[Box, None] = {}
    for shape in entry.shapes:
        name, left, top, right, bottom, line, *_ = shape
        if not name:
            export.error(entry, "unknown class", f"a box on {entry.name} has no class name", line)
        if (label := shape.label(labels)) is None:
            continue
        what = f"the {name} box" if line else f"a box of {name} on {entry.name}"
        xs, ys = (
            (left / frame_width, right / frame_width),
            (top / frame_height, bottom / frame_height),
        )
        if turned:
            flip_x, flip_y = FLIPS[image.orientation]
            xs, ys = _flip(ys, flip_x), _flip(xs, flip_y)
        left, right = sorted(round(x * width, 2) for x in xs)
        top, bottom = sorted(round(y * height, 2) for y in ys)
        box = Box(
            label,
            max(0.0, left),
            max(0.0, top),
            min(right, float(width)),
            min(bottom, float(height)),
        )
        if not math.isfinite(left + top + right + bottom):
            export.error(entry, "bad row", f"{what} has a corner that is not a number", line)
        elif left == right or top == bottom:
            export.note(entry, "zero-size box", f"{what} has zero size, and was dropped", line)
        elif box.left >= box.right or box.top >= box.bottom:
            message = f"{what} lies outside its {width} x {height} pixels"
            export.error(entry, "box outside image", message, line)
        elif box in boxes:
            export.note(entry, "repeated box", f"{what} is there twice, and was kept once", line)
        else:
            if max(-left, -top, right - width, bottom - height) > 1:
                export.note(entry, "clipped box", f"{what} was clipped at the edge", line)
            boxes[box] = None
    return tuple(boxes)


def _flip(span: tuple[float, float], flip: bool) -> tuple[float, float]:
    return (1 - span[0], 1 - span[1]) if flip else span


def _frame(export: Annotations, entry: Entry, image: Inspection) -> tuple[tuple[int, int], bool]:
    """The size of the picture that the shapes were drawn on, and whether it lay on its side."""
    size, stated = (image.width, image.height), entry.stated_size
    if entry.relative:
        return (1, 1), False
    if stated is None or stated == size:
        return size, False
    found = f"gives {entry.name} as {stated[0]} x {stated[1]}, but it is {size[0]} x {size[1]}"
    if min(stated) <= 0:
        export.note(entry, "zero image size", f"{found}; the image's own size was used")
        return size, False
    if stated == size[::-1] and image.orientation in FLIPS:
        export.note(entry, "rotated image", f"{found} after EXIF rotation; boxes were turned too")
        return stated, True
    if math.isclose(stated[0] * size[1], stated[1] * size[0], rel_tol=0.01):
        export.note(entry, "resized image", f"{found}; boxes were scaled to fit")
    else:
        export.error(entry, "wrong image size", f"{found}: it was cropped, turned or replaced")
    return stated, False

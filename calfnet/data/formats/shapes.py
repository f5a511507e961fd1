"""The upright box around what labelling tools draw. An outline is x, y, x, y..."""

import cmath
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class Shape(NamedTuple):
    """A box that still has its class's name and its place in the label file."""

    name: str
    left: float
    top: float
    right: float
    bottom: float
    line: int | None = None
    others: tuple[str, ...] = ()
    """Its further labels, of which the first stands in if `name` is dropped."""
    group: str | None = None
    """Shared by the parts of one object, such as an animal on both sides of a rail."""

    def label(self, labels: Mapping[str, int]) -> int | None:
        return next((labels[name] for name in (self.name, *self.others) if name in labels), None)


def enclose(name: str, points: Sequence[float], line: int | None) -> Shape:
    """The box around an outline. Raises ValueError for anything else."""
    if len(points) % 2 or not all(map(math.isfinite, points)):
        raise ValueError(points)
    xs, ys = points[::2], points[1::2]
    return Shape(name, min(xs), min(ys), max(xs), max(ys), line)


def join_parts(shapes: Iterable[Shape]) -> list[Shape]:
    """One box for the shapes that have the same class and group."""
    joined: dict[object, Shape] = {}
    for position, shape in enumerate(shapes):
        key = position if shape.group is None else (shape.name, shape.group)
        if first := joined.get(key):
            shape = enclose(shape.name, [*first[1:5], *shape[1:5]], first.line)
        joined[key] = shape
    return list(joined.values())


def turned_corners(
    left: float, top: float, right: float, bottom: float, degrees: float
) -> list[float]:
    """The outline of a box that is turned about its centre."""
    if not degrees:
        return [left, top, right, bottom]
    centre, turn = complex(left + right, top + bottom) / 2, cmath.rect(1, math.radians(degrees))
    corners = [
        centre + (complex(x, y) - centre) * turn for x in (left, right) for y in (top, bottom)
    ]
    return [value for corner in corners for value in (corner.real, corner.imag)]


def ellipse_corners(
    x: float, y: float, across: float, down: float, degrees: float = 0
) -> list[float]:
    """Two corners of the box around an ellipse with this centre and these radii."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(across * cos, down * sin), math.hypot(across * sin, down * cos)
    return [x - across, y - down, x + across, y + down]

"""Polygons on a camera's picture: masks, whose animals are ignored, and named zones."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calfnet.data.formats.folder import Folder, normal
from calfnet.errors import CalfnetError, nearest

MOST_POINTS = 2000
"""In all the polygons of one camera."""
EXAMPLE = '{"name": "feed fence", "points": [[0, 0.5], [0.2, 0.5], [0.2, 1], [0, 1]]}'


class Polygon(NamedTuple):
    name: str
    """Of its zone, which may have several polygons. A mask has none."""
    points: list[list[float]]
    """As shares of the upright frame's width and height."""


Polygons = dict[str, list[Polygon]]
"""By the camera's name."""


def zone_names(polygons: Sequence[Polygon]) -> list[str]:
    return list(dict.fromkeys(polygon.name for polygon in polygons if polygon.name))


class Zones:
    """Where animals are, going by the centres of their boxes."""

    def __init__(self, polygons: Sequence[Polygon]) -> None:
        self.names = zone_names(polygons)
        edges = [
            (*point, *polygon.points[corner - 1], number)
            for number, polygon in enumerate(polygons)
            for corner, point in enumerate(polygon.points)
        ]
        self._x, self._y, x, self._other_y, owners = np.reshape(edges, (-1, 5)).T
        rise = self._other_y - self._y
        self._slopes = (x - self._x) / np.where(rise, rise, 1)
        self._owners = (owners[:, None] == np.arange(len(polygons))).astype(float)
        zones = [[polygon.name == name for name in ("", *self.names)] for polygon in polygons]
        self._zones = np.reshape(zones, (-1, 1 + len(self.names))).astype(float)

    def locate(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which boxes are in no mask, and whether each is in each named zone."""
        centres = (boxes[:, :2] + boxes[:, 2:4]) / 2
        x, y = centres[:, :1], centres[:, 1:]
        # A point is in a polygon if a ray from it crosses an odd number of edges.
        level = (self._y > y) != (self._other_y > y)
        crossings = (level & (x < self._x + (y - self._y) * self._slopes)) @ self._owners
        inside = crossings % 2 @ self._zones > 0
        return ~inside[:, 0], inside[:, 1:]


def read_zones(path: Path) -> Polygons:
    """The JSON that zones.html saves: for each camera, a list of polygons."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        pairs = [(normal(key), value) for key, value in pairs]
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise CalfnetError(f"{path.name} gives {twice[0]!r} twice. Keep one.")
        return dict(pairs)

    text = Folder(path.parent).read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise CalfnetError(f"{path.name} is no JSON as zones.html saves it: {error}.") from error
    if not isinstance(content, dict) or not all(isinstance(v, list) for v in content.values()):
        raise CalfnetError(f'{path.name} must list each camera\'s zones: {{"north": [{EXAMPLE}]}}.')
    zones = {
        camera: [
            _polygon(entry, f"{path.name}, zone {number} of {camera}")
            for number, entry in enumerate(entries, 1)
        ]
        for camera, entries in content.items()
    }
    for camera, polygons in zones.items():
        if sum(len(polygon.points) for polygon in polygons) > MOST_POINTS:
            raise CalfnetError(
                f"{path.name}: the zones of {camera} have over {MOST_POINTS} points."
            )
    return zones


def _polygon(entry: Any, where: str) -> Polygon:
    if not isinstance(entry, dict):
        raise CalfnetError(f"{where}: write it like {EXAMPLE}.")
    for key in entry.keys() - (keys := ("name", "ignore", "points")):
        raise CalfnetError(f"{where}: there is no key {key!r}{nearest(key, keys)}")
    name, ignore, points = entry.get("name", ""), entry.get("ignore", False), entry.get("points")
    if not (ignore is True or (ignore is False and isinstance(name, str) and normal(name))):
        raise CalfnetError(f'{where}: it needs a "name" in quotes, or "ignore": true.')
    if not isinstance(points, list) or not all(
        isinstance(point, list)
        and len(point) == 2
        and all(type(share) in (int, float) and 0 <= share <= 1 for share in point)
        for point in points
    ):
        raise CalfnetError(
            f"{where}: its points must be pairs [x, y] of shares of the picture, from 0 to 1."
        )
    if len(points) < 3 or np.linalg.matrix_rank(np.subtract(points, points[0])) < 2:
        raise CalfnetError(f"{where}: it needs three points that are not in one line.")
    return Polygon("" if ignore else normal(name), points)

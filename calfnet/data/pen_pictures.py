"""Pictures of the synthetic pen, with their boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from calfnet.data.dataset import Box
from calfnet.data.pen import BACK, BEHAVIOURS, DEPTH, TROUGH, WIDTH, Animal, Pen

Colour = tuple[float, ...]

# An animal of which less than this shows gets no box, as a person labelling would give it none.
LEAST_VISIBLE = 0.3
COATS = ((235, 232, 225), (35, 32, 32), (125, 75, 45), (190, 150, 105))


class Picture(NamedTuple):
    pixels: np.ndarray
    """RGB bytes."""
    boxes: tuple[Box, ...]
    """Labels index `BEHAVIOURS`."""
    hidden: float
    """The largest share of a boxed animal that is hidden."""


class Camera:
    """A fixed view of one pen, `width` pixels wide and 16:9."""

    def __init__(self, pen: Pen, width: int = 640) -> None:
        self.pen, self.unit = pen, width / WIDTH
        self.size = (width, round(DEPTH * self.unit))
        rng = np.random.default_rng([pen.seed, 1000])
        self.floor = self._floor(rng)
        self.posts = rng.uniform(2, WIDTH - 2, pen.posts)
        rows, columns = np.mgrid[: self.size[1], :width] / self.unit
        centre = rng.uniform((3, 2), (13, 7))
        self.glow = np.exp(-((columns - centre[0]) ** 2 + (rows - centre[1]) ** 2) / 30)[..., None]
        self.glow = self.glow.astype(np.float32)

    def picture(self, now: float, animals: Sequence[Animal]) -> Picture:
        """The frame at `now`, as `moments` gives it."""
        pixels = self.floor.copy()
        owners = np.zeros(pixels.shape[:2], np.uint8)
        outlines = []
        for number, animal in enumerate(sorted(animals, key=lambda each: each.y), 1):
            sketch = _Sketch(pixels, animal, self.unit, self.pen.length)
            sketch.animal(now)
            owners[sketch.mask > 0] = number
            outlines.append((animal, cv2.boundingRect(sketch.mask), cv2.countNonZero(sketch.mask)))
        for x in self.posts:
            columns = slice(round(x * self.unit), round((x + 0.22) * self.unit))
            pixels[:, columns], owners[:, columns] = (120, 125, 130), 0

        shown = np.bincount(owners.ravel(), minlength=len(outlines) + 1)[1:]
        boxes, hidden = [], 0.0
        for (animal, (left, top, width, height), area), seen in zip(outlines, shown, strict=True):
            if area and seen / area >= LEAST_VISIBLE:
                label = BEHAVIOURS.index(animal.behaviour)
                boxes.append(Box(label, left, top, left + width, top + height))
                hidden = max(hidden, float(1 - seen / area))
        return Picture(self._lit(pixels, now), tuple(boxes), hidden)

    def _floor(self, rng: np.random.Generator) -> np.ndarray:
        width, height = self.size
        floor = np.zeros((height, width, 3), np.float32) + rng.uniform(
            (130, 110, 70), (170, 140, 110)
        )
        for cells, strength in ((6, 14), (40, 9), (160, 9)):
            grain = rng.normal(0, strength, (cells * 9 // 16 + 1, cells)).astype(np.float32)
            floor += cv2.resize(grain, self.size, interpolation=cv2.INTER_CUBIC)[..., None]
        wall, side = round((BACK - 1.2) * self.unit), round(TROUGH * self.unit * 1.4)
        floor[:wall] = floor[:wall] * 0.3 + rng.uniform(50, 120)
        floor[wall:, :side] = floor[wall:, :side] * 0.5 + (20, 75, 0)
        floor[wall:, -side:] = floor[wall:, -side:] * 0.2 + (40, 85, 150)
        return floor.clip(0, 255).astype(np.uint8)

    def _lit(self, pixels: np.ndarray, now: float) -> np.ndarray:
        light, noise = pixels.astype(np.float32), 3
        if self.pen.lighting == "overexposed":
            light = light * (1.2 + 0.35 * self.glow) + 20 + 45 * self.glow
        elif self.pen.lighting == "night":
            light, noise = light.mean(2, keepdims=True) * (0.25 + 0.25 * self.glow) + 6, 4
        rng = np.random.default_rng([self.pen.seed, round(now * 1000)])
        light = light + noise * rng.standard_normal((*pixels.shape[:2], 1), np.float32)
        return np.broadcast_to(light.clip(0, 255).astype(np.uint8), pixels.shape).copy()


class _Sketch:
    """Draws one animal. Points are in its lengths: forward, and up from its feet."""

    def __init__(self, pixels: np.ndarray, animal: Animal, unit: float, length: float) -> None:
        self.pixels, self.subject = pixels, animal
        self.mask = np.zeros(pixels.shape[:2], np.uint8)
        self.rng = np.random.default_rng(animal.coat)
        perspective = 0.7 + 0.4 * animal.y / DEPTH
        self.scale = unit * length * perspective * self.rng.uniform(0.85, 1.1)
        self.feet = np.array([animal.x, animal.y]) * unit

    def animal(self, now: float) -> None:
        behaviour = self.subject.behaviour
        if behaviour == "mounting":
            self._calf(now, ahead=0.15)
            self._calf(now, ahead=-0.3, height=0.58, tilt=0.7)
        elif behaviour == "lying":
            self._calf(now, height=0.15)
        else:
            nod = {"eating": -0.3, "drinking": -0.15}.get(behaviour, 0.14)
            self._calf(now, nod=nod, stride=0.2 * (behaviour == "walking"))

    def _calf(
        self,
        now: float,
        ahead: float = 0,
        height: float = 0.45,
        tilt: float = 0,
        nod: float = 0.14,
        stride: float = 0,
    ) -> None:
        coat, patch = (COATS[index] for index in self.rng.permutation(len(COATS))[:2])
        sway = math.sin(5 * now + self.rng.uniform(0, 7))

        def on_body(forward: float, up: float = 0) -> tuple[float, float]:
            cos, sin = math.cos(tilt), math.sin(tilt)
            return ahead + forward * cos - up * sin, height + forward * sin + up * cos

        for hip in (-0.23, 0.21):
            for swing in (-1, 1):
                x, y = on_body(hip)
                foot = (x + swing * (0.02 + stride * (0.8 + 0.2 * sway)), 0.0)
                if tilt and hip > 0:
                    foot = (x + 0.15, y - 0.2)
                self._limb((x, y), foot, 0.06, coat)
        head = on_body(0.44, nod + 0.015 * sway)
        self._limb(on_body(0.24, 0.03), head, 0.13, coat)
        self._limb(on_body(-0.33, 0.05), on_body(-0.38 + 0.02 * sway, -0.14), 0.025, patch)
        self._blob(on_body(0), (0.34, 0.155), tilt, coat)
        for forward, up, radius in self.rng.uniform((-0.2, -0.04, 0.04), (0.2, 0.04, 0.1), (3, 3)):
            self._blob(on_body(forward, up), (radius * 1.2, radius), tilt, patch)
        self._blob(head, (0.115, 0.07), min(nod, 0) * 3 - 0.3, patch)

    def _point(self, point: tuple[float, float]) -> tuple[int, int]:
        x, y = self.feet + np.array([point[0] * self.subject.facing, -point[1]]) * self.scale
        return round(x), round(y)

    def _limb(
        self, start: tuple[float, float], end: tuple[float, float], width: float, colour: Colour
    ) -> None:
        ends, thickness = (self._point(start), self._point(end)), max(1, round(width * self.scale))
        cv2.line(self.pixels, *ends, colour, thickness, cv2.LINE_AA)
        cv2.line(self.mask, *ends, 1, thickness)

    def _blob(
        self, centre: tuple[float, float], radii: tuple[float, float], tilt: float, colour: Colour
    ) -> None:
        axes = [round(radius * self.scale) for radius in radii]
        ellipse = (self._point(centre), axes, -math.degrees(tilt) * self.subject.facing, 0, 360)
        cv2.ellipse(self.pixels, *ellipse, colour, -1, cv2.LINE_AA)
        cv2.ellipse(self.mask, *ellipse, 1, -1)

"""A synthetic pen: animals that behave over time, with known truth. `pen_pictures` draws it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

BEHAVIOURS = ("walking", "standing", "lying", "eating", "drinking", "mounting")
LIGHTINGS = ("day", "overexposed", "night")

# The pen is seen from above at a slant. Feed is on the left, and water on the right.
WIDTH, DEPTH = 16.0, 9.0
BACK, FRONT = 3.0, 8.6
TROUGH = 0.9


@dataclass(frozen=True, kw_only=True)
class Pen:
    """One recording. All of it follows from these fields."""

    seed: int
    lighting: str = "day"
    animals: int = 5
    length: float = 2.9
    """An animal's length, in the pen's units."""
    posts: int = 2
    """Upright bars between the camera and the animals."""
    appetite: Mapping[str, float] = field(default_factory=dict)
    """How often each behaviour is chosen, where that differs from 1."""


class Animal(NamedTuple):
    """An animal at one moment. A mounting one is drawn together with the one beneath it."""

    coat: int
    """The seed of its markings and build."""
    behaviour: str
    x: float
    y: float
    """Where its feet are."""
    facing: int
    """1 to the right, -1 to the left."""


def moments(pen: Pen, step: float) -> Iterator[tuple[float, list[Animal]]]:
    """The time and the animals every `step` seconds, without end. The step changes no outcome."""
    lives = [_life(pen, np.random.default_rng([pen.seed, index])) for index in range(pen.animals)]
    bouts = [next(life) for life in lives]
    for tick in range(2**62):
        now = tick * step
        for index, life in enumerate(lives):
            while bouts[index].end <= now:
                bouts[index] = next(life)
        yield now, [bout.at(now) for bout in bouts]


@dataclass(frozen=True)
class _Bout:
    animal: Animal
    start: float
    end: float
    goal: tuple[float, float]

    def at(self, now: float) -> Animal:
        done = (now - self.start) / (self.end - self.start)
        x, y = self.animal.x, self.animal.y
        return self.animal._replace(
            x=x + (self.goal[0] - x) * done, y=y + (self.goal[1] - y) * done
        )


def _life(pen: Pen, rng: np.random.Generator) -> Iterator[_Bout]:
    """An animal walks somewhere, does something there for a while, and walks on."""
    choices = BEHAVIOURS[1:]
    odds = np.array([pen.appetite.get(name, 1.0) for name in choices])
    reach = TROUGH + 0.45 * pen.length
    animal = Animal(int(rng.integers(2**31)), "walking", WIDTH / 2, FRONT, 1)
    bout = _Bout(animal, -200.0, -100.0, (animal.x, animal.y))
    while True:
        behaviour = str(rng.choice(choices, p=odds / odds.sum()))
        x = rng.uniform(reach + 0.5 * pen.length, WIDTH - reach - 0.5 * pen.length)
        x = {"eating": reach, "drinking": WIDTH - reach}.get(behaviour, x)
        goal = (x, rng.uniform(BACK, FRONT))
        facing = 1 if x > bout.goal[0] else -1
        walker = Animal(animal.coat, "walking", *bout.goal, facing)
        bout = _Bout(walker, bout.end, bout.end + 1 + math.dist(bout.goal, goal) / 2, goal)
        yield bout
        facing = {"eating": -1, "drinking": 1}.get(behaviour, facing)
        seconds = rng.uniform(3, 12) if behaviour == "mounting" else rng.uniform(8, 20)
        settled = Animal(animal.coat, behaviour, *goal, facing)
        bout = replace(bout, animal=settled, start=bout.end, end=bout.end + seconds)
        yield bout

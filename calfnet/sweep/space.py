"""The search space: the settings that a model can reach, in Optuna's terms and as trials' names."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from calfnet.errors import CalfnetError
from calfnet.models.detector import Detector, size_of
from calfnet.pruning.groups import say_whole_blocks
from calfnet.pruning.layers import scale_names
from calfnet.pruning.profile import Profile
from calfnet.pruning.prune import outline
from calfnet.pruning.settings import NOTHING, Cut, parts_of
from calfnet.sweep.recipe import Range, Recipe, ends
from calfnet.sweep.records import Point

# Two values of sp that are closer than this give all but the same model.
SP_STEP = 1.06
MOST_POINTS = 2000


@dataclass(frozen=True)
class Space:
    """A setting with a range among its options is two parameters: which option, and its value."""

    options: Mapping[str, Sequence[Any]]
    imgsz: int = 0
    """The dense model's."""
    deepest: Mapping[tuple[str, str], Sequence[Cut]] = field(default_factory=dict)
    """For each drop and method, the deepest cut at each rounding of widths, the preferred first."""

    @property
    def size(self) -> float:
        has_range = any(isinstance(o, Range) for each in self.options.values() for o in each)
        return math.inf if has_range else math.prod(map(len, self.options.values()))

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        found: dict[str, BaseDistribution] = {}
        for name, options in self.options.items():
            if ranges := [option for option in options if isinstance(option, Range)]:
                low, high = min(ends(ranges)), max(ends(ranges))
                kind = IntDistribution if isinstance(low, int) else FloatDistribution
                found[name] = kind(low, high, log=low > 0)  # type: ignore[arg-type]
                if len(options) > 1:
                    found[f"{name}_option"] = CategoricalDistribution(list(map(str, options)))
            elif len(options) > 1 or name in ("sp", "sr"):
                found[name] = CategoricalDistribution(options)
        return found

    def params(self, point: Point) -> dict[str, Any]:
        """A point as Optuna's parameters."""
        known, params = self.distributions, {name: point[name] for name in self.options}
        for name, options in self.options.items():
            if f"{name}_option" in known:
                option = next(each for each in options if _holds(each, point[name]))
                params[f"{name}_option"] = str(option)
                params |= {} if isinstance(option, Range) else {name: None}
        return {
            name: value for name, value in params.items() if name in known and value is not None
        }

    def point(self, params: Mapping[str, Any]) -> Point:
        """The reverse of `params`. A range's value is rounded, so that names stay short."""
        point = {}
        for name, options in self.options.items():
            chosen = params.get(f"{name}_option")
            option = next(each for each in options if chosen in (None, str(each)))
            value = option if chosen and not isinstance(option, Range) else params.get(name, option)
            point[name] = _within(option, value, name) if isinstance(option, Range) else value
        return point

    def holds(self, point: Point) -> bool:
        return all(any(_holds(o, point[name]) for o in each) for name, each in self.options.items())

    def points(self, rng: random.Random) -> Iterator[Point]:
        """Every combination, in random order: sp in steps, and other ranges at a random value."""
        axes = {name: list(options) for name, options in self.options.items()}
        if "sp" in axes:
            axes["sp"] = [sp for option in axes["sp"] for sp in _steps(option)]
        shape = [len(axis) for axis in axes.values()]
        for flat in rng.sample(range(size := math.prod(shape)), min(size, MOST_POINTS)):
            places = zip(axes.items(), np.unravel_index(flat, shape), strict=True)
            yield {name: between(axis[at], rng.random(), name) for (name, axis), at in places}

    def top_sp(self, point: Point) -> float:
        """The highest sp of the search that this point's shape reaches, or else 0."""
        return self.nearest_sp(point, 1e6)

    def nearest_sp(self, point: Point, sp: float) -> float:
        """A range ends with the preferred widths, since finer ones are no faster."""
        cuts, found = self.deepest[point["drop"], point["method"]], []
        for option in self.options["sp"]:
            near = (
                _within(option, min(sp, cuts[0].sp), "sp") if isinstance(option, Range) else option
            )
            found += [near] * (near <= max(cut.sp for cut in cuts))
        return min(found, key=lambda each: abs(each - sp), default=0)

    def cut(self, point: Point) -> Cut:
        """With the coarsest widths that reach its sp."""
        cuts = self.deepest[point["drop"], point["method"]]
        return replace(next((c for c in cuts if point["sp"] <= c.sp), cuts[-1]), sp=point["sp"])

    def name(self, point: Point) -> str:
        method = f"-{point['method']}" * (point["method"] != "reconstruction")
        return f"sp{point['sp']:g}{self._suffix(point)}{method}{suffix_of(point, 'finetune.')}"

    def parent(self, point: Point) -> str:
        """The name of the trial whose model the point is cut from."""
        if not (point["sr"] or self.shape(point)):
            return "dense"
        return f"sparse{self._suffix(point)}" + "-grouped" * is_grouped(point)

    def trains_parent(self, point: Point) -> bool:
        """A change of activation alone is repaired by the refit."""
        return bool(point["sr"] or self.shape(point | {"activation": "same"}))

    def shape(self, point: Point) -> str:
        return (
            f"-no-{point['drop']}" * (point["drop"] != NOTHING)
            + f"-{point['activation']}" * (point["activation"] != "same")
            + f"-{point['imgsz']}px" * (point["imgsz"] != self.imgsz)
        )

    def _suffix(self, point: Point) -> str:
        trained = suffix_of(point, "sparse.") * self.trains_parent(point)
        return f"-sr{point['sr']:g}{self.shape(point)}{trained}"


def plan_space(model: Detector, recipe: Recipe, profile: Profile | None) -> Space:
    """The settings to search, and how far each shape can be cut. Refuses an sp out of reach."""
    say_whole_blocks(model.network)
    settings, goal = recipe.search, recipe.best
    gflops, scales = size_of(model)["gflops"], {*scale_names(model.network), "blocks"}
    drops = [drop for drop in settings.drop if parts_of(drop) <= scales] or settings.drop
    least = math.ceil(100 * gflops / goal.max_gflops) / 100 if goal.max_gflops else 1
    sp = [
        Range(max(o.low, least), o.high)
        if isinstance(o, Range) and o.high > least
        else max(*ends([o]), least)
        for o in settings.sp
    ]
    roundings = [settings.round] if settings.round else [profile.alignment if profile else 8, 8]
    pruners, deepest = {}, dict[tuple[str, str], list[Cut]]()
    for drop, method in itertools.product(drops, settings.method):
        timed = profile if method == "reconstruction" else None
        if (drop, timed) not in pruners:
            pruners[drop, timed] = outline(model, drop, timed)
        cuts = [
            replace(settings.cut(1, method), round=each, of_gflops=gflops) for each in roundings
        ]
        reach = (math.floor(10 * pruners[drop, timed].most_sp(cut)) / 10 for cut in cuts)
        deepest[drop, method] = [
            replace(c, sp=max(1, most)) for c, most in zip(cuts, reach, strict=True)
        ]
    hardest, most = (
        max(o.low if isinstance(o, Range) else o for o in sp),
        max(each[-1].sp for each in deepest.values()),
    )
    if hardest > most:
        raise CalfnetError(
            f"sp {hardest:g} cannot be reached: with at least {settings.min_width} channels a"
            f" layer, {model.architecture} reaches sp {most:g}. Lower search.sp, or add to"
            " search.drop."
        )
    options: dict[str, Sequence[Any]] = {
        "sp": sp,
        "sr": settings.sr,
        "method": settings.method,
        "drop": drops,
    }
    options |= {"activation": recipe.activations, "imgsz": [model.imgsz, *settings.imgsz]}
    options |= {
        key: each for key, each in settings.settings.items() if not key.startswith("dense.")
    }
    return Space(
        {key: list(dict.fromkeys(each)) for key, each in options.items()}, model.imgsz, deepest
    )


def parent_settings(point: Point) -> Point:
    own = ("sr", "drop", "activation", "imgsz")
    return {key: value for key, value in point.items() if key in own or key.startswith("sparse.")}


def is_grouped(point: Point) -> bool:
    """Whether its parent trains with DepGraph's group penalty, not L1 on BatchNorm scales."""
    return bool(point["sr"]) and point["method"] == "depgraph"


def suffix_of(point: Point, stage: str) -> str:
    return "".join(f"-{key}={value}" for key, value in point.items() if key.startswith(stage))


def between(option: Any, share: float, name: str) -> Any:
    """The value that lies `share` of the way through a range. Any other option is itself."""
    if not isinstance(option, Range):
        return option
    low, high = option.low, option.high
    return _within(option, low * (high / low) ** share if low else share * high, name)


def _within(option: Range, value: float, name: str) -> float:
    rounded = float(f"{value:.{3 if name == 'sp' else 2}g}")
    return min(
        max(round(value) if isinstance(option.low, int) else rounded, option.low), option.high
    )


def _holds(option: Any, value: Any) -> bool:
    return option.low <= value <= option.high if isinstance(option, Range) else option == value


def _steps(option: Any) -> list[float]:
    count = math.log(option.high / option.low, SP_STEP) if isinstance(option, Range) else 0
    return [between(option, share, "sp") for share in np.linspace(0, 1, math.ceil(count) + 1)]

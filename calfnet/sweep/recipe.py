"""A sweep's settings. `loading` reads them from a recipe's file and the command line."""

import itertools
import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from calfnet.errors import CalfnetError, check_ranges
from calfnet.pruning.settings import Cut, Method, Scope
from calfnet.training.settings import Training

# As `data`, this stands for the generated pen.
DEMO_DATA = "synthetic:pen"


class Candidate(NamedTuple):
    """One point of the search."""

    sp: float
    sr: float
    method: Method

    @property
    def name(self) -> str:
        return f"{self.method}-sp{self.sp:g}-sr{self.sr:g}"

    @property
    def parent(self) -> "Parent":
        return Parent(self.sr, grouped=self.sr > 0 and self.method == "depgraph")


class Parent(NamedTuple):
    """The model that a candidate is cut from. At sr 0 it is the dense one."""

    sr: float
    grouped: bool
    """Whether it trains with DepGraph's group penalty rather than L1 on BatchNorm scales."""

    @property
    def name(self) -> str:
        return f"sparse-sr{self.sr:g}" + "-grouped" * self.grouped


@dataclass(frozen=True, kw_only=True)
class Search:
    """The values that Optuna chooses among, and how each candidate is cut."""

    sp: tuple[float, ...]
    sr: tuple[float, ...]
    method: tuple[Method, ...]
    trials: int
    """How many candidates are tried. With no more candidates than this, all are."""
    scope: Scope = Cut.scope
    scope_of: dict[Method, Scope] = field(default_factory=dict)
    """Methods whose scope is not `scope`."""
    round: int = Cut.round
    min_width: int = Cut.min_width
    refit: bool = Cut.refit
    early_stopping: bool = True
    """Stop trials that fall behind others of like cost."""

    def __post_init__(self) -> None:
        check_ranges(self, 1, math.inf, "trials")
        if not self.candidates():
            raise CalfnetError("search.sp, search.sr and search.method each need a value.")
        for candidate in self.candidates():
            check_ranges(candidate, 0, 1, "sr")
            self.cut(candidate)

    def candidates(self) -> list[Candidate]:
        points = itertools.product(self.sp, self.sr, self.method)
        return sorted({Candidate(*point) for point in points})

    def sparse_parents(self) -> list[Parent]:
        return sorted({candidate.parent for candidate in self.candidates() if candidate.sr})

    def cut(self, candidate: Candidate) -> Cut:
        return Cut(
            sp=candidate.sp,
            method=candidate.method,
            scope=self.scope_of.get(candidate.method, self.scope),
            round=self.round,
            min_width=self.min_width,
            refit=self.refit,
        )


@dataclass(frozen=True, kw_only=True)
class Margins:
    """How far below the dense parent's validation mAP50 a model may fall and still qualify."""

    max_drop: float = 0.01
    max_class_drop: float = 0.10
    max_slice_drop: float = 0.03
    min_slice_images: int = 50
    """Smaller slices are too noisy to judge."""

    def __post_init__(self) -> None:
        check_ranges(self, 0, 1, "max_drop", "max_class_drop", "max_slice_drop")


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The rows of `calfnet compare`."""

    models: tuple[str, ...] = ()
    methods: tuple[Method, ...] = ()
    """Each cuts the recipe's model to `sp`, after sparsity training at `sr`."""
    sp: float = 3.0
    sr: float = 0.001
    seeds: int = 3

    def __post_init__(self) -> None:
        check_ranges(self, 1, math.inf, "sp", "seeds")
        check_ranges(self, 0, 1, "sr")


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What each trial asks Ray for. They are no part of a stage's key."""

    gpus: float | None = None
    """By default, the share of a GPU that a trial is measured to need, if there are GPUs."""
    cpus: int | None = None
    """By default, a node's cores divided among the trials that it runs at once."""
    dense_gpus: int | None = None
    """How many free GPUs may share the dense stage. By default, as many as make it faster."""
    checkpoint_seconds: float = 60

    def __post_init__(self) -> None:
        check_ranges(self, 0, math.inf, "checkpoint_seconds", *["gpus"] * (self.gpus is not None))
        counts = [name for name in ("cpus", "dense_gpus") if getattr(self, name) is not None]
        check_ranges(self, 1, math.inf, *counts)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that a sweep does."""

    data: str | None = None
    name: str | None = None
    task: str | None = None
    """The winner is registered as calfnet-TASK. By default, the data's name."""
    model: str = "yolov8n-p2"
    """An architecture, or a trained model, which then takes the place of dense training."""
    weights: str | None = None
    """A model to start dense training from."""
    imgsz: int | None = None
    """By default, a trained model's own, else 640."""
    dense: Training
    sparse: Training
    finetune: Training
    search: Search
    best: Margins = field(default_factory=Margins)
    compare: Comparison = field(default_factory=Comparison)
    resources: Resources = field(default_factory=Resources)
    promote: bool = False

    def __post_init__(self) -> None:
        if self.task and not re.fullmatch(r"[\w.-]{1,200}", self.task):
            raise CalfnetError(f"task is {self.task!r}, but takes letters, digits, - _ and . only.")

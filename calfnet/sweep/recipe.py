"""A sweep's settings. `loading` reads them from a recipe's file and the command line."""

import itertools
import math
import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from calfnet.errors import CalfnetError, check_ranges
from calfnet.pruning.settings import NOTHING, Cut, Method, Runtime, Scope, parts_of
from calfnet.training.settings import Training

# As `data`, this stands for the generated pen.
DEMO_DATA = "synthetic:pen"
# Each run of sparsity training is this many times as long as the one before.
GROWTH = 3


class Candidate(NamedTuple):
    """One point of the search."""

    sp: float
    sr: float
    method: Method
    drop: str = NOTHING
    imgsz: int = 0
    """At 0, the dense model's."""

    @property
    def name(self) -> str:
        return f"{self.method}-sp{self.sp:g}-sr{self.sr:g}{self.parent.shape}"

    @property
    def parent(self) -> "Parent":
        return Parent(self.sr, self.sr > 0 and self.method == "depgraph", self.drop, self.imgsz)


class Parent(NamedTuple):
    """The model that a candidate is cut from: the dense one, changed so and trained on."""

    sr: float
    grouped: bool
    """Whether it trains with DepGraph's group penalty rather than L1 on BatchNorm scales."""
    drop: str = NOTHING
    imgsz: int = 0

    @property
    def shape(self) -> str:
        return f"-no-{self.drop}" * (self.drop != NOTHING) + f"-{self.imgsz}px" * bool(self.imgsz)

    @property
    def name(self) -> str:
        return f"sparse-sr{self.sr:g}" + "-grouped" * self.grouped + self.shape


DENSE = Parent(0, False)


@dataclass(frozen=True, kw_only=True)
class Search:
    """The values that Optuna chooses among, and how each candidate is cut."""

    sp: tuple[float, ...] = (2, 3, 4.5, 6.5, 9, 13)
    """By default, those of these that the model can reach."""
    sr: tuple[float, ...]
    method: tuple[Method, ...]
    trials: int
    """How many candidates are fine-tuned, at most."""
    drop: tuple[str, ...] = (NOTHING,)
    imgsz: tuple[int, ...] = ()
    """Input sizes to try beside the dense model's."""
    scope: Scope = Cut.scope
    scope_of: dict[Method, Scope] = field(default_factory=dict)
    """Methods whose scope is not `scope`."""
    round: int | None = None
    """By default, what suits the runtime."""
    min_width: int = Cut.min_width
    refit: bool = Cut.refit
    screen: bool = True
    """Score every candidate by its cut and refit, and fine-tune only those that could win."""
    first_epochs: int = 10
    """With screening, the first length of sparsity training. It grows up to `sparse.epochs`."""
    early_stopping: bool = True
    """Stop trials that fall behind others of like cost."""

    def __post_init__(self) -> None:
        check_ranges(self, 1, math.inf, "trials", "first_epochs")
        if not self.candidates():
            raise CalfnetError(
                "search.sp, search.sr, search.method and search.drop each need a value."
            )
        for candidate in self.candidates():
            check_ranges(candidate, 0, 1, "sr")
            check_ranges(candidate, 64, 4096, *["imgsz"] * bool(candidate.imgsz))
            parts_of(candidate.drop)
            self.cut(candidate)

    @property
    def screens(self) -> bool:
        """A cut that is not refitted scores near zero, whatever its promise."""
        return self.screen and self.refit

    def candidates(self) -> list[Candidate]:
        points = itertools.product(self.sp, self.sr, self.method, self.drop, {0, *self.imgsz})
        return sorted({Candidate(*point) for point in points})

    def cut(self, candidate: Candidate) -> Cut:
        return Cut(
            sp=candidate.sp,
            method=candidate.method,
            scope=self.scope_of.get(candidate.method, self.scope),
            round=Cut.round if self.round is None else self.round,
            min_width=self.min_width,
            refit=self.refit,
        )


@dataclass(frozen=True, kw_only=True)
class Goal:
    """What is minimised, the budgets, and how far below the dense parent a qualifier may score."""

    objective: Literal["latency", "gflops"] = "latency"
    runtime: Runtime = "onnx"
    threads: int | None = None
    """What models are timed with. By default, every core."""
    max_latency_ms: float | None = None
    max_gflops: float | None = None
    max_drop: float = 0.01
    """Of validation mAP50. mAP50-95 may fall twice as far."""
    max_class_drop: float = 0.10
    max_slice_drop: float = 0.03
    min_slice_images: int = 50
    """Smaller slices are too noisy to judge."""

    def __post_init__(self) -> None:
        check_ranges(self, 0, 1, "max_drop", "max_class_drop", "max_slice_drop")
        limits = ("threads", "max_latency_ms", "max_gflops")
        check_ranges(self, 1e-3, math.inf, *(n for n in limits if getattr(self, n) is not None))

    @property
    def cost(self) -> str:
        """The metric that is minimised."""
        return "latency_ms" if self.objective == "latency" else "gflops"

    @property
    def is_timed(self) -> bool:
        return self.objective == "latency" or bool(self.max_latency_ms)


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
    best: Goal = field(default_factory=Goal)
    compare: Comparison = field(default_factory=Comparison)
    resources: Resources = field(default_factory=Resources)
    promote: bool = False
    max_minutes: float | None = None
    """Past this, trials other than the dense one are stopped, and the best so far is chosen."""

    @property
    def sparse_lengths(self) -> list[int]:
        """The epochs of sparsity training to try, in turn. With screening, they grow to a cap."""
        cap = self.sparse.epochs
        lengths = [min(self.search.first_epochs, cap) if self.search.screens else cap]
        while lengths[-1] < cap:
            lengths.append(min(GROWTH * lengths[-1], cap))
        return lengths

    def __post_init__(self) -> None:
        check_ranges(self, 1e-3, math.inf, *["max_minutes"] * (self.max_minutes is not None))
        if self.task and not re.fullmatch(r"[\w.-]{1,200}", self.task):
            raise CalfnetError(f"task is {self.task!r}, but takes letters, digits, - _ and . only.")

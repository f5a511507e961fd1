"""A sweep's settings. `loading` reads them from a recipe's file and the command line."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Literal

from calfnet.errors import CalfnetError, check_ranges
from calfnet.evaluation.margins import Margins
from calfnet.pruning.settings import NOTHING, Activation, Cut, Method, Runtime, Scope, parts_of
from calfnet.training.settings import Training

STAGES = ("dense", "sparse", "finetune")
# By default, this many trials are fine-tuned for each that the cluster runs at once.
TRIALS_A_SLOT, FEWEST_TRIALS = 3, 6


@dataclass(frozen=True)
class Range:
    """All values from `low` to `high`, on a log scale unless `low` is 0. It is written 2..20."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not 0 <= self.low < self.high < math.inf:
            raise CalfnetError(f"the range {self} must rise, from 0 or more.")

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}"


def ends(options: Iterable[Any]) -> list[Any]:
    """The values among `options`, with both ends of each range."""
    return [end for o in options for end in ((o.low, o.high) if isinstance(o, Range) else [o])]


@dataclass(frozen=True, kw_only=True)
class Search:
    """What Optuna chooses among, and how each trial is cut."""

    sp: tuple[float | Range, ...]
    sr: tuple[float | Range, ...]
    method: tuple[Method, ...]
    drop: tuple[str, ...] = (NOTHING,)
    activation: tuple[Activation | Literal["same"], ...] = ()
    """By default ReLU, where a refit repairs the change and latency counts."""
    imgsz: tuple[int, ...] = ()
    """Input sizes to try beside the dense model's."""
    settings: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """The training settings that were given a list or a range, such as finetune.learning_rate."""
    trials: int | None = None
    """How many are fine-tuned, at most. By default, it grows with the cluster."""
    scope: Scope = Cut.scope
    scope_of: dict[Method, Scope] = field(default_factory=dict)
    """Methods whose scope is not `scope`."""
    round: int | None = None
    """By default, what suits the runtime."""
    min_width: int = Cut.min_width
    refit: bool = Cut.refit
    screen: bool = True
    """Judge trials and sparsity training by a cut and refit alone, before any fine-tuning."""
    first_epochs: int = 10
    """With screening, when sparsity training is first judged. It then doubles while it gains."""
    early_stopping: bool = True
    """Stop trials that cannot win."""

    def __post_init__(self) -> None:
        check_ranges(self, 1, math.inf, "first_epochs", *["trials"] * (self.trials is not None))
        if not all((self.sp, self.sr, self.method, self.drop)):
            raise CalfnetError("search.sp, .sr, .method and .drop each need a value.")
        for name, least, most in (("sp", 1, math.inf), ("sr", 0, 1), ("imgsz", 64, 4096)):
            for value in ends(getattr(self, name)):
                check_ranges(SimpleNamespace(**{name: value}), least, most, name)
        for drop in self.drop:
            parts_of(drop)
        self.cut(1, self.method[0])

    @property
    def screens(self) -> bool:
        """A cut that is not refitted scores near zero, whatever its promise."""
        return self.screen and self.refit

    def cut(self, sp: float, method: Method) -> Cut:
        return Cut(
            sp=sp,
            method=method,
            scope=self.scope_of.get(method, self.scope),
            round=Cut.round if self.round is None else self.round,
            min_width=self.min_width,
            refit=self.refit,
        )


@dataclass(frozen=True, kw_only=True)
class Goal(Margins):
    """What is minimised, the budgets, and how far below the dense model a qualifier may score."""

    objective: Literal["latency", "gflops"] = "latency"
    runtime: Runtime = "onnx"
    precision: Literal["fp32", "int8"] | None = None
    """By default INT8, where the runtime has it and latency counts, unless no model survives it."""
    threads: int | None = None
    """What models are timed with. By default, every core."""
    profile: str | None = None
    """A file of what layers cost on the target device. By default, this machine is measured."""
    max_latency_ms: float | None = None
    max_gflops: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        limits = ("threads", "max_latency_ms", "max_gflops")
        check_ranges(self, 1e-3, math.inf, *(n for n in limits if getattr(self, n) is not None))

    @property
    def is_timed(self) -> bool:
        return self.objective == "latency" or bool(self.max_latency_ms)

    @property
    def shipped_precision(self) -> str:
        has_int8 = self.is_timed and self.runtime in ("onnx", "openvino")
        return self.precision or ("int8" if has_int8 else "fp32")


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The rows of `calfnet compare`."""

    models: tuple[str, ...] = ()
    methods: tuple[Method, ...] = ()
    """Each cuts the recipe's model to each `sp`, after sparsity training at `sr`."""
    sp: tuple[float, ...] = (3.0,)
    sr: float = 0.001
    chart_sr: tuple[float, ...] = ()
    """Further sparsity runs, for the chart of BatchNorm scales."""
    seeds: int = 3

    def __post_init__(self) -> None:
        check_ranges(self, 1, math.inf, "seeds")
        check_ranges(SimpleNamespace(sp=min(self.sp, default=0)), 1, math.inf, "sp")
        for sr in (self.sr, *self.chart_sr):
            check_ranges(SimpleNamespace(sr=sr), 0, 1, "sr")


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What each trial asks Ray for."""

    gpus: float | None = None
    """By default, the share of a GPU that a trial is measured to need, if there are GPUs."""
    cpus: int | None = None
    """By default, a node's cores divided among the trials that it runs at once."""
    dense_gpus: int | None = None
    """How many free GPUs may share the dense stage. By default, one."""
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
    """The winner is registered as calfnet-TASK. By default, `model`'s task or the data's name."""
    model: str = "yolov8n-p2"
    """An architecture, or a trained model, which then takes the place of dense training."""
    weights: str | None = None
    """A model to start dense training from."""
    footage: tuple[str, ...] = ()
    """Video or stills without labels, to learn from too."""
    teacher: str | None = None
    classes: tuple[str, ...] = ()
    """Which of the teacher's to take."""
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

    def __post_init__(self) -> None:
        check_ranges(self, 1e-3, math.inf, *["max_minutes"] * (self.max_minutes is not None))
        if self.teacher and not self.footage:
            raise CalfnetError("a teacher boxes footage, but none is given. Add --footage.")

    @property
    def activations(self) -> tuple[str, ...]:
        """Those that are searched. With `same` among them, the papers' methods keep to it."""
        search = self.search
        own = [m == "reconstruction" and search.refit and self.best.is_timed for m in search.method]
        return search.activation or ("same",) * (not all(own)) + ("relu",) * any(own)

    def training(self, stage: str, point: dict[str, Any]) -> Training:
        """A stage's settings, with a trial's values for those that are searched."""
        settings = getattr(self, stage)
        for key, value in point.items():
            if key.startswith(f"{stage}.augmentation."):
                changed = replace(settings.augmentation, **{key.split(".")[2]: value})
                settings = replace(settings, augmentation=changed)
            elif key.startswith(f"{stage}."):
                settings = replace(settings, **{key.split(".")[1]: value})
        return settings

    def sparse_lengths(self, point: dict[str, Any]) -> list[int]:
        """The epochs after which sparsity training is judged, and may end."""
        cap = self.training("sparse", point).epochs
        lengths = [min(self.search.first_epochs, cap) if self.search.screens else cap]
        while point["sr"] and lengths[-1] < cap:
            lengths.append(min(2 * lengths[-1], cap))
        return lengths

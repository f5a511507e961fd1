"""The settings of one cut."""

import math
from dataclasses import dataclass
from typing import Literal

from calfnet.errors import check_ranges

Method = Literal["lamp", "slim", "depgraph", "random", "reconstruction"]
Scope = Literal["layer", "global"]


@dataclass(frozen=True, kw_only=True)
class Cut:
    """One way to prune a model."""

    sp: float
    """The parent's FLOPs over the pruned model's."""
    method: Method = "lamp"
    scope: Scope = "global"
    """`layer` takes the same share from every layer, and `global` the lowest scores of all."""
    round: int = 8
    """Widths are multiples of this, which runtimes have fast kernels for."""
    min_width: int = 8
    refit: bool = True

    def __post_init__(self) -> None:
        check_ranges(self, 1, math.inf, "sp", "round", "min_width")

"""The settings of one cut."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from calfnet.errors import CalfnetError, check_ranges

Method = Literal["lamp", "magnitude", "slim", "depgraph", "random", "reconstruction"]
Scope = Literal["layer", "global"]
Runtime = Literal["onnx", "openvino", "ncnn", "engine", "torch"]
Activation = Literal["relu", "silu"]
NOTHING = "none"


@dataclass(frozen=True, kw_only=True)
class Cut:
    """One way to prune a model."""

    sp: float
    """The parent's FLOPs over the pruned model's."""
    method: Method = "reconstruction"
    scope: Scope = "global"
    """`layer` takes the same share from every layer, and `global` the lowest scores of all."""
    round: int = 8
    """Widths are multiples of this, which runtimes have fast kernels for."""
    min_width: int = 8
    refit: bool = True
    of_gflops: float | None = None
    """What sp is counted from, if not the parent: an ancestor that had more layers."""
    max_ms: float | None = None
    """A budget for the latency that the pruner's profile predicts. The cut meets sp too."""

    def __post_init__(self) -> None:
        check_ranges(self, 1, math.inf, "sp", "round", "min_width")
        if self.max_ms is not None:
            check_ranges(self, 0, math.inf, "max_ms")


def parts_of(drop: str) -> frozenset[str]:
    """The scales, such as P2, and the word `blocks`, that a list joined by + names."""
    parts = frozenset(drop.split("+")) - {NOTHING}
    if not all(re.fullmatch(r"P\d|blocks", part) for part in parts):
        raise CalfnetError(
            f"drop is {drop!r}, but takes {NOTHING}, or scales and blocks joined by +, as in P2 or"
            " P2+P5+blocks."
        )
    return parts

"""What a check finds in a dataset, and how it is told."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Problem:
    """An `error` stops the work until the user decides. A `note` was mended, or is harmless."""

    severity: Literal["error", "note"]
    kind: str
    message: str
    file: str | None = None
    line: int | None = None
    image: str | None = None
    """The image that a problem in a label file concerns."""

    def __str__(self) -> str:
        line = f" line {self.line}" if self.line else ""
        return f"{self.file}{line}: {self.message}" if self.file else self.message


def summarise(problems: Iterable[Problem]) -> list[str]:
    """One line for each kind of problem: its first case and the number of others."""
    by_kind = defaultdict(list)
    for problem in problems:
        by_kind[problem.kind].append(problem)
    return [
        f"{first} (and {len(others)} more like it)" if others else str(first)
        for first, *others in by_kind.values()
    ]

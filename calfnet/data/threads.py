"""File work spread over threads, or over a cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from calfnet.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")
Spread = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""Like `map`, here or on a cluster."""


def in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], label: str, threads: int = 8
) -> list[Result]:
    """`work` on each item, with progress. A failure ends it within one batch."""

    def results() -> Iterator[Result]:
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(items), 256):
                yield from list(pool.map(work, items[start : start + 256]))

    return list(progress(results(), label, len(items)))

"""File work spread over threads, or over a cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

from calfnet.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")
Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""Like `map`, here or on a cluster."""


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """As `itertools.batched`, which Python 3.11 lacks."""
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], label: str, threads: int = 8
) -> list[Result]:
    """`work` on each item, with progress. A failure ends it within one batch."""

    def results() -> Iterator[Result]:
        with ThreadPoolExecutor(threads) as pool:
            for some in batched(items, 256):
                yield from list(pool.map(work, some))

    return list(progress(results(), label, len(items)))

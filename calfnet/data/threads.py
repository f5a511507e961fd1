"""File work spread over threads, or over a cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import Any

from calfnet.progress import progress

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""Like `map`, here or on a cluster."""


def in_threads[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], label: str, threads: int = 8
) -> list[Result]:
    """`work` on each item, with progress. A failure ends it within one batch."""

    def results() -> Iterator[Result]:
        with ThreadPoolExecutor(threads) as pool:
            for some in batched(items, 256):
                yield from list(pool.map(work, some))

    return list(progress(results(), label, len(items)))

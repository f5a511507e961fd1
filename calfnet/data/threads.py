"""File work spread over threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from calfnet.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], label: str, threads: int = 8
) -> list[Result]:
    """`work` on each item, with progress. A failure ends it within one batch."""

    def results() -> Iterator[Result]:
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(items), 256):
                yield from list(pool.map(work, items[start : start + 256]))

    return list(progress(results(), label, len(items)))

"""Progress on standard error: a bar on a terminal, an occasional line in a job's log."""

import sys
import threading
from collections.abc import Iterable

from tqdm import tqdm

# Its own lock is a semaphore, for which Python would start a process that tracks it.
tqdm.set_lock(threading.RLock())


def progress[Item](items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    """Yield `items`, showing how far the work is and the time left once it has taken a while."""
    if sys.stderr.isatty():
        return tqdm(items, label, total, leave=False, delay=1)
    return tqdm(
        items,
        label,
        total,
        delay=20,
        mininterval=20,
        maxinterval=60,
        bar_format="{desc}: {n_fmt}/{total_fmt}, {remaining} left\n",
    )


def say(message: str) -> None:
    """Tell the user something without disturbing standard output or a progress bar."""
    tqdm.write(message, file=sys.stderr)

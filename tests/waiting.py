"""Waiting for what other processes do."""

import time


def until(condition, seconds=240):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.3)
    return value

"""Stretches of time, in seconds."""

from collections.abc import Iterable

Span = tuple[float, float]

# Timestamps are rounded, so stretches this close together are one.
TOUCHING = 0.002


def extend(spans: list[Span], span: Span, gap: float = TOUCHING) -> None:
    """Add a span that starts no earlier than those in the list. It joins the last across `gap`."""
    if spans and span[0] <= spans[-1][1] + gap:
        spans[-1] = (spans[-1][0], max(spans[-1][1], span[1]))
    else:
        spans.append(span)


def without(span: Span, taken: Iterable[Span]) -> list[Span]:
    """What is left of `span` outside `taken`, which is in order."""
    start, end = span
    left = []
    for first, last in (*taken, (end, end)):
        if min(first, end) > start + TOUCHING:
            left.append((start, min(first, end)))
        if (start := max(start, last)) >= end:
            break
    return left


def within(spans: Iterable[Span], start: float, end: float) -> list[Span]:
    return [(max(a, start), min(b, end)) for a, b in spans if a < end and b > start]


def length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)

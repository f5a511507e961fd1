"""Assigns groups of images to train, validation and test, with classes and lighting balanced."""

import hashlib
from collections.abc import Sequence

import numpy as np

SHARES = np.array([0.70, 0.15, 0.15])
TOLERANCE = np.log(1.3)
ATTEMPTS = 30


def assign_splits(
    names: Sequence[str], counts: np.ndarray, held: np.ndarray, lightings: int
) -> np.ndarray:
    """A split, 0 to 2, for each group.

    `counts` has a row for each group: its images, its boxes of each class, and its images in each
    of `lightings` lightings. `held` has such a row for what each split holds already. A group goes
    where the hash of its name sends it, and moves only while some share is off by more than the
    tolerance, so few move as a dataset grows.
    """
    totals = counts.sum(0) + held.sum(0)
    counts, held = (rows[:, totals > 0] / totals[totals > 0] for rows in (counts, held))
    classes = counts.shape[1] - 1 - lightings
    weights = np.ones(held.shape)
    weights[:, 0] = max(1, classes)  # The share of images weighs as much as all classes.
    weights[2, 1 + classes :] = 0.5  # Models are chosen on val, which needs a lighting more.
    best, lowest = np.zeros(len(names), int), np.inf
    # With few groups, single moves can end far from the best split, so other starts are tried.
    for attempt in range(ATTEMPTS if len(names) <= 100 else 1):
        hashes = [hashlib.sha256(f"{attempt} {name}".encode()).digest()[:4] for name in names]
        draws = np.array([int.from_bytes(digest) / 2**32 for digest in hashes])
        splits = np.searchsorted(SHARES.cumsum()[:2], draws)
        if (cost := _improve(splits, counts, held, weights)) < lowest - 1e-9:
            best, lowest = splits, cost
        if lowest == 0:
            break
    return best


def _improve(
    splits: np.ndarray, counts: np.ndarray, held: np.ndarray, weights: np.ndarray
) -> float:
    """Move the group that helps most until none does, and give the cost that remains."""
    while True:
        shares = held + np.stack([counts[splits == split].sum(0) for split in range(3)])
        cost = _cost(shares, SHARES[:, None], weights)
        if not (cost.any() and len(splits)):
            return cost.sum()
        leaving = (
            _cost(shares[splits] - counts, SHARES[splits, None], weights[splits]) - cost[splits]
        )
        joining = _cost(shares + counts[:, None], SHARES[:, None], weights) - cost
        change = leaving[:, None] + joining
        change[np.arange(len(splits)), splits] = 0
        group, split = np.unravel_index(change.argmin(), change.shape)
        if change[group, split] > -1e-6:
            return cost.sum()
        splits[group] = split


def _cost(shares: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Squared log-ratios past the tolerance."""
    excess = (np.abs(np.log((shares + 0.01) / (targets + 0.01))) - TOLERANCE).clip(0) ** 2
    return (excess * weights).sum(-1)

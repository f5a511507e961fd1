"""Copies and near-duplicates: images whose animals stand in the same places and look the same.

A barn camera's frames all share a background, so pixels are compared inside the labelled boxes.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil

import cv2
import numpy as np

from calfnet.data.dataset import Sample
from calfnet.data.inspection import thumbnail_of
from calfnet.data.overlap import areas, shared_areas

SAME_PIXELS = 0.9  # Correlation inside the boxes of either image.
SAME_SCENE = 0.6  # Correlation of whole images.
GRID = 8
CANDIDATES = 3
LEAF, TREES = 512, 4  # Up to LEAF * TREES images, every pair is considered.


def correlation(
    first: np.ndarray, second: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    """Pearson's r of each pair of thumbnails where `mask` is set. Two flat areas give 1."""
    weights = np.ones(first.shape, np.float32) if mask is None else mask.astype(np.float32)
    count = weights.sum((1, 2))

    def mean(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("nij,nij->n", a, b) / count

    a, b = first.astype(np.float32), second.astype(np.float32)
    a, b = ((pixels - mean(pixels, weights)[:, None, None]) * weights for pixels in (a, b))
    # One grey level of variance is added, below which a pattern is only noise.
    return (mean(a, b) + 1) / np.sqrt((mean(a, a) + 1) * (mean(b, b) + 1))


def duplicates_among(samples: Sequence[Sample], others: Sequence[Sample]) -> dict[Sample, Sample]:
    """For each of `samples` that has one, its near-duplicate in `others`."""
    others = [sample for sample in others if samples and thumbnail_of(sample) is not None]
    if not others:
        return {}
    both = [*others, *(sample for sample in samples if thumbnail_of(sample) is not None)]
    finder = DuplicateFinder(both, [thumbnail_of(sample) for sample in both])  # type: ignore[misc]
    indices = np.arange(len(both))
    found = finder.find(indices[: len(others)], indices[len(others) :], indices)
    return {both[index]: both[duplicate] for index, duplicate in found.items()}


class DuplicateFinder:
    """Looks for duplicates among `samples`, given a small grey thumbnail of each."""

    def __init__(self, samples: Sequence[Sample], thumbnails: Sequence[np.ndarray]) -> None:
        self._samples, self._thumbnails = samples, thumbnails
        self._sketches = np.zeros((len(samples), 2 * GRID * GRID), np.float32)
        for index in range(len(samples)):
            self._sketches[index] = self._sketch(index)

    def find(self, among: np.ndarray, of: np.ndarray, groups: np.ndarray) -> dict[int, int]:
        """For each index in `of` that has one, a duplicate in `among` that is of another group."""
        copies: dict[str, dict[int, int]] = defaultdict(dict)
        for index in among.tolist():
            if len(by_group := copies[self._samples[index].digest]) < 2:
                by_group.setdefault(groups[index], index)
        duplicates = {
            index: copy
            for index in of.tolist()
            for group, copy in copies.get(self._samples[index].digest, {}).items()
            if group != groups[index]
        }
        for candidates in self._candidates(among, of, groups).T:
            pairs = [
                p for p in enumerate(candidates.tolist()) if p[1] >= 0 and p[0] not in duplicates
            ]
            for start in range(0, len(pairs), 64):
                duplicates.update(self._confirmed(pairs[start : start + 64]))
        return duplicates

    def _mask(self, index: int) -> np.ndarray:
        sample, mask = self._samples[index], np.zeros(self._thumbnails[index].shape, np.float32)
        y, x = len(mask) / sample.height, len(mask) / sample.width
        for _, left, top, right, bottom in sample.boxes:
            mask[int(top * y) : ceil(bottom * y), int(left * x) : ceil(right * x)] = 1
        return mask

    def _sketch(self, index: int) -> np.ndarray:
        """Where the boxes are and what they hold, as a unit vector; zero for an empty pen."""
        mask, pixels = self._mask(index), self._thumbnails[index].astype(np.float32)
        halves = [
            cv2.resize(plane, (GRID, GRID), interpolation=cv2.INTER_AREA).ravel()
            for plane in (mask, mask * (pixels - pixels.mean()))
        ]
        return np.concatenate([half / np.sqrt(2 * half @ half + 1e-9) for half in halves])

    def _candidates(self, among: np.ndarray, of: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """For every image, the few with the most similar sketches, or -1."""
        found = np.full((len(self._samples), CANDIDATES), -1)
        scores = np.full(found.shape, 0.45, np.float32)
        exact = len(among) <= LEAF * TREES
        random = np.random.default_rng(0)
        for _ in range(1 if exact else TREES):
            for rows, columns in self._leaves(of, among, LEAF * TREES if exact else LEAF, random):
                similarity = self._sketches[rows] @ self._sketches[columns].T
                similarity[groups[rows, None] == groups[columns]] = 0
                for _ in range(CANDIDATES):
                    cell = np.arange(len(rows)), similarity.argmax(1)
                    best, score, worst = columns[cell[1]], similarity[cell], scores[rows].argmin(1)
                    new = (score > scores[rows, worst]) & (found[rows] != best[:, None]).all(1)
                    found[rows[new], worst[new]] = best[new]
                    scores[rows[new], worst[new]] = score[new]
                    similarity[cell] = 0
        return np.take_along_axis(found, np.argsort(-scores, 1), 1)

    def _leaves(
        self, rows: np.ndarray, columns: np.ndarray, size: int, random: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The leaves of a random projection tree, which keep the search close to linear."""
        if len(columns) > size:
            first, second = self._sketches[random.choice(columns, 2, replace=False)]
            direction = first - second + random.normal(0, 0.01, len(first)).astype(np.float32)
            along = self._sketches[columns] @ direction
            order, middle = along.argsort(), len(columns) // 2
            low = self._sketches[rows] @ direction < along[order[middle]]
            yield from self._leaves(rows[low], columns[order[:middle]], size, random)
            yield from self._leaves(rows[~low], columns[order[middle:]], size, random)
        elif len(columns):
            yield from (
                (rows[start : start + LEAF], columns) for start in range(0, len(rows), LEAF)
            )

    def _confirmed(self, pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
        first, second = (np.stack([self._thumbnails[p[side]] for p in pairs]) for side in (0, 1))
        masks = np.stack([np.maximum(self._mask(a), self._mask(b)) for a, b in pairs])
        alike = correlation(first, second, masks) >= SAME_PIXELS
        alike[alike] = correlation(first[alike], second[alike]) >= SAME_SCENE
        return [
            (a, b)
            for (a, b), is_alike in zip(pairs, alike, strict=True)
            if is_alike and _same_places(self._samples[a], self._samples[b])
        ]


def _same_places(first: Sample, second: Sample) -> bool:
    """Whether over half the boxes of the two images have a partner in the other."""
    a, b = (np.array(s.boxes)[:, 1:] / ([s.width, s.height] * 2) for s in (first, second))
    shared = shared_areas(a, b)
    partners = shared / (areas(a)[:, None] + areas(b) - shared) >= 0.5
    return partners.any(0).sum() + partners.any(1).sum() > (len(a) + len(b)) / 2

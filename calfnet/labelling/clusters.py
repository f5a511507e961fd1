"""k-means over embeddings, and the member nearest each centre."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import pairwise_distances_argmin_min

MOST_FITTED = 50_000  # Centres are fitted on a sample of this size; every frame may be chosen.
MOST_EXTRA = 3  # Clusters for each one that is wanted.
CHUNK = 8192


def nearest_to_centres(embeddings: np.ndarray, count: int, labelled: np.ndarray) -> np.ndarray:
    """Sorted indices, one for each of `count` clusters. Identical frames may make fewer.

    With `labelled` embeddings there are more clusters, and those that they cover least are taken.
    """
    if len(embeddings) <= count:
        return np.arange(len(embeddings))
    total = min(count + min(len(labelled), MOST_EXTRA * count), len(embeddings))
    fitted = np.random.default_rng(0).permutation(len(embeddings))[: max(MOST_FITTED, 10 * total)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = KMeans(total, n_init=1, random_state=0).fit(embeddings[fitted].astype(np.float32))
    clusters, distances = _nearest(embeddings, model.cluster_centers_)
    nearest_first = distances.argsort(kind="stable")
    used, first, sizes = np.unique(clusters[nearest_first], return_index=True, return_counts=True)
    chosen = nearest_first[first]
    if len(labelled):
        gaps = _nearest(model.cluster_centers_[used], labelled.astype(np.float32))[1]
        chosen = chosen[(-sizes * gaps**2).argsort(kind="stable")[:count]]
    return np.sort(chosen)


def _nearest(points: np.ndarray, others: np.ndarray) -> list[np.ndarray]:
    """For each point, the index of the nearest of `others`, and its distance."""
    parts = [
        pairwise_distances_argmin_min(chunk.astype(np.float32), others)
        for chunk in np.array_split(points, len(points) // CHUNK + 1)
    ]
    return list(map(np.concatenate, zip(*parts, strict=True)))

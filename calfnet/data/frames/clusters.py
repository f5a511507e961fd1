"""k-means over embeddings, and the member nearest each centre."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import pairwise_distances_argmin_min

MOST_FITTED = 50_000  # Centres are fitted on a sample of this size; every frame may be chosen.
CHUNK = 8192


def nearest_to_centres(embeddings: np.ndarray, count: int) -> np.ndarray:
    """Sorted indices, one for each of `count` clusters. Identical frames may make fewer."""
    if len(embeddings) <= count:
        return np.arange(len(embeddings))
    fitted = np.random.default_rng(0).permutation(len(embeddings))[: max(MOST_FITTED, 10 * count)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = KMeans(count, n_init=1, random_state=0).fit(embeddings[fitted].astype(np.float32))
    parts = [
        pairwise_distances_argmin_min(chunk.astype(np.float32), model.cluster_centers_)
        for chunk in np.array_split(embeddings, len(embeddings) // CHUNK + 1)
    ]
    clusters, distances = map(np.concatenate, zip(*parts, strict=True))
    nearest_first = distances.argsort(kind="stable")
    return np.sort(nearest_first[np.unique(clusters[nearest_first], return_index=True)[1]])

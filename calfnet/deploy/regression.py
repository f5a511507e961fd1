"""Whether a candidate is worse than the model that it would replace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from calfnet.data.dataset import Dataset, Sample
from calfnet.evaluation.accuracy import Matches, score, slices
from calfnet.evaluation.bootstrap import resamples

# A class or a slice may lose this much mAP50 more than the whole may.
PART_ALLOWANCE = 0.04
# Two devices score the same weights this far apart.
ROUNDING = 0.001
# Below this many images, resampling them says little.
FEWEST = 10
# One-sided 0.5% for each of about ten classes and slices.
STANDARD_ERRORS = 2.6

Pairs = list[tuple[Matches, Matches]]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """mAP50 on `overall`, on a class such as `class/mounting`, or on a slice."""

    part: str
    images: int
    baseline: float
    candidate: float
    regressed: bool


def unseen(candidate: Dataset, baseline: Dataset) -> list[Sample]:
    """The candidate's validation images, less the images and recordings the baseline trained on."""
    trained = baseline.split("train")
    digests = {sample.digest for sample in trained}
    recordings = {sample.recording for sample in trained}
    recordings |= {sample.recording for sample in candidate.samples if sample.digest in digests}
    if baseline.version == candidate.version:  # Its own split may divide a recording by time.
        recordings = set()
    return [sample for sample in candidate.split("val") if sample.recording not in recordings]


def compare(
    baseline: Sequence[Matches],
    candidate: Sequence[Matches],
    classes: Sequence[str],
    margin: float,
    class_margin: float = 0,
) -> list[Comparison]:
    """Compare two models' matches on the same images.

    The whole regresses if it loses over `margin`. A class or a slice regresses if it loses over
    `margin` + `PART_ALLOWANCE` by more than resampling its images explains. A class may also lose
    `class_margin`, if that is more.
    """
    pairs = list(zip(baseline, candidate, strict=True))
    whole = partial(_map50s, classes=classes, only=None)
    before, after = whole(pairs)
    regressed = before - after > margin + ROUNDING
    found = [
        Comparison(
            part="overall", images=len(pairs), baseline=before, candidate=after, regressed=regressed
        )
    ]
    allowed = margin + PART_ALLOWANCE
    for label, name in enumerate(classes):
        if images := sum(label in item.actual for item in baseline):
            measure = partial(_map50s, classes=classes, only=name)
            found.append(_part(f"class/{name}", images, pairs, measure, max(allowed, class_margin)))
    theirs = slices(candidate)
    for name, items in slices(baseline).items():
        paired = list(zip(items, theirs[name], strict=True))
        if images := sum(len(item.actual) > 0 for item in items):
            found.append(_part(name, images, paired, whole, allowed))
    return found


def _part(
    name: str,
    images: int,
    pairs: Pairs,
    measure: Callable[[Pairs], tuple[float, float]],
    allowed: float,
) -> Comparison:
    before, after = measure(pairs)
    excess = before - after - allowed
    regressed = excess > 0 and images >= FEWEST and excess > _noise(pairs, measure)
    return Comparison(
        part=name, images=images, baseline=before, candidate=after, regressed=regressed
    )


def _noise(pairs: Pairs, measure: Callable[[Pairs], tuple[float, float]]) -> float:
    """A paired bootstrap of the loss, over recordings if there are enough, else over images."""
    draws = resamples([baseline for baseline, _ in pairs])
    scores = np.array([measure([pairs[index] for index in draw]) for draw in draws])
    return STANDARD_ERRORS * float(np.nanstd(scores[:, 0] - scores[:, 1]))


def _map50s(pairs: Pairs, classes: Sequence[str], only: str | None) -> tuple[float, float]:
    before, after = (score(side, classes) for side in zip(*pairs, strict=True))
    if only is None:
        return before.map50, after.map50
    if only not in before.classes:
        return np.nan, np.nan
    return before.classes[only].map50, after.classes[only].map50

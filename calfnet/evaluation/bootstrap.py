"""How far a score would move on other footage like this."""

from collections.abc import Iterator, Sequence

import numpy as np

from calfnet.evaluation.accuracy import Matches, score

RESAMPLES = 200
# With fewer recordings than this, resampling them says little, and images are resampled instead.
FEWEST_RECORDINGS = 10

Interval = tuple[float, float]


def unit_of(matches: Sequence[Matches]) -> str:
    """What is resampled: `recordings`, or `images`, whose intervals are too narrow for video."""
    recordings = {item.sample.recording for item in matches}
    return "recordings" if len(recordings) >= FEWEST_RECORDINGS else "images"


def resamples(matches: Sequence[Matches]) -> Iterator[list[int]]:
    """Indices into `matches`, drawn with replacement. The same images give the same draws."""
    by_recording = unit_of(matches) == "recordings"
    groups: dict[str | int, list[int]] = {}
    for index, item in enumerate(matches):
        groups.setdefault(item.sample.recording if by_recording else index, []).append(index)
    units = list(groups.values())
    for draw in np.random.default_rng(0).integers(len(units), size=(RESAMPLES, len(units))):
        yield [index for unit in draw for index in units[unit]]


def gain_intervals(
    before: Sequence[Matches], after: Sequence[Matches], classes: Sequence[str]
) -> list[Interval]:
    """Paired 95% intervals of what one model gains on another: in mAP50, and in mAP50-95."""
    gains = []
    for indices in resamples(before):
        old, new = (score([each[i] for i in indices], classes) for each in (before, after))
        gains.append((new.map50 - old.map50, new.map50_95 - old.map50_95))
    return [(low, high) for low, high in np.percentile(gains, [2.5, 97.5], axis=0).T.tolist()]


def intervals(matches: Sequence[Matches], classes: Sequence[str]) -> dict[str | None, Interval]:
    """95% intervals of mAP50, for each class by its name and for the whole under `None`."""
    # Scoring one IoU threshold rather than ten is several times quicker.
    slim = [item._replace(correct=item.correct[:, :1]) for item in matches]
    draws: dict[str | None, list[float]] = {}
    for indices in resamples(matches):
        scores = score([slim[index] for index in indices], classes)
        for name, each in [(None, scores), *scores.classes.items()]:
            draws.setdefault(name, []).append(each.map50)  # type: ignore[attr-defined]
    return {
        name: tuple(np.percentile(values, [2.5, 97.5]).tolist()) for name, values in draws.items()
    }

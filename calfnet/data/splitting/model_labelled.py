"""Images that a model labelled. They only ever train, and none from beside a held-out frame."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from calfnet.data.dataset import Dataset, Sample
from calfnet.data.splitting.near_duplicates import duplicates_among
from calfnet.data.splitting.recordings import PLAIN_NAME, series_of, time_order

# Beside a held-out frame is within this share of the recording, or this many frames, and under
# twice as far from it as from a labelled training frame.
NEAR_SHARE, NEAR_FRAMES = 0.1, 5
# As `calfnet data frames` names a video's frames.
VIDEO_FRAME = re.compile(r"(.+)-[0-9a-f]{6}_t#ms")


def with_model_labelled(dataset: Dataset, images: Sequence[Sample]) -> Dataset:
    """The dataset with `images` in its training split, or left out if they would leak."""
    safe = apart_from_held_out(dataset, images)
    kept = {sample.digest for sample in (*safe, *dataset.samples)}
    added = (
        tuple(replace(sample, split="train", model_labelled=True) for sample in some)
        for some in (safe, [sample for sample in images if sample.digest not in kept])
    )
    return replace(
        dataset, samples=dataset.samples + next(added), left_out=dataset.left_out + next(added)
    )


def apart_from_held_out(dataset: Dataset, images: Sequence[Sample]) -> list[Sample]:
    """Those of `images` that are new to the dataset and may train, each with its recording.

    A labelled frame is placed among them by its name, or by being a copy or a duplicate of one.
    """
    labelled = [s for s in dataset.samples + dataset.left_out if not s.model_labelled]
    training = set(dataset.split("train"))
    lengths = Counter(sample.recording for sample in labelled)
    in_video = {s for s in labelled if "#" in s.recording or lengths[s.recording] > 1}
    held_out = [sample for sample in labelled if sample not in training]
    known = {sample.digest: sample for sample in dataset.samples + dataset.left_out}
    duplicates = duplicates_among(images, held_out)
    by_name, series = defaultdict(list), defaultdict(list)
    for sample in in_video:
        by_name[_key(sample)].append(sample)
    for sample in sorted(images, key=lambda sample: (time_order(sample.name), sample.digest)):
        series[series_of(sample.name), sample.size].append(sample)

    def places(frames: list[Sample]) -> Iterator[tuple[float, Sample]]:
        times = [time_order(frame.name) for frame in frames]
        for sample in by_name[_key(frames[0])]:
            yield bisect_left(times, time_order(sample.name)) - 0.5, sample
        for place, frame in enumerate(frames):
            if (same := known.get(frame.digest) or duplicates.get(frame)) in in_video:
                yield place, same

    safe = []
    held_series = {series_of(sample.name) for sample in held_out}
    for (name, _), frames in series.items():
        if _was_cut_elsewhere(name, held_series):
            continue
        placed = sorted(places(frames), key=lambda pair: (pair[0], pair[1].digest))
        to_training, to_held_out = (
            _distances([at for at, s in placed if (s in training) == trains], len(frames))
            for trains in (True, False)
        )
        near = np.minimum(2 * to_training, max(NEAR_FRAMES, NEAR_SHARE * len(frames)))
        starts = [at for at, _ in placed]
        for place, frame in enumerate(frames):
            if to_held_out[place] >= near[place] and not (
                frame.digest in known or frame in duplicates
            ):
                at = min(bisect_left(starts, place), len(placed) - 1)
                own = placed[at][1].recording if placed else frame.recording or name
                safe.append(known.setdefault(frame.digest, replace(frame, recording=own)))
    return safe


def _key(sample: Sample) -> tuple[str, float]:
    """Frames of one recording share this, even when some were moved to another folder or scaled."""
    own = (series := series_of(sample.name)).rpartition("/")[2]
    return series if PLAIN_NAME.fullmatch(own) else own, round(sample.width / sample.height, 1)


def _was_cut_elsewhere(name: str, held_out: set[str]) -> bool:
    """Whether another tool took held-out frames from this video, at times that nothing tells."""
    if not (video := VIDEO_FRAME.fullmatch(name.rpartition("/")[2])):
        return False
    stem = re.compile(rf"(?<![^\W_]){re.escape(video[1])}(?![^\W_])")
    return any(stem.search(other) and not VIDEO_FRAME.fullmatch(other) for other in held_out)


def _distances(places: Sequence[float], count: int) -> np.ndarray:
    """From each of `count` frames to the nearest of `places`, which are in order."""
    ends, frames = np.array([-np.inf, *places, np.inf]), np.arange(count)
    after = np.searchsorted(ends, frames)
    return np.minimum(ends[after] - frames, frames - ends[after - 1])

"""Which images are frames of one recording, judged from their names and their pixels."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import numpy as np

from calfnet.data.dataset import Sample
from calfnet.data.formats.folder import ROLE_FOLDERS, split_named
from calfnet.data.splitting.near_duplicates import SAME_SCENE, correlation

ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|webp))?\.rf\.\w+$", re.IGNORECASE)
LABEL_STUDIO_PREFIX = re.compile(r"^(?!\d{8})[0-9a-f]{8}-")
# A name that ends in a date and a time of day, such as cam1_2024-06-12_15-30-00.
TIMESTAMP = re.compile(r"(.*?20\d\d\W?[01]\d\W?[0-3]\d)\D?((?:\d\d\D?){2}\d\d)(?:\D?\d{1,6})?")
SAYS_VIDEO = re.compile(
    r"(?<![a-z])(vid(eo)?|clip|cam(era)?|frame|rec(ording)?|mp4|avi|mov|mkv)s?(?![a-z])|#ms$",
    re.IGNORECASE,
)
# Such names are given to the frames of any recording, so they tell none from another.
PLAIN_NAME = re.compile(r"(ima?ge?|frame|pic(ture)?|photo|still|snap(shot)?|dsc|[\W_])*", re.I)
FURTHER = (-32, -16, -8, -4, 4, 8, 16, 32)  # Steps to the frames that a next one is compared with.


@dataclass(frozen=True)
class FrameSeries:
    name: str
    frames: list[int]
    """Indices of its samples, in order of time."""
    certain: bool = True
    """False for the plain numbering of a whole dataset, which may as well hold separate stills."""


def origin(name: str) -> str:
    """An image's name without its folder, its extension and what labelling tools add to it."""
    stem = name.rpartition("/")[2].rpartition(".")[0]
    return LABEL_STUDIO_PREFIX.sub("", ROBOFLOW_SUFFIX.sub("", stem))


def time_order(name: str) -> list[str | int]:
    """A sort key by which frame 9 comes before frame 10."""
    parts = re.split(r"(\d+)", origin(name))
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def series_of(name: str) -> str:
    """What an image's name shares with the other frames of its video, if it is a frame."""
    return _place(name) + _pattern(name)[0]


def find_recordings(
    samples: Sequence[Sample], thumbnails: Sequence[np.ndarray]
) -> list[FrameSeries]:
    """Group samples that are in `time_order`. A sample's own `recording`, if it has one, holds."""
    stated, series = defaultdict(list), defaultdict(list)
    for index, sample in enumerate(samples):
        if sample.recording:
            stated[sample.recording].append(index)
        else:
            series[series_of(sample.name)].append(index)
    recordings = [FrameSeries(name, frames) for name, frames in stated.items()]
    numberings = [part for item in series.items() for part in _numberings(*item, samples)]
    for name, frames in numberings:
        if "#" in name and SAYS_VIDEO.search(name):
            recordings.append(FrameSeries(name, frames))
        elif len(frames) > 1 and _scene_likeness(frames, thumbnails) >= SAME_SCENE:
            certain = len(series) > 1 or bool(TIMESTAMP.fullmatch(origin(samples[frames[0]].name)))
            for number, shot in enumerate(_shots(frames, samples, thumbnails), 1):
                recordings.append(
                    FrameSeries(f"{name} ({number})" if number > 1 else name, shot, certain)
                )
        else:
            stills = defaultdict(list)  # Augmented copies of a still share its origin.
            for index in frames:
                stills[name.rpartition("/")[0], origin(samples[index].name)].append(index)
            recordings += [FrameSeries("/".join(filter(None, k)), c) for k, c in stills.items()]
    return sorted(recordings, key=lambda recording: recording.name)


def follow_in_time(
    frames: Sequence[int], positions: np.ndarray, thumbnails: Sequence[np.ndarray]
) -> bool:
    """Whether the frames at `positions` are more like their next frames than like further ones.

    Stills from a fixed camera are all equally alike, and the next is the closer in half the cases.
    """
    wins = []
    for position in positions[:: len(positions) // 128 + 1].tolist():
        others = [position + step for step in (1, *FURTHER) if 0 <= position + step < len(frames)]
        pictures = np.stack([thumbnails[frames[other]] for other in others])
        own = np.broadcast_to(thumbnails[frames[position]], pictures.shape)
        following, *further = correlation(own, pictures)
        if further:
            wins.append(np.mean(following > np.array(further)))
    # By chance, a share of wins has a standard deviation of about a third.
    return bool(wins) and bool(np.mean(wins) >= 0.5 + max(0.2, 0.9 / np.sqrt(len(wins))))


def _place(name: str) -> str:
    """The folders of an image that may name a video, a camera or a day."""
    *folders, _ = name.split("/")
    kept = (f for f in folders if not (f.lower() in ROLE_FOLDERS or split_named(f) or f[-1] == ":"))
    return "".join(f"{folder}/" for folder in kept)


def _pattern(name: str) -> tuple[str, int]:
    """The name with `#` for its frame number or time of day, and that number."""
    stem = origin(name)
    if match := TIMESTAMP.fullmatch(stem.replace("_", "-")):
        return f"{stem[: match.end(1)]}#", int(re.sub(r"\D", "", match[2]))
    if match := re.fullmatch(r"(.*\D|)(\d+)(\D*)", stem):
        return f"{match[1]}#{match[3]}", int(match[2])
    return stem, 0


def _numberings(
    name: str, frames: list[int], samples: Sequence[Sample]
) -> list[tuple[str, list[int]]]:
    """Folders that use the same names for other pictures each began their own numbering."""
    digests, by_folder = defaultdict(set), defaultdict(list)
    for index in frames:
        folder, _, file = samples[index].name.rpartition("/")
        digests[file].add(samples[index].digest)
        by_folder[folder].append(index)
    if all(len(pictures) == 1 for pictures in digests.values()):
        return [(name, frames)]
    return [(f"{folder}/{name.rpartition('/')[2]}", some) for folder, some in by_folder.items()]


def _scene_likeness(frames: Sequence[int], thumbnails: Sequence[np.ndarray]) -> float:
    """The median correlation of neighbouring frames."""
    pairs = list(pairwise(frames))[:: len(frames) // 64 + 1]
    first, second = (np.stack([thumbnails[pair[side]] for pair in pairs]) for side in (0, 1))
    return float(np.median(correlation(first, second)))


def _shots(
    frames: list[int], samples: Sequence[Sample], thumbnails: Sequence[np.ndarray]
) -> Iterator[list[int]]:
    """The frames, parted wherever the number leaps and the scene changes with it."""
    numbers = [_pattern(samples[index].name)[1] for index in frames]
    steps = [later - earlier for earlier, later in pairwise(numbers)]
    leap, start = 20 * max(1, median(steps)), 0
    for end, step in enumerate(steps, 1):
        if step >= leap and _scene_likeness(frames[end - 1 : end + 1], thumbnails) < SAME_SCENE:
            yield frames[start:end]
            start = end
    yield frames[start:]

"""Splits that do not leak: a supplied one is checked and mended, and any other is made by group."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, pairwise
from statistics import mode

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from calfnet.data.checks.problems import Problem
from calfnet.data.dataset import SPLITS, Dataset, Sample, Split
from calfnet.data.slices import LIGHTING
from calfnet.data.splitting.balance import assign_splits
from calfnet.data.splitting.cameras import find_cameras
from calfnet.data.splitting.near_duplicates import DuplicateFinder
from calfnet.data.splitting.recordings import find_recordings, follow_in_time

# Splits are numbers here. Where two must give up an image, the lower one does.
UNKNOWN, TRAIN, VAL, TEST = -1, 0, 1, 2
WIDE_LEAK = 0.1  # Of the validation and test images; two are never a wide leak.
SHORTEST_BLOCK = 10  # Fewer frames in a row are strays, not a block of time.
BLOCKS = 7  # A seventh of a long recording is about a validation split's share.
NOTABLE_LIGHTING = 0.05  # A rarer one counts only if it prevails in some recording.
LEAST_TRAINED = 0.25  # Of the images in each lighting.
# A camera is split by itself if it has this many images, and is new or has over this share of all.
CAMERA_IMAGES, CAMERA_SHARE = 20, 0.25


def split_record(dataset: Dataset) -> dict[str, Split]:
    """What a later, larger dataset needs in order to leave these images in their splits."""
    if not dataset.split("val"):
        return {}  # It was too small to split.
    record, by_recording = {}, defaultdict(set)
    for sample in dataset.samples + dataset.left_out:
        record[_image_key(sample)] = sample.split
        by_recording[sample.recording].add(sample.split)
    return record | {name: some.pop() for name, some in by_recording.items() if len(some) == 1}


def _image_key(sample: Sample) -> str:
    return f"{sample.digest[:16]} {sample.name.rpartition('/')[2]}"


class Splitter:
    """Finds the recordings and the split of `samples`, which are in order of time."""

    def __init__(self, samples: Sequence[Sample], thumbnails: Sequence[np.ndarray]) -> None:
        self.problems: list[Problem] = []
        self._samples, self._thumbnails = samples, thumbnails
        self._recordings = find_recordings(samples, thumbnails)
        self._recording_of = np.zeros(len(samples), int)
        for number, recording in enumerate(self._recordings):
            self._recording_of[recording.frames] = number
        self._cameras = np.array(find_cameras(samples, thumbnails, self._recordings))
        self._duplicates = DuplicateFinder(samples, thumbnails)

    def split(
        self,
        classes: tuple[str, ...],
        supplied: Sequence[Split | None],
        record: Mapping[str, Split],
    ) -> Dataset:
        """Keep the `supplied` split if it is sound, else the earlier one in `record`."""
        splits = self._without_new_cameras(self._mended(_numbers(supplied)))
        if UNKNOWN in splits:
            if (splits != UNKNOWN).any():
                message = f"{(splits == UNKNOWN).sum()} images were split by recording"
                self._note("partial split", f"the supplied split is incomplete, so {message}")
            splits, left_out = self._completed(splits, record)
        else:
            left_out = self._leaking(splits, set())
        return self._dataset(classes, splits, left_out)

    def whole(self, classes: tuple[str, ...]) -> Dataset:
        """Every image, with its recording, in the test split."""
        return self._dataset(classes, np.full(len(self._samples), TEST), set())

    def _dataset(self, classes: tuple[str, ...], splits: np.ndarray, left_out: set[int]) -> Dataset:
        kept: dict[bool, list[Sample]] = {True: [], False: []}
        for index, sample in enumerate(self._samples):
            name = self._recordings[self._recording_of[index]].name
            camera = str(self._cameras[index])
            kept[index not in left_out].append(
                replace(sample, split=SPLITS[splits[index]], recording=name, camera=camera)
            )
        return Dataset(classes=classes, samples=tuple(kept[True]), left_out=tuple(kept[False]))

    def _completed(
        self, supplied: np.ndarray, record: Mapping[str, Split]
    ) -> tuple[np.ndarray, set[int]]:
        """A split for every image, and the images to leave out of it."""
        earlier = _numbers([record.get(_image_key(sample)) for sample in self._samples])
        for recording in self._recordings:
            if (earlier[recording.frames] == UNKNOWN).all():
                earlier[recording.frames] = _numbers([record.get(recording.name)])
        known = np.where(supplied == UNKNOWN, earlier, supplied)
        said, usable = len(self.problems), None
        for_training: set[int] = set()
        for _ in range(1 + 2 * len(LIGHTING)):
            splits = self._made(known, for_training)
            gaps = {index for index in self._gaps(splits) if supplied[index] == UNKNOWN}
            left_out = gaps | self._leaking(splits, gaps)
            if gaps:
                message = f"{len(gaps)} frames are left out as gaps between blocks of time"
                self._note("gaps", message)
            notes, self.problems = self.problems[said:], self.problems[:said]
            used = splits.copy()
            used[list(left_out)] = UNKNOWN
            if not (TRAIN in used and VAL in used):
                break
            usable = splits, left_out, notes
            if (wanted := self._untrained(used, known)) <= for_training:
                break
            for_training |= wanted
        if usable:
            self.problems += usable[2]
            return usable[:2]
        if (earlier != UNKNOWN).any():
            self._note("new split", "the earlier split leaves train or val empty, so was not kept")
            return self._completed(supplied, {})
        return np.full_like(splits, TRAIN), set()

    @cached_property
    def _lightings(self) -> np.ndarray:
        """Which images have each lighting that is more than stray frames, if there are several."""
        own = np.array([sample.lighting for sample in self._samples])
        main = {mode(own[recording.frames]) for recording in self._recordings}
        names = [n for n in LIGHTING if n in main or (own == n).mean() >= NOTABLE_LIGHTING]
        return np.array(names if len(names) > 1 else [], str)[:, None] == own

    def _untrained(self, used: np.ndarray, known: np.ndarray) -> set[int]:
        """Of each lighting that train is short of, the held-out frames of one recording."""
        wanted = set()
        for has_it in self._lightings:
            movable = np.flatnonzero(has_it & (used > TRAIN) & (known == UNKNOWN))
            if (used[has_it] == TRAIN).mean() < LEAST_TRAINED and len(movable):
                recordings = self._recording_of[movable]
                wanted.update(movable[recordings == mode(recordings)].tolist())
        return wanted

    def _mended(self, splits: np.ndarray) -> np.ndarray:
        """The supplied split with stray frames moved, or no split if it leaks widely."""
        if VAL not in splits:  # Tools that have no splits call everything train.
            splits[splits == TRAIN] = UNKNOWN
        strays = dict(self._strays(splits))
        duplicates: dict[int, int] = {}
        for split in (VAL, TEST):
            lower = np.flatnonzero((splits >= TRAIN) & (splits < split))
            duplicates |= self._duplicates.find(lower, np.flatnonzero(splits == split), splits)
        held_out = int((splits > TRAIN).sum())
        leaks = len(strays.keys() | duplicates.keys())
        if leaks > max(2, WIDE_LEAK * held_out) or 0 < held_out <= leaks:
            names = next(
                (
                    f" ({self._samples[a].name} and {self._samples[b].name}, for one)"
                    for a, b in duplicates.items()
                ),
                "",
            )
            self._note(
                "leaking split",
                f"the supplied split leaks: {len(duplicates)} of its {held_out} held-out images "
                f"have a copy or near-duplicate in another split{names}, and {len(strays)} frames "
                "lie apart from their recording. The images were split again, by recording",
            )
            return np.full_like(splits, UNKNOWN)
        for index, split in strays.items():
            message = (
                f"moved from {SPLITS[splits[index]]} to {SPLITS[split]}, where its recording is"
            )
            self._note("shared recording", message, index)
            splits[index] = split
        return splits

    def _without_new_cameras(self, splits: np.ndarray) -> np.ndarray:
        """A camera that was added to train alone is split here, unless the split is by camera."""
        used = {name: set(splits[self._cameras == name]) for name in set(self._cameras)}
        for name in used if any({TRAIN, VAL} <= each for each in used.values()) else ():
            if used[name] == {TRAIN} and (own := self._cameras == name).sum() >= CAMERA_IMAGES:
                splits[own] = UNKNOWN
        return splits

    def _strays(self, splits: np.ndarray) -> Iterator[tuple[int, int]]:
        """Frames that lie apart from their recording, each with the recording's split."""
        for recording in self._recordings:
            frames = [index for index in recording.frames if splits[index] != UNKNOWN]
            sizes = Counter(splits[frames].tolist())
            if len(sizes) < 2:
                continue
            changes = np.flatnonzero(np.diff(splits[frames]))
            if not (recording.certain or follow_in_time(frames, changes, self._thumbnails)):
                continue
            runs = [list(run) for _, run in groupby(frames, splits.__getitem__)]
            if len(runs) == len(sizes) and len(frames) >= 2 * SHORTEST_BLOCK:
                continue
            main = max(sorted(sizes), key=sizes.__getitem__)
            for run in runs:
                if len(run) < SHORTEST_BLOCK and splits[run[0]] != main:
                    yield from ((index, main) for index in run)

    def _made(self, known: np.ndarray, for_training: set[int]) -> np.ndarray:
        """`known`, completed camera by camera, so that each has frames in every split."""
        new, cameras = Counter(self._cameras[known == UNKNOWN]), defaultdict(list)
        sizes = Counter(self._cameras)
        for frames in self._groups:
            name = mode(self._cameras[frames])
            is_new = new[name] == sizes[name] and new.total() < len(known)
            is_large = is_new or new[name] > CAMERA_SHARE * new.total()
            cameras[name if is_large and sizes[name] >= CAMERA_IMAGES else ""].append(frames)
        splits = known.copy()
        for groups in cameras.values():
            own = np.concatenate(groups)
            splits[own] = self._assigned(groups, known, for_training)[own]
        return splits

    def _assigned(
        self, groups: list[list[int]], known: np.ndarray, for_training: set[int]
    ) -> np.ndarray:
        """A group follows its known frames, and the others are assigned."""
        splits, free, own = known.copy(), [], np.concatenate(groups)
        if UNKNOWN not in splits[own]:
            return splits
        for frames in self._blocks(groups, known):
            current = next((split for split in known[frames] if split != UNKNOWN), UNKNOWN)
            if current == UNKNOWN and for_training.intersection(frames):
                current = TRAIN
            if current == UNKNOWN:
                free.append(frames)
            for index in frames:
                splits[index] = current = current if known[index] == UNKNOWN else known[index]
        width = 2 + max((box.label for sample in self._samples for box in sample.boxes), default=0)

        def count(frames: Sequence[int] | np.ndarray) -> np.ndarray:
            labels = [box.label + 1 for index in frames for box in self._samples[index].boxes]
            boxes = np.bincount(np.array([0] * len(frames) + labels, int), minlength=width)
            return np.concatenate([boxes, self._lightings[:, frames].sum(1)])

        names = [self._recordings[self._recording_of[frames[0]]].name for frames in free]
        seen: Counter[str] = Counter()
        for position, name in enumerate(names):  # Blocks of one recording need their own hashes.
            names[position] += " " * seen[name]
            seen[name] += 1
        held = np.stack([count(own[splits[own] == split]) for split in (TRAIN, VAL, TEST)])
        counts = np.array([count(frames) for frames in free]).reshape(-1, held.shape[1])
        assigned = assign_splits(names, counts, held, int(self._lightings[:, own].any(1).sum()))
        for frames, split in zip(free, assigned, strict=True):
            splits[frames] = split
        return splits

    def _blocks(self, groups: list[list[int]], known: np.ndarray) -> Iterator[list[int]]:
        """Whole groups where there are enough of them, and else blocks of time."""
        total, lightings = sum(map(len, groups)), self._lightings[:, np.concatenate(groups)].any(1)
        shares = sorted((len(frames) / total for frames in groups), reverse=True)
        too_few = shares[0] > 0.8 or sum(shares[2:]) < 0.05
        long = total / 3
        if len(groups) < lightings.sum() + 2:  # Train takes one group of each lighting.
            too_few, long = True, min(long, total / len(groups))
        for frames in groups:
            earlier = set(known[frames].tolist()) - {UNKNOWN}
            if len(earlier) > 1 or (not earlier and too_few and len(frames) >= long):
                yield from (
                    block.tolist() for block in np.array_split(frames, min(BLOCKS, len(frames)))
                )
            else:
                yield frames

    @cached_property
    def _groups(self) -> list[list[int]]:
        """Recordings, joined where a quarter of the frames of one have duplicates in the other."""
        everything = np.arange(len(self._samples))
        joined, groups = DisjointSet(range(len(self._recordings))), self._recording_of
        searching = everything
        for _ in range(
            4
        ):  # Each round finds one duplicate an image, so it joins only pairs of groups.
            sizes = np.bincount(groups)
            duplicates = self._duplicates.find(everything, searching, groups)
            links = Counter((int(groups[a]), int(groups[b])) for a, b in duplicates.items())
            merged = [joined.merge(a, b) for (a, b), n in links.items() if n >= sizes[a] / 4]
            if not any(merged):
                break
            groups = np.array([joined[number] for number in self._recording_of.tolist()])
            searching = np.array(sorted(duplicates))
        subsets = sorted(map(sorted, joined.subsets()))
        return [[i for number in some for i in self._recordings[number].frames] for some in subsets]

    def _gaps(self, splits: np.ndarray) -> Iterator[int]:
        """A tenth of a block wherever a recording passes from one split to another."""
        for frames in (recording.frames for recording in self._recordings):
            gap = round(len(frames) / BLOCKS / 10)
            for end, (before, after) in enumerate(pairwise(splits[frames]), 1):
                if before != after:
                    yield from (
                        frames[max(0, end - gap) : end]
                        if before < after
                        else frames[end : end + gap]
                    )

    def _leaking(self, splits: np.ndarray, gaps: set[int]) -> set[int]:
        """Train images with a duplicate in val or test, and val images with one in test."""
        splits = splits.copy()
        splits[list(gaps)] = UNKNOWN
        leaking = set()
        for split in (VAL, TRAIN):
            higher, own = np.flatnonzero(splits > split), np.flatnonzero(splits == split)
            for index, other in sorted(self._duplicates.find(higher, own, splits).items()):
                duplicate = self._samples[other]
                is_copy = duplicate.digest == self._samples[index].digest
                kind, word = ("copy", "copy") if is_copy else ("near twin", "near-duplicate")
                where = f"in {SPLITS[splits[other]]}, so left out of {SPLITS[split]}"
                self._note(kind, f"a {word} of {duplicate.name} {where}", index)
                leaking.add(index)
                splits[index] = UNKNOWN
        return leaking

    def _note(self, kind: str, message: str, index: int | None = None) -> None:
        file = None if index is None else self._samples[index].name
        self.problems.append(Problem("note", kind, message, file))


def _numbers(splits: Sequence[Split | None]) -> np.ndarray:
    return np.array([SPLITS.index(split) if split else UNKNOWN for split in splits], int)

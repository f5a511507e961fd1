"""The videos that a log names, and BORIS's time, which runs through a whole playlist of them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePath, PureWindowsPath
from typing import NamedTuple

from calfnet.data.formats.folder import normal
from calfnet.monitor.records import Recording

SLACK = 1.0
"""Seconds by which programs may differ on a file's length."""
UNIX_TIME = 1e8
"""More seconds than these are counted from 1970."""


class Videos:
    """The recordings that were watched, by the names that another machine may have for them."""

    def __init__(self, recordings: Iterable[Recording]) -> None:
        self._by_name: dict[str, list[Recording]] = defaultdict(list)
        for recording in (each for each in recordings if each.path):
            path = _path(recording.path)
            for name in {path.name, path.stem}:
                self._by_name[name].append(recording)

    def names(self) -> set[str]:
        return set(self._by_name)

    def named(self, written: str) -> list[Recording]:
        """Of several with that name, those whose folders agree for longest."""
        path = _path(written)

        def fit(recording: Recording) -> int:
            folders = _path(recording.path).parts[-2::-1], path.parts[-2::-1]
            return len(list(itertools.takewhile(bool, map(str.__eq__, *folders))))

        namesakes = self._by_name.get(path.name, [])
        best = max(map(fit, namesakes), default=0)
        return [recording for recording in namesakes if fit(recording) == best]

    def only(self, written: str) -> Recording:
        if len(found := self.named(written)) != 1:
            raise ValueError(
                f"{'several videos' if found else 'no video'} called {written!r} "
                f"{'were' if found else 'was'} watched"
            )
        return found[0]


def _path(text: str) -> PurePath:
    return PureWindowsPath(normal(text).casefold())


class PlaylistItem(NamedTuple):
    name: str
    start: float
    end: float
    """Seconds into the playlist."""


def playlist(cells: Mapping[str, str], videos: Videos) -> list[PlaylistItem]:
    """The first player's files, from `player #1:a.mp4;b.mp4|player #2:c.mp4`, if there are any."""
    if "playlist" not in cells or is_live(cells):
        return []
    source = re.sub(r"^player #\d+: ?", "", cells["playlist"].split("|")[0], flags=re.IGNORECASE)
    names, stated = source.split(";"), cells.get("lengths", "").split("|")[0].split(";")
    if len(stated) == len(names) > 1:
        lengths = list(map(number, stated))
    else:
        lengths = [each.end - each.start for each in map(videos.only, names)]
    borders = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [PlaylistItem(name, *span) for name, span in zip(names, borders, strict=True)]


def is_live(cells: Mapping[str, str]) -> bool:
    return cells.get("kind", "").casefold().startswith("live")


def number(text: str) -> float:
    if not re.fullmatch(r"[-+]?\d{1,10}([.,]\d+)?", text.strip()):
        raise ValueError(f"{text!r} is no number of seconds")
    return float(text.replace(",", "."))


def in_playlist(
    cells: Mapping[str, str],
    entries: list[PlaylistItem],
    times: tuple[float, float],
    videos: Videos,
) -> tuple[Recording, float, float]:
    """A row's video, and its start and end on that camera's clock.

    BORIS adds the observation's offset to each time, and on request the file's time of creation.
    """
    offset = number(cells.get("offset", "0"))
    start, end = (now - offset for now in times)
    if start > UNIX_TIME:
        recording = videos.only(entries[0].name)
        if len(entries) > 1 or not recording.start - SLACK <= start <= recording.end + SLACK:
            raise ValueError(
                "its time includes the creation date of a video, which the export does not state. "
                "Code the observation without that option"
            )
        return recording, start, end

    def entries_at(now: float) -> list[PlaylistItem]:
        if not (near := [e for e in entries if e.start - SLACK <= now <= e.end + SLACK]):
            raise ValueError(f"{now:g} s is outside the {entries[-1].end:g} s of its videos")
        return sorted(near, key=lambda entry: not entry.start <= now < entry.end)

    near = entries_at(start)
    # With an offset, the file that BORIS names may not be the one that it played.
    named = "" if offset else cells.get("video", "")
    if named and not (near := [e for e in near if _path(e.name).name == _path(named).name]):
        raise ValueError(f"{start:g} s into its playlist is not in {named!r}, which the row names")
    first, last = near[0], entries_at(end)[0]
    recording = videos.only(first.name)
    origin = recording.start - first.start
    following = [each for each in videos.named(last.name) if each.camera == recording.camera]
    if last.start > first.start and following:
        return recording, origin + start, max(origin + start, following[0].start + end - last.start)
    return recording, origin + start, origin + min(end, max(start, first.end))

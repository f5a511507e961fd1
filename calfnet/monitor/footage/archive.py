"""Watching files, here or spread over a cluster."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import av

from calfnet.data.threads import Spread
from calfnet.data.video.demuxer import Demuxer
from calfnet.data.video.files import (
    identity_of,
    open_video,
    opening_of,
    seconds_in,
    shortfall,
)
from calfnet.errors import CalfnetError
from calfnet.monitor.behaviour.zones import Polygon
from calfnet.monitor.clock import time_text
from calfnet.monitor.footage.cameras import NAMES_ERR_BY, Placed
from calfnet.monitor.footage.overlaps import check_overlaps, in_repeated_hour
from calfnet.monitor.footage.scanner import scanner_for
from calfnet.monitor.footage.watch import Watch, annotated_path
from calfnet.monitor.records import Camera, Findings, Recording
from calfnet.monitor.settings import Study
from calfnet.monitor.spans import Span
from calfnet.monitor.storage.database import ResultsDatabase
from calfnet.progress import progress, say


class Job(NamedTuple):
    recording: Recording
    seen: list[Span]
    polygons: list[Polygon]
    study: Study


def list_recordings(files: Sequence[Placed], database: ResultsDatabase) -> list[Recording]:
    """Each file on its camera's clock, less the copies. One in the results stays where it is."""
    known = {r.identity: r for camera in database.cameras() for r in database.recordings(camera)}
    cameras = _known_cameras(files, list(known.values()))
    listed: dict[str, Recording] = {}
    ends: dict[tuple[Camera, float], float] = {}
    repeated: dict[Recording, float] = {}
    # Of two copies, one with a date counts.
    for file in progress(sorted(files, key=lambda f: (not f.starts, f.part or 0)), "Listing"):
        recording = _recording(file, database, cameras.get(file.key))
        same = listed.get(recording.identity) or known.get(recording.identity)
        if same and same.path != recording.path:
            say(f"Note: {recording.path} is a copy of {same.path}, and counts once.")
            if same.identity not in listed and not Path(same.path).exists():
                listed[same.identity] = replace(same, path=recording.path, is_damaged=False)
            continue
        if same and file.is_given and file.part is None and not _agrees(same, recording, file):
            raise CalfnetError(
                f"{file.path} is in these results already, as {same.camera.name} from "
                f"{time_text(same.camera, same.start)}. Give it as before, or choose another --out."
            )
        name = (recording.camera, recording.start)
        if same:
            recording = replace(same, faults=recording.faults, opening=recording.opening)
        elif file.part is not None and name in ends:
            end = recording.end + ends[name] - recording.start
            recording = replace(recording, start=ends[name], end=end)
        elif len(file.starts) == 2:
            repeated[recording] = file.starts[1]
        listed[recording.identity], ends[name] = recording, recording.end
    fixed = [r for r in (known | listed).values() if r not in repeated]
    listed |= {r.identity: r for r in in_repeated_hour(repeated, fixed)}
    check_overlaps([r for r in listed.values() if r.identity not in known], database)
    return sorted(listed.values(), key=lambda each: (each.camera.number, each.start))


def _agrees(before: Recording, now: Recording, file: Placed) -> bool:
    return before.camera == now.camera and before.start in file.starts


def _known_cameras(files: Sequence[Placed], known: Sequence[Recording]) -> dict[str, Camera]:
    """A folder that was taken for a date, or was not, may be judged otherwise among more files."""
    by_path = {recording.path: recording.camera for recording in known if recording.camera.dated}
    cameras, keys = defaultdict(set), defaultdict(set)
    for file in files:
        if file.starts and not file.is_given and (camera := by_path.get(file.path.as_posix())):
            cameras[file.key].add(camera)
            keys[camera].add(file.key)
    return {
        key: camera
        for key, (camera, *others) in cameras.items()
        if not others and len(keys[camera]) == 1
    }


def _recording(file: Placed, database: ResultsDatabase, camera: Camera | None) -> Recording:
    seconds, opening = 0.0, ""
    identity = hashlib.sha256(file.key.encode() + bytes(file.path)).hexdigest()
    with suppress(CalfnetError, av.FFmpegError):  # Watching it gives the cause.
        seconds = seconds_in(file.path)
        identity, opening = identity_of(file.path), opening_of(file.path)
    key, start = (file.key, file.starts[0]) if file.starts else (file.key + opening, 0.0)
    return Recording(
        identity=identity,
        camera=camera or database.camera(key, file.name, bool(file.starts)),
        path=file.path.as_posix(),
        start=start,
        end=start + seconds,
        faults=file.faults,
        opening=opening,
    )


def watch_files(
    listed: Sequence[Recording], database: ResultsDatabase, study: Study, spread: Spread | None
) -> Iterator[Findings]:
    """The findings of each file that is new. The caller adds each to `database` as it comes."""
    known = {r.identity for camera in database.cameras() for r in database.recordings(camera)}
    recordings = [r for r in listed if r.identity not in known or r.is_damaged]
    waves = _waves(recordings) if spread else [[recording] for recording in recordings]
    to_annotate = [
        Job(recording, [], [], study)
        for recording in listed
        if study.annotate
        and recording.identity in known
        and not annotated_path(study.out, recording).exists()
    ]

    def job(recording: Recording) -> Job:
        seen = database.observed(recording.camera, since=recording.start)
        annotate = study.annotate and recording.identity not in known
        polygons = database.zones.get(recording.camera.name, [])
        return Job(recording, seen, polygons, replace(study, annotate=annotate))

    each = spread or map
    findings = (found for wave in waves for found in each(watch_file, list(map(job, wave))))
    yield from progress(findings, "Videos", len(recordings))
    for _ in progress(each(annotate_file, to_annotate), "Annotating", len(to_annotate)):
        pass


def annotate_file(job: Job) -> None:
    """Its events have their files already, so this mask hides every mount."""
    watch_file(job._replace(polygons=[Polygon("", [[-1, -1], [4, -1], [-1, 4]])]))


def _waves(recordings: Sequence[Recording]) -> list[list[Recording]]:
    """Sets of files that can be watched at once, since no two of them share any time."""
    waves: list[list[Recording]] = []
    for recording, before in zip(recordings, [None, *recordings], strict=False):
        for wave in waves:
            last = wave[-1]
            is_clear = last is not before and last.end + NAMES_ERR_BY < recording.start
            if last.camera != recording.camera or is_clear:
                wave.append(recording)
                break
        else:
            waves.append([recording])
    return waves


def watch_file(job: Job) -> Findings:
    """A file that cannot be read gives findings too: its faults, and no observed time."""
    recording, study, path = job.recording, job.study, Path(job.recording.path)
    if not study.model.exists():
        raise CalfnetError(f"a worker cannot reach {study.out}. Put --out on a shared mount.")
    try:
        container = open_video(path)
    except CalfnetError as error:
        fault = str(error).removeprefix(f"{path} ").rstrip(".")
        return Findings(replace(recording, faults=(f"it {fault}",), is_damaged=True))
    scanner, stated, read = scanner_for(study), recording.end - recording.start, 0.0
    with container:
        demuxer = Demuxer(container, study.settings.every)
        with Watch(recording, demuxer, scanner, job.seen, job.polygons) as watch:

            def seconds() -> Iterator[int]:
                nonlocal read
                for group in demuxer.groups():
                    watch.add(group)
                    watch.catch_up(2 * scanner.threads)
                    yield from range(int(read), int(group.end))
                    read = group.end

            for _ in progress(seconds(), f"Seconds of {path.name}", math.floor(stated) or None):
                pass
    findings = watch.findings()
    damage = shortfall(read, stated) if read else ["no frame could be decoded"]
    if watch.unreadable > 0.01:
        damage.append(f"{watch.unreadable:.1f} s of it are damaged or blank")
    faults = [*recording.faults, *demuxer.faults, *damage]
    if watch.dark > 0.01:
        faults.append(f"{watch.dark:.1f} s of it are too dark to see in, and count as unobserved")
    if watch.repeated > NAMES_ERR_BY:
        say(f"Note: {watch.repeated:.0f} s of {path} were observed before, and count once.")
    # A header's length includes the sound, and may be a little longer than the picture's.
    end = recording.start + read if recording.end < recording.start + read + 1 else recording.end
    is_damaged = bool(damage) or demuxer.ended_early
    findings.recording = replace(
        recording, end=end, rate=1 / demuxer.step, faults=tuple(faults), is_damaged=is_damaged
    )
    return findings

"""Watching files, here or spread over a cluster."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import av

from calfnet.data.threads import Spread
from calfnet.data.video.files import identity_of, open_video, shortfall, stated_seconds
from calfnet.data.video.reel import Reel
from calfnet.errors import CalfnetError
from calfnet.monitor.clock import time_text
from calfnet.monitor.ledger import Ledger
from calfnet.monitor.records import Findings, Recording
from calfnet.monitor.scanner import scanner_for
from calfnet.monitor.settings import Study
from calfnet.monitor.sources import File
from calfnet.monitor.spans import Span
from calfnet.monitor.watch import Watch, annotated_path
from calfnet.progress import progress, say

NAMES_ERR_BY = 5.0
"""Seconds by which a recorder's files may overlap in the ordinary way."""


class Job(NamedTuple):
    recording: Recording
    seen: list[Span]
    study: Study


def watch_files(
    files: Sequence[File], ledger: Ledger, study: Study, spread: Spread | None
) -> Iterator[Findings]:
    """The findings of each file that is new. The caller adds each to `ledger` as it comes."""
    known = {r.identity: r for camera in ledger.cameras() for r in ledger.recordings(camera)}
    new: dict[str, Recording] = {}
    to_annotate: dict[str, Job] = {}
    for file in progress(list(dict.fromkeys(files)), "Listing"):
        recording = _recording(file, ledger)
        same = new.get(recording.identity) or known.get(recording.identity)
        if same and same.path != recording.path:
            say(f"Note: {recording.path} is a copy of {same.path}, and counts once.")
        elif same and (same.camera, same.start) != (recording.camera, recording.start):
            raise CalfnetError(
                f"{file.path} is in these results already, as {same.camera.name} from "
                f"{time_text(same.camera, same.start)}. Give it as before, or choose another --out."
            )
        # A fault may have been the disk's or the network's, so its file gets another try.
        if same is None or (same.faults and same.path == recording.path):
            new[recording.identity] = recording
        earlier = known.get(recording.identity)
        if earlier and study.annotate and not annotated_path(study.out, earlier).exists():
            to_annotate[earlier.identity] = Job(replace(earlier, path=recording.path), [], study)
    recordings = sorted(new.values(), key=lambda each: (each.camera.number, each.start))
    waves = _waves(recordings) if spread else [[recording] for recording in recordings]

    def job(recording: Recording) -> Job:
        seen = ledger.observed(recording.camera, since=recording.start)
        annotate = study.annotate and recording.identity not in known
        return Job(recording, seen, replace(study, annotate=annotate))

    each = spread or map
    findings = (found for wave in waves for found in each(watch_file, list(map(job, wave))))
    yield from progress(findings, "Videos", len(recordings))
    for _ in progress(each(watch_file, [*to_annotate.values()]), "Annotating", len(to_annotate)):
        pass


def _recording(file: File, ledger: Ledger) -> Recording:
    key, seconds = file.key, 0.0
    identity = hashlib.sha256(key.encode() + bytes(file.path)).hexdigest()
    try:
        seconds = stated_seconds(file.path)
        identity = identity_of(file.path)
        if file.start is None:  # The first frame tells a file that grew from one that was replaced.
            with open_video(file.path) as container:
                key += hashlib.sha256(bytes(next(container.demux(video=0)))).hexdigest()
    except (CalfnetError, av.FFmpegError):
        pass  # Watching it gives the cause.
    camera, start = ledger.camera(key, file.name, file.start is not None), file.start or 0.0
    return Recording(
        identity=identity,
        camera=camera,
        path=file.path.as_posix(),
        start=start,
        end=start + seconds,
    )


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
        return Findings(replace(recording, faults=(f"it {fault}",)))
    scanner, stated, read = scanner_for(study), recording.end - recording.start, 0.0
    with container:
        reel = Reel(container, study.settings.every)
        with Watch(recording, reel, scanner, job.seen) as watch:

            def seconds() -> Iterator[int]:
                nonlocal read
                for group in reel.groups():
                    watch.add(group)
                    watch.catch_up(2 * scanner.threads)
                    yield from range(int(read), int(group.end))
                    read = group.end

            for _ in progress(seconds(), f"Seconds of {path.name}", math.floor(stated) or None):
                pass
    findings = watch.findings()
    faults = reel.faults + (shortfall(read, stated) if read else ["no frame could be decoded"])
    if watch.unreadable > 0.01:
        faults.append(f"{watch.unreadable:.1f} s of it are damaged or blank")
    if watch.repeated > NAMES_ERR_BY:
        say(f"Note: {watch.repeated:.0f} s of {path} were observed before, and count once.")
    # A header's length includes the sound, and may be a little longer than the picture's.
    end = recording.start + read if recording.end < recording.start + read + 1 else recording.end
    findings.recording = replace(recording, end=end, rate=1 / reel.step, faults=tuple(faults))
    return findings

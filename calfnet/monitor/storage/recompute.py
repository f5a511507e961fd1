"""New zones or thresholds, applied to the detections that are kept."""

import bisect
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import av

from calfnet.data.video.decoding import chosen_frames
from calfnet.data.video.demuxer import Demuxer, Group
from calfnet.data.video.files import identity_of, open_video
from calfnet.errors import CalfnetError
from calfnet.monitor.behaviour.analysis import Analysis
from calfnet.monitor.behaviour.mounts import LONGEST_WAIT, Mount
from calfnet.monitor.behaviour.zones import Polygon, Polygons, zone_names
from calfnet.monitor.records import SAME_PLACE_IOU, Behaviour, Camera, Event, Recording, iou
from calfnet.monitor.reports.pictures import CLIP_MARGIN, event_stem, write_event_files
from calfnet.monitor.settings import Settings
from calfnet.monitor.spans import TOUCHING
from calfnet.monitor.storage.database import ResultsDatabase
from calfnet.monitor.storage.detections import unpack
from calfnet.progress import progress


def recompute(database: ResultsDatabase, settings: Settings, zones: Polygons) -> None:
    """Make these the results' thresholds and zones, for all their time or not at all."""
    before = database.settings, database.zones
    cameras = [
        camera
        for camera in database.cameras()
        if _inputs(camera, *before) != _inputs(camera, settings, zones)
    ]
    for camera in cameras:
        _check_kept(database, camera, settings)
    with database.transaction():
        database.change_method(settings=settings, zones=zones)
        for camera in progress(cameras, "Recomputing"):
            database.replace_behaviour(camera, _behaviours(database, camera))


def _inputs(camera: Camera, settings: Settings, zones: Polygons) -> tuple[Settings, list[Polygon]]:
    """All that stored results depend on. The rest is applied when reports are written."""
    polygons = zones.get(camera.name, [])
    pause = settings.visit_gap if zone_names(polygons) else 0
    return replace(settings, every=1, feeder="", drinker="", visit_gap=pause), polygons


def _check_kept(database: ResultsDatabase, camera: Camera, settings: Settings) -> None:
    for model in {model for model, _ in database.history(camera)}:
        if model.least_score is None:
            cause = "calfnet 0.1 kept no detections"
        elif model.least_score > min(settings.confidence, settings.mount_confidence):
            cause = f"no detection under {model.least_score:g} was kept"
        elif model.mounting != settings.mounting:
            cause = f"the class of mounts was {model.mounting or 'not set'}"
        else:
            continue
        raise CalfnetError(
            f"the results of {camera.name} in {database.out} cannot be recomputed with other zones "
            f"or thresholds, since {cause}. Choose another --out, and give the footage again."
        )


def _behaviours(database: ResultsDatabase, camera: Camera) -> Iterator[Behaviour]:
    pictured = database.pictured_events(camera)
    starts, taken = [event.start for event in pictured], set()
    recordings = database.recordings(camera)
    longest = max((event.end - event.start for event in pictured), default=0)

    def with_pictures(event: Event) -> Event:
        """The files of the event that stood for the same mount under earlier settings."""
        first, last = (bisect.bisect(starts, now) for now in (event.start - longest - 1, event.end))
        fits = [
            (iou(each.box, event.box), each)
            for each in pictured[first:last]
            if each.end > event.start and each.snapshot not in taken
        ]
        fit, same = max(fits, key=lambda pair: pair[0], default=(0, event))
        if fit < SAME_PLACE_IOU:
            return event
        taken.add(same.snapshot)
        return replace(
            event, snapshot=same.snapshot, clip=same.clip, clip_seconds=same.clip_seconds
        )

    for origin, rows in groupby(database.detections(camera), lambda row: row[0]):
        polygons = database.zones.get(camera.name, [])
        analysis, mounts = Analysis(database.classes, database.settings, polygons), {}
        for _, packed in rows:
            for scan in unpack(packed, len(database.classes)):
                mounts.update({mount.event.track: mount for mount in analysis.see(scan)})
            yield analysis.behaviour()
        mounts.update({mount.event.track: mount for mount in analysis.end()})
        for mount in mounts.values():
            mount.event = with_pictures(mount.event)
        if new := [mount for mount in mounts.values() if not mount.event.snapshot]:
            for recording in (each for each in recordings if each.path and each.start == origin):
                with suppress(CalfnetError, av.FFmpegError, FileNotFoundError):
                    _picture(database.out, recording, new, database.settings.every)
        yield replace(analysis.behaviour(), events=[mount.event for mount in mounts.values()])


def _picture(out: Path, recording: Recording, mounts: Sequence[Mount], every: float) -> None:
    """Give new events their files, if the video is still there. Only snapshots are decoded."""
    if identity_of(path := Path(recording.path)) != recording.identity:
        return
    waiting = sorted(mounts, key=lambda mount: -mount.event.start)
    with open_video(path) as container:
        demuxer = Demuxer(container, every)
        groups = demuxer.groups()
        recent: deque[Group] = deque()
        while waiting:
            mount = waiting.pop()
            event, best = mount.event, mount.best.start - recording.start + TOUCHING
            start, end = event.start - recording.start, event.end - recording.start
            end = max(best, min(end, start + LONGEST_WAIT))
            while (out / f"{event_stem(recording.camera, event)}.jpg").exists():
                event.track += "b"  # Those files are another event's.
            while (not recent or recent[-1].end < end + CLIP_MARGIN) and (g := next(groups, None)):
                recent.append(g)
                while recent and recent[0].end < start - CLIP_MARGIN:
                    recent.popleft()
            for group in recent:
                if samples := [sample for sample in group.samples if sample[0] <= best < sample[1]]:
                    for _, frame in chosen_frames(group._replace(samples=samples), demuxer.stream):
                        event.snapshot, event.clip, event.clip_seconds = write_event_files(
                            out, recording, event, frame, recent, demuxer
                        )

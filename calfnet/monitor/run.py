"""`calfnet monitor` from its sources to its reports."""

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import Any

from calfnet.data.threads import Spread
from calfnet.errors import CalfnetError, nearest
from calfnet.monitor import spans
from calfnet.monitor.alerts.notify import Alerts, Notifier
from calfnet.monitor.alerts.webhook import Webhook
from calfnet.monitor.behaviour.budgets import budgets
from calfnet.monitor.behaviour.zones import Polygons, read_zones, zone_names
from calfnet.monitor.footage.archive import list_recordings, watch_files
from calfnet.monitor.footage.cameras import check_patterns, place_files
from calfnet.monitor.footage.live import watch_streams
from calfnet.monitor.footage.logins import LoginRefusedError
from calfnet.monitor.footage.sources import File, Stream, sources_of
from calfnet.monitor.records import Camera, Event, Findings
from calfnet.monitor.reports.timeline import TIMELINE
from calfnet.monitor.settings import Study
from calfnet.monitor.storage.database import ResultsDatabase
from calfnet.monitor.storage.recompute import recompute
from calfnet.monitor.storage.results import described, open_results, study_with, write_reports
from calfnet.progress import say

REPORT_SECONDS = 60
REPORT_SHARE = 0.05
"""The most of a long run's time that goes into rewriting its reports."""


def monitor(
    arguments: Sequence[str],
    model: Path | None,
    out: Path,
    assignments: Sequence[str] = (),
    *,
    model_name: str = "",
    zones: Path | None = None,
    patterns: Sequence[str] = (),
    start: datetime | None = None,
    seconds: float | None = None,
    annotate: bool = False,
    boris: bool = False,
    webhook: str | None = None,
    alerts: Alerts | None = None,
    spread: Spread | None = None,
) -> dict[str, Any]:
    """Add what the sources show to the results in `out`, and sum up all that is there.

    The model, thresholds, zones and patterns that are not given stay those of the last run.
    """
    sources = [source for argument in arguments for source in sources_of(argument)]
    files = [source for source in sources if isinstance(source, File)]
    streams = [source for source in sources if isinstance(source, Stream)]
    _check_sources(files, streams, start, seconds, spread)
    check_patterns(files, patterns)
    polygons = read_zones(zones) if zones else None
    hook = Webhook(webhook) if webhook else None
    with ExitStack() as stack:
        notifier = stack.enter_context(closing(Notifier(alerts))) if alerts else None
        given = described(model, model_name) if model else None
        database, settings = stack.enter_context(open_results(out, given, assignments))
        patterns = list(dict.fromkeys([*patterns, *database.method["patterns"]]))
        recordings = list_recordings(place_files(files, patterns, start), database)
        live = [database.camera(stream.key, stream.name, dated=True) for stream in streams]
        cameras = {*database.cameras(), *live, *(recording.camera for recording in recordings)}
        _check_cameras(polygons or {}, cameras)
        recompute(database, settings, database.zones if polygons is None else polygons)
        with database.transaction():
            database.change_method(patterns=patterns)
        study = study_with(database, given, annotate)
        if sources:
            _note_missing_roles(study, database.zones)
        earlier = _events(database) if notifier and files else {}
        found: Iterable[list[Findings]] = (
            [findings] for findings in watch_files(recordings, database, study, spread)
        )
        if streams:
            found = watch_streams(
                streams, database, study, seconds, notifier.mount if notifier else None
            )
        if notifier:
            notifier.expect(live)
        try:
            _record(found, database, hook, notifier, boris)
        except LoginRefusedError:
            if notifier:
                notifier.follow([], is_last=True)
            raise
        if hook:
            hook.deliver(database, last_chance=True)
        write_reports(database, boris)
        if notifier and files:
            new = [pair for key, pair in _events(database).items() if key not in earlier]
            notifier.archive(new, database.out)
        result = summary(database)
    if not result["observed_seconds"]:
        cause = next(iter(result["problems"]), "no picture came in time")
        raise CalfnetError(f"nothing could be observed: {cause}.")
    return result


def _check_sources(
    files: Sequence[File],
    streams: Sequence[Stream],
    start: datetime | None,
    seconds: float | None,
    spread: Spread | None,
) -> None:
    if streams and (files or spread):
        raise CalfnetError("streams are watched on one machine, in a run without files.")
    if len({stream.key for stream in streams}) < len(streams):
        raise CalfnetError("two of the streams have the same name or address.")
    if start and len(files) != 1:
        raise CalfnetError("--start is for one file. Others take their start from their names.")
    if seconds and files:
        raise CalfnetError("--seconds is for streams. Files are read to their end.")


def _check_cameras(zones: Polygons, cameras: Iterable[Camera]) -> None:
    """Zones under a wrong name would mask nothing."""
    names = sorted(camera.name for camera in cameras)
    for name in (name for name, polygons in zones.items() if polygons and name not in names):
        raise CalfnetError(
            f"--zones names the camera {name!r}, but the cameras are {', '.join(names[:20])}"
            f"{nearest(name, names)}"
        )


def _note_missing_roles(study: Study, zones: Polygons) -> None:
    if not study.settings.mounting:
        say("Note: the model has no class named for mounting, so there will be no events.")
    if not study.settings.places(study.classes) and not any(map(zone_names, zones.values())):
        say(
            "Note: the model has no class named for eating or drinking, so there will be no "
            "visits. Give one with --set feeder=CLASS, or draw zones."
        )


def _events(database: ResultsDatabase) -> dict[str, tuple[Camera, Event]]:
    return {e.snapshot: (c, e) for c in database.cameras() for e in database.events(c)}


def _record(
    found: Iterable[list[Findings]],
    database: ResultsDatabase,
    hook: Webhook | None,
    notifier: Notifier | None,
    boris: bool,
) -> None:
    report_at = time.monotonic() + REPORT_SECONDS
    for batch in found:
        with database.transaction():
            for findings in batch:
                database.add(findings, due=hook is not None)
        for recording in (findings.recording for findings in batch):
            if recording.path and recording.faults:
                say(f"Note: {recording.path}: {'; '.join(recording.faults)}.")
        if notifier:
            notifier.follow(batch)
        now = time.monotonic()
        if hook and (now >= report_at or any(findings.behaviour.events for findings in batch)):
            hook.deliver(database)
        if now >= report_at:
            try:
                write_reports(database, boris)
            except PermissionError as error:  # Excel locks a file that it shows.
                say(f"Note: {error.filename2 or error.filename} is in use, and is written later.")
            report_at = now + max(REPORT_SECONDS, (time.monotonic() - now) / REPORT_SHARE)


def summary(database: ResultsDatabase) -> dict[str, Any]:
    cameras = [_camera_summary(database, camera) for camera in database.cameras()]
    totals = ("observed_seconds", "unobserved_seconds", "events")
    return {
        **{key: round(sum(camera[key] for camera in cameras), 3) for key in totals},
        "cameras": cameras,
        "problems": [
            f"{recording.path or camera.name}: {fault}"
            for camera in database.cameras()
            for recording in database.recordings(camera)
            for fault in recording.faults
        ],
        "settings": database.method["settings"],
        "timeline": database.out / TIMELINE,
    }


def _camera_summary(database: ResultsDatabase, camera: Camera) -> dict[str, Any]:
    def shares(zone: str) -> dict[str, float | None]:
        whole = next(budgets(database, camera, lambda *_: "all", zone), None)
        return dict(zip(database.classes, whole.shares, strict=True)) if whole else {}

    return {
        "camera": camera.name,
        "observed_seconds": round(spans.length(database.observed(camera)), 3),
        "unobserved_seconds": round(spans.length(database.unobserved(camera)), 3),
        "events": sum(1 for _ in database.events(camera)),
        "shares": shares(""),
        "zones": {zone: shares(zone) for zone in zone_names(database.zones.get(camera.name, []))},
    }

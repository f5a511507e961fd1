"""`calfnet monitor` from its sources to its reports."""

import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from calfnet.data.threads import Spread
from calfnet.errors import CalfnetError
from calfnet.monitor import spans
from calfnet.monitor.archive import watch_files
from calfnet.monitor.budgets import budgets
from calfnet.monitor.ledger import Ledger
from calfnet.monitor.live import watch_streams
from calfnet.monitor.records import Camera, Findings
from calfnet.monitor.results import open_results, write_reports
from calfnet.monitor.settings import Settings
from calfnet.monitor.sources import File, Stream, sources_of
from calfnet.monitor.timeline import TIMELINE
from calfnet.monitor.webhook import Webhook
from calfnet.progress import say

REPORT_SECONDS = 60
REPORT_SHARE = 0.05
"""The most of a long run's time that goes into rewriting its reports."""


def monitor(
    arguments: Sequence[str],
    model: Path,
    out: Path,
    settings: Settings,
    *,
    start: datetime | None = None,
    seconds: float | None = None,
    annotate: bool = False,
    boris: bool = False,
    webhook: str | None = None,
    spread: Spread | None = None,
) -> dict[str, Any]:
    """Add what the sources show to the results in `out`, and sum up all that is there."""
    sources = [source for argument in arguments for source in sources_of(argument, start)]
    files = [source for source in sources if isinstance(source, File)]
    streams = [source for source in sources if isinstance(source, Stream)]
    if streams and (files or spread):
        raise CalfnetError("streams are watched on one machine, in a run without files.")
    if start and len(files) != 1:
        raise CalfnetError("--start is for one file. Others take their start from their names.")
    if seconds and files:
        raise CalfnetError("--seconds is for streams. Files are read to their end.")
    hook = Webhook(webhook) if webhook else None
    with open_results(out, model, settings, annotate) as (ledger, study):
        if not study.settings.mounting:
            say("Note: the model has no class named for mounting, so there will be no events.")
        found: Iterable[Findings | None] = (
            watch_files(files, ledger, study, spread)
            if files
            else watch_streams(streams, ledger, study, seconds)
        )
        _record(found, ledger, hook, boris)
        if hook:
            hook.deliver(ledger, last_chance=True)
        write_reports(ledger, boris)
        result = summary(ledger)
    if not result["observed_seconds"]:
        cause = next(iter(result["problems"]), "no picture came in time")
        raise CalfnetError(f"nothing could be observed: {cause}.")
    return result


def _record(
    found: Iterable[Findings | None], ledger: Ledger, hook: Webhook | None, boris: bool
) -> None:
    report_at = time.monotonic() + REPORT_SECONDS
    for findings in found:
        if findings:
            ledger.add(findings, due=hook is not None)
            if findings.recording.path and findings.recording.faults:
                say(f"Note: {findings.recording.path}: {'; '.join(findings.recording.faults)}.")
        now = time.monotonic()
        if hook and (now >= report_at or (findings and findings.events)):
            hook.deliver(ledger)
        if now >= report_at:
            try:
                write_reports(ledger, boris)
            except PermissionError as error:  # Excel locks a file that it shows.
                say(f"Note: {error.filename2 or error.filename} is in use, and is written later.")
            report_at = now + max(REPORT_SECONDS, (time.monotonic() - now) / REPORT_SHARE)


def summary(ledger: Ledger) -> dict[str, Any]:
    cameras = [_camera_summary(ledger, camera) for camera in ledger.cameras()]
    totals = ("observed_seconds", "unobserved_seconds", "events")
    return {
        **{key: round(sum(camera[key] for camera in cameras), 3) for key in totals},
        "cameras": cameras,
        "problems": [
            f"{recording.path or camera.name}: {fault}"
            for camera in ledger.cameras()
            for recording in ledger.recordings(camera)
            for fault in recording.faults
        ],
        "settings": ledger.method["settings"],
        "timeline": ledger.out / TIMELINE,
    }


def _camera_summary(ledger: Ledger, camera: Camera) -> dict[str, Any]:
    whole = next(budgets(ledger, camera, lambda *_: "all"), None)
    return {
        "camera": camera.name,
        "observed_seconds": round(spans.length(ledger.observed(camera)), 3),
        "unobserved_seconds": round(spans.length(ledger.unobserved(camera)), 3),
        "events": sum(1 for _ in ledger.events(camera)),
        "shares": dict(zip(ledger.classes, whole.shares, strict=True)) if whole else {},
    }

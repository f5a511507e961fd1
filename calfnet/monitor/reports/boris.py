"""The results as a project for BORIS, in its format 7.0: one observation for each recording."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from calfnet.files import replacing
from calfnet.monitor.clock import time_text
from calfnet.monitor.records import Recording
from calfnet.monitor.reports.pictures import colour_of
from calfnet.monitor.storage.database import ResultsDatabase

BORIS = "project.boris"
UNOBSERVED = "(unobserved)"
ORIGIN = "Model-labelled by calfnet"
LANE = "Keeps simultaneous bouts apart. It is not one animal."

State = tuple[float, float, str]


def write_boris(database: ResultsDatabase) -> None:
    observations = {}
    for camera in database.cameras():
        states = [
            (b.start, b.end, b.behaviour)
            for b in (*database.bouts(camera), *database.events(camera))
        ]
        states = sorted(states + [(*gap, UNOBSERVED) for gap in database.unobserved(camera)])
        for recording in database.recordings(camera):
            if recording.end > recording.start:
                name = (
                    f"{camera.name} {time_text(camera, recording.start)} {recording.identity[:4]}"
                )
                observations[name] = _observation(recording, states)
    lanes = {event[1] for each in observations.values() for event in each["events"]}
    subjects = [{"key": "", "name": lane, "description": LANE} for lane in sorted(lanes)]
    blank = dict.fromkeys(["key", "description", "category", "excluded", "coding map"], "")
    behaviours = [
        {
            "type": "State event",
            "code": code,
            "color": f"#{colour_of(label)}",
            "modifiers": {},
            **blank,
        }
        for label, code in enumerate([*database.classes, UNOBSERVED])
    ]
    models = ", ".join(dict.fromkeys(model.name for model in database.models().values()))
    project = {
        "project_format_version": "7.0",
        "project_name": database.out.name,
        "project_date": datetime.now().isoformat(timespec="seconds"),
        "project_description": f"{ORIGIN}, with {models}: {json.dumps(database.method)}",
        "time_format": "hh:mm:ss",
        "subjects_conf": dict(enumerate(subjects)),
        "behaviors_conf": dict(enumerate(behaviours)),
        "observations": observations,
        "behavioral_categories": [],
        "behavioral_categories_config": {},
        "independent_variables": {},
        "coding_map": {},
        "behaviors_coding_map": [],
        "converters": {},
    }
    with replacing(database.out / BORIS) as draft:
        draft.write_text(json.dumps(project))


def _observation(recording: Recording, states: list[State]) -> dict[str, Any]:
    date = datetime.fromtimestamp(recording.start) if recording.camera.dated else datetime.now()
    observation = {
        "date": date.isoformat(timespec="milliseconds"),
        "description": ORIGIN,
        "time offset": 0,
        "observation time interval": [0, 0],
        "independent_variables": {},
        "close_behaviors_between_videos": False,
    }
    events = _events(recording, states)
    if not (path := recording.path):
        return observation | {"type": "LIVE", "file": [], "events": events, "scan_sampling_time": 0}
    facts = {
        "length": recording.end - recording.start,
        "fps": recording.rate,
        "hasVideo": True,
        "hasAudio": False,
    }
    return observation | {
        "type": "MEDIA",
        "file": {str(player): [path] if player == 1 else [] for player in range(1, 9)},
        "media_info": {key: {path: value} for key, value in facts.items()} | {"offset": {"1": 0}},
        "events": [[*event, "NA"] for event in events],  # The last field is a frame's number.
    }


def _events(recording: Recording, states: Iterable[State]) -> list[list[Any]]:
    """BORIS pairs a subject's marks of one behaviour in turn, so no subject's bouts may overlap."""
    busy_until: list[float] = []
    marks = []
    for first, last, behaviour in states:
        start, end = (
            round(min(max(now, recording.start), recording.end) - recording.start, 3)
            for now in (first, last)
        )
        if start < end:
            lane = next((n for n, now in enumerate(busy_until) if now < start), len(busy_until))
            busy_until[lane : lane + 1] = [end]
            marks += [[now, f"lane {lane + 1:02}", behaviour, "", ""] for now in (start, end)]
    return sorted(marks)

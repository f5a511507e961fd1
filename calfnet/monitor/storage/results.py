"""The folder of results: opening it, keeping its models, and writing its reports."""

import hashlib
import json
import shutil
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from calfnet.deploy.runtimes import engine_description, facts_in, open_predictor
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.monitor.records import ModelUse
from calfnet.monitor.reports.boris import BORIS, write_boris
from calfnet.monitor.reports.pictures import VIEWS
from calfnet.monitor.reports.tables import TABLES, write_tables
from calfnet.monitor.reports.timeline import TIMELINE, write_timeline
from calfnet.monitor.reports.zones_page import ZONES_PAGE, write_zones_page
from calfnet.monitor.settings import Settings, Study
from calfnet.monitor.storage.database import DATABASE, ResultsDatabase
from calfnet.progress import say

METHOD, MODEL, SCORE = "method.json", "model", "score.csv"


class Model(NamedTuple):
    path: Path
    name: str
    facts: dict[str, Any]


def described(path: Path, name: str = "") -> Model:
    path = path.parent if path.suffix in (".xml", ".param") else path
    try:
        facts = facts_in(path)
    except CalfnetError:  # Another tool's export states no facts, or no model is there.
        facts = {"classes": open_predictor(path).classes, "synthetic": False}
    return Model(path, name or _file_name(path), facts)


@contextmanager
def open_results(
    out: Path, model: Model | None, assignments: Sequence[str]
) -> Iterator[tuple[ResultsDatabase, Settings]]:
    """The database, and its settings with `assignments` applied. Without a model it must exist."""
    out, method = out.resolve(), None
    time_zone = "/".join(dict.fromkeys(time.tzname))
    if model:
        classes = list(model.facts["classes"])
        settings = asdict(Settings().assigned(assignments).for_classes(classes))
        method = {
            "classes": classes,
            "tracker": "ByteTrack",
            "time_zone": time_zone,
            "settings": settings,
        }
    if not (out / DATABASE).exists():
        if not model:
            raise CalfnetError(f"{out} holds no results yet, so give --model and some video.")
        names = [*TABLES, TIMELINE, ZONES_PAGE, BORIS, METHOD, SCORE, VIEWS]
        if own := [name for name in names if (out / name).exists()]:
            raise CalfnetError(f"{out / own[0]} would be overwritten. Choose another --out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / ".lock", timeout=0), closing(ResultsDatabase(out, method)) as database:
            _check_same("the time zone", database.method["time_zone"], time_zone, out)
            if model:
                before, now = (", ".join(sorted(each)) for each in (database.classes, classes))
                _check_same("the classes", before, now, out)
            database.forget_unused_cameras()
            yield database, _settings(database, assignments)
    except Timeout:
        raise CalfnetError(f"another `calfnet monitor` is writing to {out}.") from None
    except OSError as error:
        raise CalfnetError(f"cannot write to {out}: {error.strerror}.") from error
    except sqlite3.OperationalError as error:
        raise CalfnetError(f"cannot write to {out / DATABASE}: {error}.") from error


def _check_same(what: str, before: str, now: str, out: Path) -> None:
    if before != now:
        raise CalfnetError(
            f"the results in {out} were made with {what} {before}, and this run has {now}, so they "
            "would not add up. Choose another --out."
        )


def _settings(database: ResultsDatabase, assignments: Sequence[str]) -> Settings:
    """Earlier footage was not searched for mounts of a class that had no such role then."""
    given = database.settings.assigned(assignments)
    return replace(given.for_classes(database.classes), mounting=given.mounting)


def study_with(database: ResultsDatabase, model: Model | None, annotate: bool) -> Study:
    """Go on with `model`, or else with the latest. The history says which saw what."""
    settings = database.settings
    if model:
        files = _model_files(model.path)
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
        copies = (each.file for each in database.models().values() if each.sha256 == digest)
        copy = next(copies, f"{MODEL}/{digest[:12]}/{_file_name(model.path)}")
        _copy_model(model.path, database.out / copy)
        use = ModelUse(
            name=model.name,
            file=copy,
            sha256=digest,
            synthetic=model.facts["synthetic"],
            architecture=model.facts.get("architecture", ""),
            every=0,
            mounting="",
            least_score=None,
        )
    else:
        use = _latest(database)
    database.use_model(
        replace(
            use, every=settings.every, mounting=settings.mounting, least_score=settings.least_score
        )
    )
    return Study(
        out=database.out,
        model=model_of(database),
        classes=tuple(database.classes),
        settings=settings,
        annotate=annotate,
    )


def _latest(database: ResultsDatabase) -> ModelUse:
    if not (model := database.latest_model()):
        raise CalfnetError(f"{database.out} holds no model yet, so give --model.")
    return model


def model_of(database: ResultsDatabase) -> Path:
    """The results' own copy of their latest model, which a cluster's workers read too."""
    return database.out / _latest(database).file


def _file_name(model: Path) -> str:
    return model.resolve().name if model.is_dir() else model.name


def _model_files(model: Path) -> list[Path]:
    files = sorted(model.iterdir()) if model.is_dir() else [model, engine_description(model)]
    return [file for file in files if file.is_file()]


def _copy_model(model: Path, copy: Path) -> None:
    for file in _model_files(model):
        ending = file.name.removeprefix(model.name)
        if not (target := copy / file.name if model.is_dir() else Path(f"{copy}{ending}")).exists():
            with replacing(target) as draft:
                shutil.copyfile(file, draft)


def write_reports(database: ResultsDatabase, boris: bool) -> None:
    model = _latest(database)
    latest = {"model": model.name, "model_sha256": model.sha256, "synthetic": model.synthetic}
    with replacing(database.out / METHOD) as draft:
        draft.write_text(json.dumps(latest | database.method, indent=2))
    write_tables(database)
    write_timeline(database)
    write_zones_page(database)
    if boris:
        _write_boris_unless_edited(database)


def _write_boris_unless_edited(database: ResultsDatabase) -> None:
    """People correct a project in BORIS and save it in place."""
    project, mark = database.out / BORIS, database.out / f".{BORIS}.sha256"

    def digest() -> str:
        return hashlib.sha256(project.read_bytes()).hexdigest()

    if project.exists() and not (mark.exists() and mark.read_text() == digest()):
        say(f"Note: {project} has been edited, and is left as it is. Rename it to get a new one.")
        return
    write_boris(database)
    mark.write_text(digest())

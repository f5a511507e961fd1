"""The folder of results: opening it for one method, and writing its reports."""

import hashlib
import json
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from calfnet.deploy.formats import engine_description
from calfnet.deploy.runtimes import facts_in, open_predictor
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.monitor.boris import BORIS, write_boris
from calfnet.monitor.ledger import FORMAT_VERSION, LEDGER, Ledger
from calfnet.monitor.settings import Settings, Study
from calfnet.monitor.tables import TABLES, write_tables
from calfnet.monitor.timeline import TIMELINE, write_timeline
from calfnet.progress import say

METHOD, MODEL, SCORE = "method.json", "model", "score.csv"


@contextmanager
def open_results(
    out: Path, model: Path, settings: Settings, annotate: bool
) -> Iterator[tuple[Ledger, Study]]:
    """Results add up only if one model and one set of thresholds made them all."""
    out, model = out.resolve(), model.parent if model.suffix == ".xml" else model
    method = _method(model, settings)
    names = [*TABLES, TIMELINE, BORIS, METHOD, SCORE, f"{MODEL}/{model.name}"]
    if not (out / LEDGER).exists() and (own := [name for name in names if (out / name).exists()]):
        raise CalfnetError(f"{out / own[0]} would be overwritten. Choose another --out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / ".lock", timeout=0), closing(Ledger(out, method)) as ledger:
            _check_same(ledger, method)
            _copy_model(model, copy := model_of(ledger))
            classes, settings = tuple(ledger.classes), ledger.settings
            study = Study(
                out=out, model=copy, classes=classes, settings=settings, annotate=annotate
            )
            yield ledger, study
    except Timeout:
        raise CalfnetError(f"another `calfnet monitor` is writing to {out}.") from None
    except OSError as error:
        raise CalfnetError(f"cannot write to {out}: {error.strerror}.") from error
    except sqlite3.OperationalError as error:
        raise CalfnetError(f"cannot write to {out / LEDGER}: {error}.") from error


def model_of(ledger: Ledger) -> Path:
    """The results' own copy of their model, which a cluster's workers read too."""
    return ledger.out / MODEL / ledger.method["model"]


def _model_files(model: Path) -> list[Path]:
    files = sorted(model.iterdir()) if model.is_dir() else [model, engine_description(model)]
    return [file for file in files if file.is_file()]


def _copy_model(model: Path, copy: Path) -> None:
    for file in _model_files(model):
        ending = file.name.removeprefix(model.name)
        if not (target := copy / file.name if model.is_dir() else Path(f"{copy}{ending}")).exists():
            with replacing(target) as draft:
                shutil.copyfile(file, draft)


def _method(model: Path, settings: Settings) -> dict[str, Any]:
    try:
        facts = facts_in(model)
    except CalfnetError:  # Another tool's export states no facts, or no model is there.
        facts = {"classes": open_predictor(model).classes, "synthetic": False}
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in _model_files(model)))
    return {
        "format": FORMAT_VERSION,
        "model": model.resolve().name if model.is_dir() else model.name,
        "model_sha256": digest.hexdigest(),
        "synthetic": facts["synthetic"],
        "classes": list(facts["classes"]),
        "tracker": "ByteTrack",
        "time_zone": "/".join(dict.fromkeys(time.tzname)),
        "settings": asdict(settings.for_classes(facts["classes"])),
    }


def _check_same(ledger: Ledger, method: dict[str, Any]) -> None:
    before, now = (
        {
            "the model": each["model_sha256"][:12],
            "the time zone": each["time_zone"],
            **each["settings"],
        }
        for each in (ledger.method, method)
    )
    for name, value in now.items():
        if before[name] != value:
            raise CalfnetError(
                f"the results in {ledger.out} were made with {name} {before[name]!r}, and this "
                f"run has {value!r}. Choose another --out."
            )


def write_reports(ledger: Ledger, boris: bool) -> None:
    with replacing(ledger.out / METHOD) as draft:
        draft.write_text(json.dumps(ledger.method, indent=2))
    write_tables(ledger)
    write_timeline(ledger)
    if boris:
        _write_boris_unless_edited(ledger)


def _write_boris_unless_edited(ledger: Ledger) -> None:
    """People correct a project in BORIS and save it in place."""
    project, mark = ledger.out / BORIS, ledger.out / f".{BORIS}.sha256"

    def digest() -> str:
        return hashlib.sha256(project.read_bytes()).hexdigest()

    if project.exists() and not (mark.exists() and mark.read_text() == digest()):
        say(f"Note: {project} has been edited, and is left as it is. Rename it to get a new one.")
        return
    write_boris(ledger)
    mark.write_text(digest())

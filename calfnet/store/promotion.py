"""A model on its way into the registry: fetched, compared with its baseline, and registered."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mlflow.artifacts import download_artifacts

from calfnet.data.dataset import Dataset
from calfnet.deploy.export import checked_export, export_shape
from calfnet.deploy.runtimes import open_predictor
from calfnet.errors import CalfnetError, nearest
from calfnet.evaluation.margins import Margins, flat_scores, in_words
from calfnet.models.detector import Detector
from calfnet.models.provenance import trained_on, unseen
from calfnet.models.weights import load_detector, save_detector
from calfnet.progress import say
from calfnet.store import versions
from calfnet.store.datasets import import_dataset, read_version, resolve_dataset, stage_dataset
from calfnet.store.interface import MissingObjectError
from calfnet.store.logged_models import (
    FILES,
    MODEL_TAG,
    ONNX_FILE,
    WEIGHTS_FILE,
    digest_of,
    log_model,
)
from calfnet.store.objects import open_store
from calfnet.store.sweep_runs import trial_runs
from calfnet.store.tracking import EXPERIMENT, Tracker

# Two devices score the same model this far apart.
ROUNDING = 0.001
TAGGED_PARAMS = ("sp", "sr", "method", "precision")
TAGGED_METRICS = ("val_map50", "val_map50_95", "test_map50", "gflops", "latency_ms")


@dataclass(frozen=True, kw_only=True)
class Applicant:
    """A model that is to become the champion of the registered model `name`."""

    name: str
    label: str
    files: Path
    """A folder with its weights, and with its export if it is a logged model already."""
    dataset: str
    sweep: Any = None
    run: Any = None
    tags: dict[str, str] = field(default_factory=dict)


def from_trial(tracker: Tracker, sweep: Any, trial: str | None, scratch: Path) -> Applicant:
    """The named trial of a sweep, or else its best."""
    tags, sweep_name = sweep.data.tags, sweep.info.run_name
    if trial:
        runs = {run.info.run_name: run for run in trial_runs(tracker, sweep)}
        if not (run := runs.get(trial)):
            raise CalfnetError(f"{sweep_name} has no trial named {trial!r}{nearest(trial, runs)}")
        if run.info.status != "FINISHED":
            reason = run.data.tags.get("calfnet.reason") or f"it is {run.info.status}"
            raise CalfnetError(f"the trial {trial} did not finish, so it has no model: {reason}")
    elif tags.get("calfnet.best_run"):
        run = tracker.client.get_run(tags["calfnet.best_run"])
    else:
        reason = tags.get("calfnet.verdict") or f"it is {sweep.info.status}."
        raise CalfnetError(f"the sweep {sweep_name} has no model to promote: {reason}")
    if model_id := run.data.tags.get(MODEL_TAG):
        address = f"{tracker.client.get_logged_model(model_id).artifact_location}/{FILES}"
        uri = tracker.client.tracking_uri
        files = Path(download_artifacts(address, dst_path=str(scratch), tracking_uri=uri))
    else:
        files = _run_weights(tracker, run, scratch).parent
    params, metrics = run.data.params, run.data.metrics
    return Applicant(
        name=tags["calfnet.task"],
        label=run.info.run_name,
        files=files,
        dataset=tags["calfnet.dataset"],
        sweep=sweep,
        run=run,
        tags={"calfnet.sweep": sweep_name, "calfnet.trial": run.info.run_name}
        | {f"param.{name}": params[name] for name in TAGGED_PARAMS if name in params}
        | {f"metric.{name}": f"{metrics[name]:.6g}" for name in TAGGED_METRICS if name in metrics},
    )


def from_file(weights: Path, data: str, name: str, scratch: Path) -> Applicant:
    save_detector(load_detector(weights), scratch / "model" / WEIGHTS_FILE)
    version = import_dataset(open_store(), resolve_dataset(data))
    return Applicant(name=name, label=weights.name, files=scratch / "model", dataset=version)


def vet(tracker: Tracker, applicant: Applicant, champion: Any, force: bool) -> dict[str, Any]:
    """Compare its export with the champion, or else its dense parent, by the sweep's own rule.

    Gives the comparison. A model that is not accurate enough is refused, unless it is forced.
    """
    detector, dataset = load_detector(applicant.files / WEIGHTS_FILE), _dataset(applicant)
    name = f"the champion, version {champion.version}" if champion else "its dense parent"
    found, objection = None, ""
    try:
        found = _baseline(tracker, applicant, champion, partial(unseen, dataset, detector))
    except CalfnetError as error:
        objection = f"the model cannot be compared with {name}: {error}"
    if found and found.classes != detector.classes:
        raise CalfnetError(
            f"the model's classes are {', '.join(detector.classes)}, and those of {name} of"
            f" {applicant.name} are {', '.join(found.classes)}. What uses the champion would"
            " misread it. Use another task, which has a registered name of its own."
        )
    if not (export := applicant.files / ONNX_FILE).exists():
        # With no image to compare on, there is none to score its export on either.
        shape = export_shape(detector, dataset.sizes)
        checked_export(
            detector, "onnx", export, dataset=None if objection else dataset, camera=shape
        )
    result: dict[str, Any] = {"baseline": found and name}
    if found:
        held_out = found.held_out
        say(f"Comparing with {name} on {len(held_out.split('val'))} validation images.")
        files = (found.file, export)
        before, after = (flat_scores(open_predictor(file), held_out, "val") for file in files)
        for key in (key for key in before if key.startswith("val_map50/camera/")):
            images = before[key.replace("map50", "images", 1)]
            say(f"  {in_words(key, after, before)} before, on {images} images")
        misses = found.margins.shortfalls(after, before)
        losses = "; ".join(in_words(n, after, before) for n in misses if misses[n] > ROUNDING)
        objection = losses and f"the model scores below {name}: {losses}."
        result |= {"baseline_scores": before, "scores": after}
    if objection and not force:
        raise CalfnetError(f"{objection} To promote it all the same, add --force.")
    if objection:
        say(f"Forced, although {objection}")
    return result | {"objection": objection}


def register(tracker: Tracker, applicant: Applicant, comparison: dict[str, Any]) -> Any:
    """Make it a version, with where it came from and how it scored."""
    client, files = tracker.client, applicant.files
    digest = digest_of(files / WEIGHTS_FILE)
    if applicant.run:
        run_id = applicant.run.info.run_id
    else:
        run = tracker.open_run(EXPERIMENT, digest, applicant.label, params={"stage": "file"})
        run.log_dataset(applicant.name.removeprefix("calfnet-"), applicant.dataset)
        run.finish()
        run_id = run.id
    model = log_model(client, tracker.experiment_id(EXPERIMENT), run_id, applicant.label, files)
    (evidence := files.with_name("evidence") / FILES).mkdir(parents=True)
    (evidence / "comparison.json").write_text(json.dumps(comparison, indent=1))
    client.log_model_artifacts(model.model_id, str(files.with_name("evidence")))
    if versions.find_model(tracker, applicant.name) is None:
        client.create_registered_model(applicant.name)
    synthetic = load_detector(files / WEIGHTS_FILE).synthetic
    tags = {
        versions.WEIGHTS_TAG: digest,
        "calfnet.format": str(versions.FORMAT),
        "calfnet.dataset": applicant.dataset,
        "calfnet.synthetic": str(synthetic),
        "calfnet.forced": comparison["objection"] or "no",
    }
    origin = f" of the sweep {applicant.sweep.info.run_name}" if applicant.sweep else ""
    return client.create_model_version(
        applicant.name,
        model.artifact_location,  # MLflow would look for models:/ID in its default database.
        run_id,
        tags | applicant.tags,
        description=f"{applicant.label}{origin}{', trained on synthetic data' * synthetic}.",
        model_id=model.model_id,
    )


def _dataset(applicant: Applicant) -> Dataset:
    try:
        return stage_dataset(open_store(), applicant.dataset)
    except MissingObjectError as error:
        raise CalfnetError(
            f"{error} The sweep's dataset is in the store that it ran with: set the same "
            "CALFNET_STORE, or run `calfnet up --s3` or `calfnet down` as it was then."
        ) from error


class _Baseline(NamedTuple):
    file: Path
    classes: tuple[str, ...]
    held_out: Dataset
    margins: Margins


def _baseline(
    tracker: Tracker, applicant: Applicant, champion: Any, unseen_by: Callable[[Detector], Dataset]
) -> _Baseline | None:
    """The first model of a task has none, unless it comes from a sweep."""
    scratch, margins = applicant.files.with_name("baseline"), dict[str, Any]()
    if champion:
        detector = load_detector(versions.weights_of(tracker, champion))
        # Format 1 weights do not say what they trained on, but their version's tag does.
        if not detector.record.complete and (version := champion.tags.get("calfnet.dataset")):
            detector = trained_on(detector, read_version(open_store(), version))
        file = versions.file_of(tracker, champion, ONNX_FILE, scratch)
    elif applicant.sweep:
        (dense,) = (r for r in trial_runs(tracker, applicant.sweep) if r.info.run_name == "dense")
        detector = load_detector(file := _run_weights(tracker, dense, scratch))
        asked = {key.removeprefix("best."): v for key, v in applicant.sweep.data.params.items()}
        margins = {f.name: float(asked[f.name]) for f in fields(Margins) if f.name in asked}
    else:
        return None
    return _Baseline(file, detector.classes, unseen_by(detector), Margins(**margins))


def _run_weights(tracker: Tracker, run: Any, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    name = f"model/{WEIGHTS_FILE}"
    return Path(tracker.client.download_artifacts(run.info.run_id, name, str(folder)))

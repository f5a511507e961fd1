"""A sweep's best model on its way into the registry: fetched, vetted, registered."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from calfnet.data.dataset import Dataset, Sample
from calfnet.deploy.export import MAX_DROP, checked_export
from calfnet.deploy.regression import Comparison, compare, unseen
from calfnet.errors import CalfnetError
from calfnet.evaluation.accuracy import match
from calfnet.evaluation.predictor import torch_predictor
from calfnet.models.detector import Detector
from calfnet.models.weights import load_detector
from calfnet.progress import say
from calfnet.store import versions
from calfnet.store.datasets import read_version, stage_dataset
from calfnet.store.objects import MissingObjectError, open_store
from calfnet.store.packaging import package_model
from calfnet.store.tracking import Tracker


@dataclass(frozen=True, kw_only=True)
class Candidate:
    task: str
    sweep: Any
    run: Any
    weights: Path
    digest: str
    detector: Detector
    scratch: Path

    def dataset(self) -> Dataset:
        try:
            return stage_dataset(open_store(), self.sweep.data.tags["calfnet.dataset"])
        except MissingObjectError as error:
            raise CalfnetError(
                f"{error} The sweep's dataset is in the store that it ran with: set the same "
                "CALFNET_STORE, or run `calfnet up --s3` or `calfnet down` as it was then."
            ) from error


@dataclass(frozen=True, kw_only=True)
class Verdict:
    baseline: str
    comparisons: list[Comparison]
    objection: str
    """Why the candidate would have been refused, had it not been forced."""


@contextmanager
def fetch_candidate(tracker: Tracker, sweep: Any) -> Iterator[Candidate]:
    tags = sweep.data.tags
    if not tags.get("calfnet.best_run"):
        reason = tags.get("calfnet.verdict") or f"it is {sweep.info.status}."
        raise CalfnetError(f"the sweep {sweep.info.run_name} has no model to promote: {reason}")
    with tempfile.TemporaryDirectory() as scratch:
        weights = _run_weights(tracker, tags["calfnet.best_run"], Path(scratch))
        yield Candidate(
            task=tags["calfnet.task"],
            sweep=sweep,
            run=tracker.client.get_run(tags["calfnet.best_run"]),
            weights=weights,
            digest=versions.digest_of(weights),
            detector=load_detector(weights),
            scratch=Path(scratch),
        )


def vet(tracker: Tracker, candidate: Candidate, champion: Any | None, force: bool) -> Verdict:
    """Compare with the champion, or else the dense parent. Refuse a regression unless forced."""
    if champion:
        name = f"the champion, version {champion.version}"
        weights, margins = versions.weights_of(tracker, champion), {}
    else:
        name = "its dense parent"
        parent = candidate.sweep.data.tags["calfnet.dense_run"]
        weights = _run_weights(tracker, parent, candidate.scratch)
        margins = candidate.sweep.data.params  # What the user asked of the sweep holds here too.
    margin = float(margins.get("best.max_drop", MAX_DROP))
    class_margin = float(margins.get("best.max_class_drop", 0))
    baseline = load_detector(weights)
    if baseline.classes != candidate.detector.classes:
        raise CalfnetError(
            f"the model's classes are {', '.join(candidate.detector.classes)}, and those of {name} "
            f"of {candidate.task} are {', '.join(baseline.classes)}. What uses the champion would "
            "misread it. Run the sweep for another task, which has a registered name of its own."
        )
    dataset = candidate.dataset()
    samples = _unseen_by(champion, dataset) if champion else dataset.split("val")
    comparisons: list[Comparison] = []
    if any(sample.boxes for sample in samples):
        say(f"Comparing with {name} on {len(samples)} validation images.")
        before, after = (
            match(torch_predictor(detector), samples, dataset.classes)
            for detector in (baseline, candidate.detector)
        )
        comparisons = compare(before, after, dataset.classes, margin, class_margin)
        losses = "; ".join(
            f"{row.part} from {row.baseline:.3f} to {row.candidate:.3f} ({row.images} images)"
            for row in comparisons
            if row.regressed
        )
        objection = losses and f"the model's mAP50 is below that of {name}: {losses}."
    else:
        objection = (
            f"the model cannot be compared with {name}, which trained on all of its validation "
            "recordings, or on a dataset that this store lacks. Label a new recording."
        )
    if objection and not force:
        raise CalfnetError(f"{objection} To promote it all the same, add --force.")
    if objection:
        say(f"Forced, although {objection}")
    return Verdict(baseline=name, comparisons=comparisons, objection=objection)


def register(tracker: Tracker, candidate: Candidate, verdict: Verdict) -> Any:
    """Log the model and make it a version, with where it came from and how it scored."""
    files, model = candidate.scratch / "model", candidate.scratch / "packaged"
    export = checked_export(
        candidate.detector, "onnx", files / "model.onnx", dataset=candidate.dataset()
    )
    shutil.copyfile(candidate.weights, files / versions.WEIGHTS_FILE)
    (files / "comparison.json").write_text(json.dumps(asdict(verdict), indent=1))
    run, sweep = candidate.run, candidate.sweep
    tags = {
        versions.WEIGHTS_TAG: candidate.digest,
        "calfnet.format": str(versions.FORMAT),
        "calfnet.sweep": sweep.info.run_name,
        "calfnet.dataset": sweep.data.tags["calfnet.dataset"],
        "calfnet.dense_run": sweep.data.tags["calfnet.dense_run"],
        "calfnet.synthetic": str(candidate.detector.synthetic),
        "calfnet.classes": json.dumps(candidate.detector.classes, ensure_ascii=False),
        "calfnet.forced": verdict.objection or "no",
        **{f"param.{name}": value for name, value in run.data.params.items()},
        **{f"metric.{name}": f"{value:.10g}" for name, value in run.data.metrics.items()},
        "metric.onnx_val_map50": f"{export.map50:.10g}",
    }
    package_model(files, model, tags)
    client = tracker.client
    logged = client.create_logged_model(
        run.info.experiment_id, "detector", run.info.run_id, params=run.data.params
    )
    client.log_model_artifacts(logged.model_id, str(model))
    client.finalize_logged_model(logged.model_id, "READY")
    if versions.find_model(tracker, candidate.task) is None:
        client.create_registered_model(candidate.task)
    origin = ", trained on synthetic data" if candidate.detector.synthetic else ""
    return client.create_model_version(
        candidate.task,
        logged.artifact_location,  # MLflow would look for models:/ID in its default database.
        run.info.run_id,
        tags,
        description=f"The best model of the sweep {sweep.info.run_name}{origin}.",
        model_id=logged.model_id,
    )


def _unseen_by(champion: Any, dataset: Dataset) -> list[Sample]:
    version = champion.tags["calfnet.dataset"]
    try:
        theirs = dataset if version == dataset.version else read_version(open_store(), version)
    except MissingObjectError:
        return []
    return unseen(dataset, theirs)


def _run_weights(tracker: Tracker, run_id: str, scratch: Path) -> Path:
    folder = tempfile.mkdtemp(dir=scratch)
    return Path(tracker.client.download_artifacts(run_id, f"model/{versions.WEIGHTS_FILE}", folder))

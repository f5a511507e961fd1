"""What a sweep knows of its trials, and that record in the store."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from calfnet.errors import CalfnetError
from calfnet.evaluation.margins import class_keys
from calfnet.store.checksums import read_json, write_json
from calfnet.store.datasets import read_version
from calfnet.store.interface import Store
from calfnet.sweep.recipe import Goal

FORMAT_VERSION = 2
Metrics = dict[str, float]
Point = dict[str, Any]
"""One value for each setting that is searched."""


@dataclass(frozen=True, kw_only=True)
class Output:
    """What a finished stage leaves. Files are named by their SHA-256."""

    weights: str
    onnx: str = ""
    metrics: Metrics
    history: list[Metrics] = field(default_factory=list)
    scales: list[int] = field(default_factory=list)
    """A histogram of its BatchNorm scales, in hundredths."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    """A worker's report on the trial of this name. An output or a failure ends the trial."""

    trial: str
    place: str = ""
    stage: str = ""
    """The key of a stage that it has begun."""
    epochs: list[Metrics] = field(default_factory=list)
    output: Output | None = None
    failure: str = ""
    out_of_memory: bool = False


@dataclass(kw_only=True)
class Trial:
    name: str
    kind: str
    """dense, sparse or pruned."""
    settings: Point = field(default_factory=dict)
    parent: str = ""
    state: Literal["waiting", "running", "finished", "stopped", "failed"] = "waiting"
    reason: str = ""
    """Why it was stopped, or failed."""
    weights: str = ""
    """Only a finished trial has a model, so no other can rank."""
    onnx: str = ""
    metrics: Metrics = field(default_factory=dict)
    """The latest value of each."""
    curve: list[tuple[int, float]] = field(default_factory=list)
    """Each validated epoch, and its mean of mAP50 and mAP50-95. Epoch 0 is the refit."""
    stages: list[str] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    """The nodes and GPUs that it has run on."""


@dataclass(kw_only=True)
class Sweep:
    key: str
    name: str
    run_id: str = ""
    url: str | None = None
    data: str = ""
    dataset: str
    """The version in the store of the data of that name."""
    synthetic: bool
    goal: Goal
    """With the runtime, precision and threads that the finalists were last timed in."""
    trials: list[Trial] = field(default_factory=list)
    starts: list[str] = field(default_factory=list)
    """The weights that it began with."""
    space: dict[str, list[Any]] = field(default_factory=dict)
    """The values and ranges of each setting that is searched."""
    profile: dict[str, Any] | None = None
    cost: str = "latency_ms"
    """The metric that the best model has the least of."""
    device: str = ""
    """What the finalists were timed on."""
    best_name: str = ""
    front: tuple[str, ...] = ()
    """The finalists that no other matches in accuracy, latency and size."""
    verdict: str = ""
    weights: Path | None = None
    """The best model's file on this machine."""

    def trial(self, name: str) -> Trial | None:
        return next((trial for trial in self.trials if trial.name == name), None)

    def begin(self, name: str, kind: str, settings: Point, parent: str = "") -> Trial:
        """The trial of this name, which is running unless it has ended."""
        if not (trial := self.trial(name)):
            self.trials.append(
                trial := Trial(name=name, kind=kind, settings=settings, parent=parent)
            )
        trial.state = "running" if trial.state == "waiting" else trial.state
        return trial

    @property
    def best(self) -> Trial | None:
        return self.trial(self.best_name)

    @property
    def dense(self) -> Trial:
        return self.trial("dense") or Trial(name="dense", kind="dense")

    @property
    def pruned(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.kind in ("pruned", "screened")]

    @property
    def finalists(self) -> list[Trial]:
        """The dense one first."""
        return [trial for trial in self.trials if "finalist" in trial.metrics]


def stored_form(sweep: Sweep) -> dict[str, Any]:
    return asdict(replace(sweep, weights=None))


def write_sweep(store: Store, fields: dict[str, Any]) -> None:
    write_json(store, f"sweeps/{fields['key']}.json", fields, FORMAT_VERSION)


def read_sweep(store: Store, key: str) -> Sweep | None:
    if not (fields := read_json(store, f"sweeps/{key}.json", FORMAT_VERSION)):
        return None
    if "result" in fields:
        return fields["result"] and _from_version_1(store, key, fields["result"])
    fields["goal"] = Goal(**fields["goal"])
    fields["trials"] = [Trial(**trial) for trial in fields["trials"]]
    return Sweep(**fields)


def sweep_of(store: Store, run: Any) -> Sweep:
    """The record of the sweep whose parent run in MLflow is `run`."""
    if sweep := read_sweep(store, run.data.tags["calfnet.key"]):
        return sweep
    raise CalfnetError(
        f"{store.uri} holds no trials of the sweep {run.info.run_name}. Set CALFNET_STORE to the"
        " store that it ran with."
    )


def _from_version_1(store: Store, key: str, result: dict[str, Any]) -> Sweep:
    """Its trials held whole stages, and its metrics named classes by number."""
    first = result["trials"][0]["stage"]
    classes = class_keys(read_version(store, first["dataset"]).classes).values()
    names = {
        f"{split}_map50/class/{label}": f"{split}_map50/class/{name}"
        for split in ("val", "test")
        for label, name in enumerate(classes)
    }
    trials: list[Trial] = []
    for old in result["trials"]:
        stage, chosen = old["stage"], ("sp", "sr", "method", "drop", "imgsz")
        values = old["candidate"] or [1, stage["sr"], None, stage["drop"], stage["imgsz"]]
        cut = stage["cut"] and ("pruned" if stage["training"]["epochs"] else "screened")
        trials.append(
            Trial(
                kind=cut or ("sparse" if trials else "dense"),
                settings={n: v for n, v in zip(chosen, values, strict=True) if v or n == "sr"},
                weights=(old["output"] or {}).get("weights", ""),
                metrics={names.get(name, name): value for name, value in old["metrics"].items()},
                **{name: old[name] for name in ("name", "state", "reason", "places")},
            )
        )
    goal = Goal(**result["goal"], precision="fp32")
    kept = ("name", "run_id", "url", "synthetic", "device", "front", "verdict")
    return Sweep(
        **{name: result[name] for name in kept},
        key=key,
        dataset=first["dataset"],
        goal=goal,
        trials=trials,
        starts=[first["parent"]],
        cost="gflops" if goal.objective == "gflops" else "latency_ms",
        best_name=result["verdict"].partition("Best: ")[2].partition(",")[0],
    )

"""MLflow runs that are found again by key, and whose records outlast an outage."""

import functools
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from filelock import FileLock

from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.progress import say
from calfnet.store.logged_models import log_model
from calfnet.store.outbox import Outbox
from calfnet.store.servers import running_server

Status = Literal["FINISHED", "FAILED", "KILLED"]
EXPERIMENT = "calfnet"
"""Where sweeps are recorded."""
EXPERIMENT_KIND = ("mlflow.experimentKind", "custom_model_development")
OUTBOX_FORMAT = 1
OUTAGE_SECONDS = 600
# Errors that sending a record again cannot mend.
REFUSALS = {"BAD_REQUEST", "INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST"}
CLIENT_SETTINGS = {
    # MLflow's own retries take minutes a call, and may create a run twice.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_UV_AUTO_DETECT": "false",  # or a model would take the working folder's lock file
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def local_folder() -> Path:
    """The database and artifacts that the embedded mode and the server of `calfnet up` share."""
    return home() / "mlflow"


def local_database() -> str:
    return f"sqlite:///{local_folder() / 'mlflow.db'}"


@dataclass(frozen=True, kw_only=True)
class Run:
    """A run's address. Its methods return at once if MLflow is away, and lose nothing."""

    uri: str
    experiment: str
    key: str
    """A digest of the caller's key and of its parent's."""
    name: str
    parent: "Run | None"

    @property
    def id(self) -> str:
        """MLflow's id. Only for a run opened during an outage does this wait for its end."""
        return _tracker(self.uri).id_of(self)

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        now = time.time_ns() // 1_000_000
        self._post(metrics=[(name, float(value), now, step) for name, value in metrics.items()])

    def log_params(self, params: Mapping[str, Any]) -> None:
        self._post(params={name: str(value) for name, value in params.items()})

    def set_tags(self, tags: Mapping[str, Any]) -> None:
        self._post(tags={name: str(value) for name, value in tags.items()})

    def log_file(self, path: Path, folder: str = "") -> None:
        self._post(Path(path), folder=folder)

    def log_model(self, files: Path) -> None:
        """Log the folder that `logged_models.log_model` takes."""
        self._post(files, model=self.name)

    def log_dataset(self, name: str, version: str) -> None:
        self._post(dataset=[name, version])

    def finish(self, status: Status = "FINISHED", reason: str = "") -> None:
        self._post(status=status, reason=reason, ended=time.time_ns() // 1_000_000)

    def _lineage(self) -> list[tuple[str, str]]:
        return [*(self.parent._lineage() if self.parent else []), (self.key, self.name)]

    def _post(self, attachment: Path | None = None, **record: Any) -> None:
        message = {"experiment": self.experiment, "lineage": self._lineage(), **record}
        _tracker(self.uri).outbox.post(message, attachment)


class Tracker:
    """A connection to MLflow. Get it from `connect_tracking`."""

    def __init__(self, address: str) -> None:
        self.uri = _without_password(address)
        self.shared = urlsplit(address).scheme not in ("", "file", "sqlite")
        """Whether it is a server rather than a file of this machine."""
        self._local = address in (local_database(), _local_server())
        self._ids: dict[str, str] = {}
        self._latest: dict[tuple[str, str], tuple[int, float]] = {}
        """The last step and value of each metric that a run had when it was found again."""
        for name, value in CLIENT_SETTINGS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        local_folder().mkdir(parents=True, exist_ok=True)
        # The first client of a new database creates its tables.
        with self.explained(), FileLock(local_folder() / "lock"):
            self.client = MlflowClient(address, address)
        name = f"v{OUTBOX_FORMAT}-{'local' if self._local else _digest(self.uri)}"
        self.outbox = Outbox(local_folder() / "outbox" / name, "MLflow", self._deliver, self._probe)

    def open_run(
        self,
        experiment: str,
        key: str,
        name: str,
        parent: Run | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> Run:
        """Reopen the run with this key under this parent, or create it."""
        digest = _digest(experiment, parent.key if parent else "", key)
        run = Run(uri=self.uri, experiment=experiment, key=digest, name=name, parent=parent)
        if parent is None:
            with self.explained():
                self._find_or_create(experiment, run._lineage())
        run._post(status="RUNNING", reason="", ended=None)
        if tags:
            run.set_tags(tags)
        if params:
            run.log_params(params)
        return run

    def address_of(self, found: Any, parent: Run | None = None) -> Run:
        """The address of one of the experiment's runs that a search has found."""
        key, name = found.data.tags["calfnet.run_key"], found.info.run_name
        return Run(uri=self.uri, experiment=EXPERIMENT, key=key, name=name, parent=parent)

    def close_children(self, parent: Run, status: Status) -> None:
        """End those of the parent's children that are still running."""
        parent._post(children=status)

    def run_url(self, run: Run) -> str | None:
        """The run's page, if a server shows one."""
        return self.page(run.experiment, f"runs/{run.id}")

    def page(self, experiment: str, path: str = "runs") -> str | None:
        """A page of an experiment, in the UI's view for training rather than that for GenAI."""
        if not self.uri.startswith("http"):
            return None
        route = f"experiments/{self.experiment_id(experiment)}/{path}"
        return f"{self.uri.rstrip('/')}/#/{route}?workflowType=machine_learning"

    def id_of(self, run: Run) -> str:
        if run.key not in self._ids:
            self.outbox.wait(OUTAGE_SECONDS)
        with self.explained():
            return self._find_or_create(run.experiment, run._lineage())

    def search(self, experiment_id: str, condition: str) -> Iterator[Any]:
        """All runs that meet a condition, which must hold no text of the user's."""
        return every_page(self.client.search_runs, [experiment_id], condition)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn a failed call of MLflow's into a `CalfnetError`."""
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            yield
        except (MlflowException, SQLAlchemyError, OSError) as error:
            raise CalfnetError(
                f"Cannot use MLflow at {self.uri}: {_cause(error)} "
                "Check that it runs, and MLFLOW_TRACKING_URI and its credentials."
            ) from error

    def experiment_id(self, name: str) -> str:
        if name not in self._ids:
            found = self.client.get_experiment_by_name(name) or self._new_experiment(name)
            if found.lifecycle_stage != "active":
                raise CalfnetError(
                    f"The MLflow experiment {name} was deleted. Bring it back with "
                    f"`mlflow experiments restore -x {found.experiment_id}`."
                )
            self._ids[name] = found.experiment_id
        return self._ids[name]

    def _new_experiment(self, name: str) -> Any:
        from mlflow.exceptions import MlflowException

        # The embedded mode has no server to proxy artifacts, so these go to their folder.
        location = local_folder() / "artifacts" / _digest(name)
        try:
            self.client.create_experiment(
                name,
                location.as_uri() if self._local else None,
                dict([EXPERIMENT_KIND]),
            )
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another machine was quicker.
                raise
        return self.client.get_experiment_by_name(name)

    def _find_or_create(self, experiment: str, lineage: list[tuple[str, str]]) -> str:
        key, name = lineage[-1]
        if key not in self._ids:
            tags = {"calfnet.run_key": key}
            if lineage[:-1]:
                tags["mlflow.parentRunId"] = self._find_or_create(experiment, lineage[:-1])
            condition = " and ".join(f"tags.`{tag}` = '{value}'" for tag, value in tags.items())
            with FileLock(local_folder() / "lock"):
                experiment_id = self.experiment_id(experiment)
                run = next(self.search(experiment_id, condition), None)
                run = run or self.client.create_run(experiment_id, tags=tags, run_name=name)
            for metric in run.data.to_proto().metrics:
                self._latest[run.info.run_id, metric.key] = metric.step, metric.value
            self._ids[key] = run.info.run_id
        return self._ids[key]

    def _deliver(self, message: dict[str, Any], attachment: Path | None) -> None:
        from mlflow.exceptions import MlflowException

        try:
            run_id = self._find_or_create(message["experiment"], message["lineage"])
            self._apply(run_id, message, attachment)
        except Exception as error:
            if not (isinstance(error, MlflowException) and error.error_code in REFUSALS):
                raise CalfnetError(_cause(error)) from error
            say(f"MLflow refused a record of {message['lineage'][-1][1]}: {error.message}")

    def _probe(self) -> None:
        """A write that changes nothing, since a full or locked database still answers reads."""
        experiment = self.client.get_experiment_by_name(EXPERIMENT)
        if experiment and experiment.lifecycle_stage == "active":
            self.client.set_experiment_tag(experiment.experiment_id, *EXPERIMENT_KIND)

    def _is_new(self, run_id: str, name: str, value: float, _time: int, step: int) -> bool:
        """A resumed trial reports its earlier epochs again, and a curve should have each once."""
        last_step, last_value = self._latest.get((run_id, name), (-1, 0))
        return step > last_step or (step == last_step and value != last_value)

    def _apply(self, run_id: str, message: dict[str, Any], attachment: Path | None) -> None:
        from mlflow.entities import Dataset, DatasetInput, Metric, Param, RunTag

        match message:
            case {"metrics": metrics}:
                new = [Metric(*metric) for metric in metrics if self._is_new(run_id, *metric)]
                self.client.log_batch(run_id, metrics=new)
            case {"params": params}:
                self.client.log_batch(run_id, params=[Param(*item) for item in params.items()])
            case {"tags": tags}:
                self.client.log_batch(run_id, tags=[RunTag(*item) for item in tags.items()])
            case {"folder": folder}:
                self.client.log_artifact(run_id, str(attachment), folder or None)
            case {"model": name} if attachment:
                experiment = self.experiment_id(message["experiment"])
                log_model(self.client, experiment, run_id, name, attachment)
            case {"dataset": [name, version]}:
                source = json.dumps({"uri": version})
                dataset = Dataset(name, version, "local", source)
                self.client.log_inputs(run_id, [DatasetInput(dataset, [])])
            case {"status": status, "reason": reason, "ended": ended}:
                self.client.set_tag(run_id, "calfnet.reason", reason[:5000])
                self.client.set_terminated(run_id, status, ended)
            case {"children": status}:
                running = f"tags.mlflow.parentRunId = '{run_id}' and status = 'RUNNING'"
                for child in list(self.search(self.experiment_id(message["experiment"]), running)):
                    self.client.set_terminated(child.info.run_id, status)


def connect_tracking() -> Tracker:
    """MLFLOW_TRACKING_URI, else the server of `calfnet up`, else SQLite under calfnet's home."""
    address = os.environ.get("MLFLOW_TRACKING_URI") or _local_server() or local_database()
    tracker = _tracker(_without_password(address))
    with tracker.explained():
        tracker.client.search_experiments(max_results=1)
    tracker.outbox.send()
    return tracker


def every_page(search: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """All results of one of the client's searches."""
    page = search(*arguments)
    yield from page
    while page.token:
        page = search(*arguments, page_token=page.token)
        yield from page


def _tracker(uri: str) -> Tracker:
    """The process's tracker for an address. Its password comes from this process's variables."""
    named = os.environ.get("MLFLOW_TRACKING_URI", "")
    return _cached_tracker(named if _without_password(named) == uri else uri, home())


@functools.cache
def _cached_tracker(address: str, _home: Path) -> Tracker:
    return Tracker(address)


def _local_server() -> str | None:
    server = running_server("mlflow")
    return server.url if server else None


def _without_password(address: str) -> str:
    credentials, at, _ = urlsplit(address).netloc.rpartition("@")
    return address.replace(credentials + at, "", 1)


def _cause(error: BaseException) -> str:
    """The first line of the innermost error, which names the fault rather than the request."""
    while error.__cause__ or error.__context__:
        error = error.__cause__ or error.__context__  # type: ignore[assignment]
    line = (str(error) or type(error).__name__).splitlines()[0][:300].rstrip(".")
    named = os.environ.get("MLFLOW_TRACKING_URI", "")
    return line.replace(named, _without_password(named)) + "."


def _digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

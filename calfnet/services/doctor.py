"""Checks of a set-up, from the driver and from a worker on each node of the cluster."""

import tempfile
import uuid
from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple

import ray

from calfnet.errors import CalfnetError
from calfnet.services.cluster import ask_autoscaler, check_shared, connect_ray
from calfnet.services.gpus import SEE_ALL_GPUS, node_gpus
from calfnet.services.nodes import node_name, on_node
from calfnet.store.interface import MissingObjectError
from calfnet.store.objects import open_store
from calfnet.store.tracking import connect_tracking

NODE_SECONDS = 120
PACKAGES = ("calfnet", "torch")


class Finding(NamedTuple):
    where: str
    part: str
    ok: bool
    detail: str


def examine() -> list[Finding]:
    """Nodes are examined only once the driver is sound, so that one fault is reported once."""
    findings = [_try("driver", "store", _store), _try("driver", "MLflow", _artifacts)]
    if all(finding.ok for finding in findings):
        findings.append(_try("driver", "Ray", _ray))
    if all(finding.ok for finding in findings):
        findings += _examine_nodes()
    return findings


def _try(where: str, part: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(where, part, True, check())
    except CalfnetError as error:
        return Finding(where, part, False, str(error))


def _store() -> str:
    store = open_store()
    store.check()
    return store.uri


def _artifacts() -> str:
    """A server may well take metrics and refuse files."""
    tracker = connect_tracking()
    run = tracker.open_run("calfnet-doctor", "doctor", "doctor")
    try:
        with tempfile.TemporaryDirectory() as folder:
            tracker.client.log_text(run.id, "calfnet", "check.txt")
            tracker.client.download_artifacts(run.id, "check.txt", folder)
    except Exception as error:  # Each kind of artifact store raises its own.
        raise CalfnetError(
            f"{tracker.uri} takes runs but no files ({type(error).__name__}). Start the server "
            "with --artifacts-destination, and give it the keys of that store."
        ) from error
    finally:
        run.finish()
    return tracker.uri


def _ray() -> str:
    connect_ray()
    check_shared(open_store(), connect_tracking())
    if not (ray.cluster_resources().get("CPU") or ask_autoscaler("CPU")):
        raise CalfnetError("no node of the Ray cluster offers a CPU. Start a worker.")
    offered = ray.cluster_resources()
    return f"{offered['CPU']:g} CPUs and {offered.get('GPU', 0):g} GPUs"


def _examine_nodes() -> list[Finding]:
    store, key = open_store(), f"check-{uuid.uuid4().hex}"
    expected = (store.uri, key, connect_tracking().uri, _versions())
    nodes = [node for node in ray.nodes() if node["Alive"]]
    findings = []
    store.write(key, b"calfnet")
    try:
        visits = {}
        for node in nodes:
            where = node_name(node["NodeManagerAddress"], node["NodeID"])
            visits[where] = (
                on_node(node["NodeID"], _examine_node)
                .options(max_retries=0, runtime_env=SEE_ALL_GPUS)
                .remote(where, node["Resources"].get("GPU", 0), *expected)
            )
        for where, answer in visits.items():
            try:
                findings += ray.get(answer, timeout=NODE_SECONDS)
            except ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                detail = f"calfnet does not run there: {cause} Install the driver's version."
                findings.append(Finding(where, "calfnet", False, detail))
    finally:
        store.delete([key])
    return findings


def _examine_node(
    where: str, gpus: float, store: str, key: str, tracking: str, versions: str
) -> list[Finding]:
    return [
        _try(where, "calfnet", lambda: _same("software", _versions(), versions)),
        _try(where, "GPUs", lambda: _gpus(gpus)),
        _try(where, "store", lambda: _same_store(store, key)),
        _try(where, "MLflow", lambda: _same("MLflow", connect_tracking().uri, tracking)),
    ]


def _versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in PACKAGES)


def _same(what: str, found: str, expected: str) -> str:
    if found != expected:
        raise CalfnetError(f"this node's {what} is {found}. Give it the driver's: {expected}.")
    return found


def _same_store(uri: str, key: str) -> str:
    store = open_store(uri)
    try:
        store.read(key)
    except MissingObjectError as error:
        raise CalfnetError(
            f"{uri} is another store here than on the driver. Set the same AWS_ENDPOINT_URL."
        ) from error
    store.check()
    return uri


def _gpus(offered: float) -> str:
    import torch

    if not offered and torch.cuda.is_available():
        return f"{torch.cuda.device_count()} present, which Ray does not offer to trials"
    return ", ".join(node_gpus(offered)) or "none: trials use the CPU"

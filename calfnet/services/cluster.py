"""Joining a Ray cluster, or starting one on loopback. This uses Ray's internals."""

import logging
import os
import re
import site
import socket
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray._common.utils import get_ray_address_file
from ray._private import parameter, ray_constants, worker
from ray._private.node import Node
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import AutoscalingState, GetClusterStatusReply
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from calfnet.errors import CalfnetError
from calfnet.progress import say
from calfnet.store.interface import Store
from calfnet.store.servers import running_server
from calfnet.store.tracking import Tracker

# A new machine boots, and pulls an image of several gigabytes.
WAIT_VARIABLE, WAIT_MINUTES = "CALFNET_WORKER_WAIT_MINUTES", 30

_start_dashboard = Node.start_api_server
_print_logs = worker.print_worker_logs


def connect_ray() -> None:
    """Join RAY_ADDRESS, which a submitted job has, or the head of `calfnet up`, or start Ray."""
    worker.print_worker_logs = _print_to_stderr
    if ray.is_initialized():
        return
    head = running_server("ray")
    own = head.details["address"] if head else "local"
    address = os.environ.get("RAY_ADDRESS") or own
    if address == "local":
        start_local_ray()
        return
    if address == own:
        _stay_on_loopback()
    try:
        _check_reachable(address)
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise CalfnetError(
            f"Cannot join the Ray cluster at {address}: {error}. Set RAY_ADDRESS to a head's "
            "host:port and use its token, or unset it to run on this machine."
        ) from error


def check_shared(store: Store, tracker: Tracker) -> None:
    """Refuse files of one machine on a cluster of several."""
    if sum(node["Alive"] for node in ray.nodes()) == 1 and not is_autoscaler_v2():
        return
    if not store.shared:
        raise CalfnetError(
            f"the Ray cluster has several nodes, which cannot share the folder {store.uri}."
            " Set CALFNET_STORE to s3://bucket/prefix on each."
        )
    if not tracker.shared:
        raise CalfnetError(
            f"the Ray cluster has several nodes, and runs would stay in {tracker.uri} on this"
            " one. Set MLFLOW_TRACKING_URI to a server."
        )


def ask_autoscaler(resource: str) -> bool:
    """Wait for a worker with a CPU or a GPU. False if the cluster has no way to start one."""
    if not is_autoscaler_v2():
        return False
    setting = os.environ.get(WAIT_VARIABLE) or WAIT_MINUTES
    try:
        minutes = float(setting)
    except ValueError:
        raise CalfnetError(f"{WAIT_VARIABLE} is {setting!r}, but must be a number.") from None
    say(f"Asking the autoscaler for a worker with a {resource}, for up to {minutes:g} minutes.")
    # Unlike `request_resources`, a waiting task is a demand that ends with its driver.
    amounts = {"num_cpus": 0, f"num_{resource.lower()}s": 1}
    demand = ray.remote(**amounts)(lambda: None).remote()
    deadline, told = time.monotonic() + 60 * minutes, set()
    while not ray.wait([demand], timeout=1)[0]:
        status = internal_kv_get_gcs_client().get_cluster_status()
        state = GetClusterStatusReply.FromString(status).autoscaling_state
        # What a machine of your own offers is unknown until it has joined.
        is_starting = state.pending_instances or state.pending_instance_requests
        infeasible = [each.resources_bundle for each in state.infeasible_resource_requests]
        if {resource: 1} in infeasible and not is_starting:
            ray.cancel(demand)
            return False
        news = _autoscaler_news(state)
        if time.monotonic() > deadline:
            ray.cancel(demand)
            raise CalfnetError(
                f"no worker with a {resource} joined in {minutes:g} minutes: {news}. The head's"
                f" `ray status -v` and monitor.log tell more. {WAIT_VARIABLE} sets the wait."
            )
        if news not in told:
            told.add(news)
            say(f"Waiting for a worker: {news}.")
    return True


def _autoscaler_news(state: AutoscalingState) -> str:
    if state.pending_instances:
        machine = state.pending_instances[0]
        return f"a node of type {machine.ray_node_type_name} is being set up ({machine.details})"
    if state.failed_instance_requests:
        failure = max(state.failed_instance_requests, key=lambda each: each.failed_ts)
        # The state leaves out the cloud's answer, which only the head's log holds.
        log = Path(worker.global_worker.node.get_logs_dir_path(), "monitor.log")
        text = log.read_text(errors="replace") if log.exists() else ""
        *_, cause = (
            failure.reason,
            *re.findall(r"Failed to launch \d+ nodes of type \S+: (.+)", text),
        )
        return f"a node of type {failure.ray_node_type_name} could not be started ({cause})"
    if state.pending_instance_requests:
        return "the autoscaler has asked for a machine"
    return "the autoscaler has not asked for a machine"


def start_local_ray(dashboard_port: int | None = None, **options: Any) -> None:
    """Start a cluster of this machine alone, which ends with this process."""
    _stay_on_loopback()
    # Even without a dashboard, Ray starts its process, to ask which cloud it runs on.
    start_dashboard = _start_dashboard_offline if dashboard_port else mock.Mock()
    # On its fixed port, the agent that runs jobs could not start beside another Ray.
    parameters = partial(parameter.RayParams, dashboard_agent_listen_port=0)
    with (
        mock.patch.object(Node, "start_api_server", start_dashboard),
        mock.patch.object(parameter, "RayParams", parameters),
    ):
        ray.init(
            "local",
            include_dashboard=bool(dashboard_port),
            dashboard_port=dashboard_port,
            logging_level=logging.WARNING,
            **options,
        )


def address_file() -> Path:
    """Where the `ray` command looks for a cluster when it is given none."""
    return Path(get_ray_address_file(None))


def _print_to_stderr(batch: dict[str, Any], _: Any, *rest: Any) -> None:
    """Workers' and the autoscaler's lines come at any time, and standard output holds results."""
    # Where there is no dashboard, this actor of Ray Train's fails loudly and harmlessly.
    if batch.get("actor_name") != "PlacementGroupCleaner":
        _print_logs(batch, sys.stderr, *rest)


def _stay_on_loopback() -> None:
    # Otherwise Ray turns 127.0.0.1 into the machine's outside address, and listens there.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False


def _start_dashboard_offline(node: Node, **options: Any) -> None:
    """The dashboard calls cloud metadata addresses only if `~/ray_bootstrap_config.yaml` is
    absent, not if it cannot be opened. So this one process gets a home that is no folder."""
    variables = {"HOME": os.devnull, "PYTHONUSERBASE": site.getuserbase()}
    token = Path.home() / ".ray" / "auth_token"
    if token.exists():
        variables["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))
    with mock.patch.dict(os.environ, variables):
        _start_dashboard(node, **options)


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address.startswith("http"):
        raise ValueError("that is a dashboard's address, which only `ray job submit` takes")
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.port:
        socket.create_connection((parts.hostname, parts.port), timeout=5).close()

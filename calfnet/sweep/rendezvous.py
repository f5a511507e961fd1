"""Joining the workers of a Ray Train run into PyTorch's process group.

Ray's own PyTorch backend listens on every address of a machine, with no credentials, and takes
NCCL for any GPU that Ray offers. This one listens where the node's Ray does.
"""

import os
import socket
from datetime import timedelta

import psutil
import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero
from torch import distributed

from calfnet.hardware import best_device
from calfnet.training.team import Team

# Members wait for each other this long, which covers a slower node's download of the data.
WAIT = timedelta(minutes=20)


def join_team() -> Team:
    context, host = ray.train.get_context(), ray.util.get_node_ip_address()
    team = Team(context.get_world_rank(), context.get_world_size())
    for interface, addresses in psutil.net_if_addrs().items():
        if host in (each.address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    listener = socket.create_server((host, 0)) if team.rank == 0 else None
    first_host, port = broadcast_from_rank_zero(listener and listener.getsockname())
    store = distributed.TCPStore(
        first_host,
        port,
        team.size,
        is_master=team.rank == 0,
        timeout=WAIT,
        master_listen_fd=listener.detach() if listener else None,
    )
    backend = distributed.get_default_backend_for_device(best_device())
    distributed.init_process_group(
        backend, store=store, rank=team.rank, world_size=team.size, timeout=WAIT
    )
    return team

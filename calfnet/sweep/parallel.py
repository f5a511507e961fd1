"""One stage on several GPUs, through Ray Train.

A team only ever saves time. Whatever goes wrong in it, the stage goes on from its checkpoint as
an ordinary trial.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import ray
import torch
from ray import cloudpickle

from calfnet.hardware import best_device
from calfnet.progress import say
from calfnet.services.nodes import beside_driver, this_place
from calfnet.store.datasets import read_version
from calfnet.sweep.mailbox import Mailbox, open_mailbox
from calfnet.sweep.resources import Cluster
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.stages import Stage, run_stage
from calfnet.sweep.trial import Trial
from calfnet.training.loop import Metrics
from calfnet.training.team import Team

# BatchNorm sees one GPU's images alone, and its statistics get noisy below this many.
LEAST_IMAGES_A_GPU = 8
JOIN_SECONDS = 300
RELEASE_SECONDS = 15
TIMED_EXCHANGES = 5


class TeamError(Exception):
    """A team that should not be formed again."""


def team_size(batch: int, free_gpus: float, most: int | None) -> int:
    """The most GPUs that divide a batch evenly."""
    limit = int(min(free_gpus, batch // LEAST_IMAGES_A_GPU, most or math.inf))
    return max((size for size in range(1, limit + 1) if batch % size == 0), default=1)


def train_in_team(
    trial: Trial, cluster: Cluster, shelf: Shelf, report: Callable[[Metrics], None]
) -> None:
    """Take a trial as far as teams of free GPUs get. One that saved progress is formed again."""
    stage, saved, size = trial.stage, None, 0
    while cluster.nodes[0].gpus and stage.training.epochs:
        size = team_size(stage.training.batch, _free_gpus(size), cluster.asked.dense_gpus)
        if size == 1 or (latest := shelf.checkpoints(stage.key).load() or b"") == saved:
            return
        saved = latest
        say(f"{trial.name}: training on {size} GPUs.")
        try:
            _lead(trial, size, saved, cluster, shelf, report)
            return
        except (ray.exceptions.RayError, TeamError) as error:
            cause = str(error).strip().splitlines()[-1]
            say(f"{trial.name}: {size} GPUs gave up, and it goes on from its checkpoint: {cause}")
            if isinstance(error, TeamError):
                return


def _free_gpus(given_back: int) -> float:
    """Ray takes a moment to count the GPUs that a team gave back. A lost node's never return."""
    deadline = time.monotonic() + RELEASE_SECONDS
    while (free := ray.available_resources().get("GPU", 0)) < given_back:
        if time.monotonic() > deadline:
            break
        time.sleep(0.2)
    return free


def _lead(
    trial: Trial,
    size: int,
    saved: bytes,
    cluster: Cluster,
    shelf: Shelf,
    report: Callable[[Metrics], None],
) -> None:
    """Start a team, and pass on its reports until it ends."""
    cpus = cluster.asked.cpus or max(1, min(int(n.cpus // n.gpus) for n in cluster.nodes))

    # Train's own processes are spared PyTorch by passing the work as bytes.
    def member(work: bytes) -> None:
        mailbox.put("groups", ray.util.get_current_placement_group())
        cloudpickle.loads(work)()

    def start(work: bytes) -> None:
        from calfnet.services.ray_train import fit

        fit(lambda: member(work), size, cpus)

    with open_mailbox() as mailbox:
        seconds = cluster.asked.checkpoint_seconds
        work = cloudpickle.dumps(partial(_work, trial.stage, shelf, mailbox, saved, cpus, seconds))
        # As a task it can be cancelled, and it ends with the driver.
        run = beside_driver(start, max_calls=1, max_retries=0).remote(work)
        began, exchange, ended = time.monotonic(), None, False
        try:
            while not ended:
                ended = bool(ray.wait([run], timeout=0.2)[0])
                trial.places += mailbox.take("places")
                exchange = max(mailbox.take("exchange"), default=exchange)
                if exchange is None and time.monotonic() - began > JOIN_SECONDS:
                    raise TeamError(f"they did not reach each other in {JOIN_SECONDS} seconds.")
                for metrics in mailbox.take("epochs"):
                    report(metrics)
                    if not cluster.asked.dense_gpus and is_slower(size, exchange or 0, metrics):
                        raise TeamError("exchanging gradients takes longer than it saves.")
            ray.get(run)
        finally:
            if not ended:  # Cancelling a task as it completes can abort this process.
                ray.cancel(run, force=True)
            for group in mailbox.take("groups")[:1]:
                ray.util.remove_placement_group(group)


def is_slower(size: int, exchange_seconds: float, epoch: Metrics) -> bool:
    """Whether one GPU would be faster, even if it took `size` times as long to compute."""
    computing = epoch["epoch_seconds"] - exchange_seconds
    # The first epoch also tunes kernels and fills caches.
    return epoch["epoch"] > 1 and size * computing < epoch["epoch_seconds"]


def _work(
    stage: Stage, shelf: Shelf, mailbox: Mailbox, saved: bytes, threads: int, seconds: float
) -> None:
    from calfnet.sweep.rendezvous import join_team

    logging.getLogger().setLevel(logging.WARNING)  # Train has set every library talking.
    torch.set_num_threads(threads)
    team = join_team()
    mailbox.put("places", this_place())
    mailbox.put("exchange", _exchange_seconds(stage, shelf, team))
    # All start from the one checkpoint that the driver read, and the first alone writes.
    checkpoints = replace(shelf.checkpoints(stage.key, seconds), load=lambda: saved)
    if team.rank:
        run_stage(stage, shelf.store, lambda _: None, replace(checkpoints, seconds=math.inf), team)
    else:
        run_stage(stage, shelf.store, partial(mailbox.put, "epochs"), checkpoints, team)
    torch.distributed.destroy_process_group()


def _exchange_seconds(stage: Stage, shelf: Shelf, team: Team) -> float:
    """Check that the team's means are right, and time an epoch's worth of them."""
    count = sum(weight.numel() for weight in shelf.detector(stage.parent).network.parameters())
    times = []
    for _ in range(TIMED_EXCHANGES):
        ranks, began = torch.full([count], float(team.rank), device=best_device()), time.monotonic()
        team.average([ranks])
        ranks[0].item()  # Waits for the GPU.
        times.append(time.monotonic() - began)
        torch.testing.assert_close(ranks, torch.full_like(ranks, (team.size - 1) / 2))
    images = len(read_version(shelf.store, stage.dataset).split("train"))
    return min(times) * math.ceil(images / (stage.training.batch * stage.training.accumulate))

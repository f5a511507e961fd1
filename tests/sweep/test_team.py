"""The dense stage on Ray Train, with two logical GPUs and gloo."""

import psutil
import pytest
import ray

from calfnet.services.cluster import start_local_ray
from calfnet.store.datasets import import_dataset
from calfnet.store.objects import open_store
from calfnet.sweep import parallel
from calfnet.sweep.parallel import is_slower, team_size
from calfnet.sweep.recipe import Resources
from calfnet.sweep.resources import ready_cluster
from calfnet.sweep.shelf import Shelf
from calfnet.sweep.stages import Stage, scores_of
from calfnet.sweep.trial import Trial
from calfnet.sweep.tuning import run_trials
from calfnet.training.loop import train
from calfnet.training.settings import Augmentation, Training
from tests.waiting import until


class Epochs:
    """Notes how long each epoch took, every time that it was computed."""

    def __init__(self, on_new=lambda epoch: None):
        self.seconds, self.on_new = {}, on_new
        self.began = self.ended = lambda trial: None

    def progressed(self, trial, metrics):
        if metrics["epoch"] not in self.seconds:
            self.on_new(metrics["epoch"])
        self.seconds.setdefault(metrics["epoch"], set()).add(metrics["epoch_seconds"])


@pytest.fixture(scope="module")
def run_dense(tmp_path_factory, pen, narrow):
    def run_dense(training, observer, dense_gpus=2):
        until(lambda: ray.available_resources().get("GPU") == 2)  # from the test before
        store = open_store(str(home / "store"))
        stage = Stage(
            dataset=import_dataset(store, pen), parent=Shelf(store).add(narrow), training=training
        )
        cluster = ready_cluster(Resources(dense_gpus=dense_gpus, checkpoint_seconds=0))
        run_trials([trial := Trial(name="dense", stage=stage)], 1, cluster, store, observer)
        return trial

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CALFNET_HOME", str(home := tmp_path_factory.mktemp("team")))
        start_local_ray(num_cpus=2, num_gpus=2)
        yield run_dense
        ray.shutdown()


def test_two_workers_outlive_a_loss_and_reach_the_accuracy_of_one(run_dense, narrow, pen):
    def kill_a_worker(epoch):
        if epoch == 5:
            children = psutil.Process().children(recursive=True)
            next(each for each in children if each.name().startswith("ray::RayTrainW")).kill()

    training = Training(epochs=30, augmentation=Augmentation(mosaic=False, scale=0.2))
    trial = run_dense(training, epochs := Epochs(kill_a_worker))
    assert sorted(place[-5:] for place in trial.places) == ["GPU 0", "GPU 0", "GPU 1", "GPU 1"]
    assert sum(len(times) - 1 for times in epochs.seconds.values()) <= 1

    history = []
    alone = scores_of(train(narrow, pen, training, report=history.append), pen, "val")
    assert alone["val_map50"] > 0.3
    # On these 24 images one worker scores from 0.40 to 0.57, by its seed. Its losses vary by 4%.
    assert trial.metrics["val_map50"] > max(alone["val_map50"] - 0.2, 0.3)
    for loss in ("box_loss", "class_loss"):
        assert trial.output.history[-1][loss] == pytest.approx(history[-1][loss], rel=0.1)


def test_a_team_that_does_not_form_costs_no_stage(run_dense, monkeypatch, capfd):
    monkeypatch.setattr(parallel, "JOIN_SECONDS", 0)
    trial = run_dense(Training(epochs=1), Epochs())
    assert (trial.state, len(trial.places)) == ("finished", 1)
    assert "did not reach each other" in capfd.readouterr().err


def test_a_slow_team_gives_its_gpus_back_and_one_goes_on(run_dense, monkeypatch):
    monkeypatch.setattr(parallel, "is_slower", lambda size, exchange, epoch: epoch["epoch"] == 3)
    trial = run_dense(Training(epochs=12), epochs := Epochs(), dense_gpus=None)
    assert (trial.state, len(trial.places)) == ("finished", 2 + 1)
    assert [len(epochs.seconds[epoch]) for epoch in (1, 2)] == [1, 1]
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


@pytest.mark.parametrize(
    ("batch", "free", "most", "size"),
    [(16, 8, None, 2), (64, 7, None, 4), (64, 8, 2, 2), (17, 8, None, 1), (16, 1.5, None, 1)],
)
def test_a_team_divides_the_batch_evenly_into_eight_images_or_more(batch, free, most, size):
    assert team_size(batch, free, most) == size


def test_a_team_is_slower_once_exchanges_outweigh_the_work_of_its_other_members():
    epoch = {"epoch": 2, "epoch_seconds": 10}
    assert [is_slower(2, exchange, epoch) for exchange in (4, 6)] == [False, True]
    assert [is_slower(4, exchange, epoch) for exchange in (7, 8)] == [False, True]

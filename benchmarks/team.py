"""The accuracy of a dense stage on two GPUs beside one, at the same global batch.

The data is a small synthetic pen, and the network a narrow YOLOv8n. Without real GPUs:

\b
RAY_OVERRIDE_RESOURCES='{"CPU": 2, "GPU": 2}' python -m benchmarks.team
"""

import secrets
import statistics
from dataclasses import replace

import click

from calfnet.cli.output import table
from calfnet.data.pen_dataset import pen_dataset
from calfnet.environment import home
from calfnet.models.detector import new_detector
from calfnet.pruning.prune import Pruner
from calfnet.pruning.settings import Cut
from calfnet.sweep.loading import load_recipe
from calfnet.sweep.recipe import DEMO_DATA
from calfnet.sweep.stages import Stage
from calfnet.sweep.trial import Trial
from calfnet.sweep.workshop import open_workshop
from calfnet.training.settings import Augmentation, Training


@click.command(help=__doc__)
@click.option("--seeds", default=3)
@click.option("--epochs", default=25)
def main(seeds: int, epochs: int) -> None:
    folder = home() / "cache" / "team-pen"
    dataset = pen_dataset(folder, {"train": 24, "val": 24}, 8, 192, animals=3, length=4.5)
    recipe = load_recipe("default", [], data=DEMO_DATA)
    shop = open_workshop("benchmark", recipe, dataset, {"seed": secrets.randbits(30)})
    gentle = Training(epochs=epochs, augmentation=Augmentation(mosaic=False, scale=0.2))

    def scores(gpus: int, seed: int) -> list[float]:
        start = new_detector("yolov8n", dataset.classes, 96, seed=seed)
        parent = shop.shelf.add(
            Pruner(start).prune(Cut(sp=6, method="lamp", scope="layer", refit=False))
        )
        stage = Stage(dataset=dataset.version, parent=parent, training=replace(gentle, seed=seed))
        # The number of GPUs is no part of a stage's key.
        shop.shelf.store.delete(shop.shelf.store.keys(f"stages/{stage.key}/"))
        shop.cluster = replace(shop.cluster, asked=replace(recipe.resources, dense_gpus=gpus))
        shop.run([trial := Trial(name=f"gpus{gpus}-seed{seed}", stage=stage)], 1)
        if len(trial.places) != gpus:
            raise click.ClickException(f"{trial.name} ran on {trial.places}.")
        return [trial.metrics["val_map50"], trial.metrics["val_map50_95"]]

    with shop.journal.closing():
        runs = [[*scores(1, seed), *scores(2, seed)] for seed in range(seeds)]
    rows: list[list[object]] = [[seed, *run] for seed, run in enumerate(runs)]
    rows.append(["mean", *map(statistics.fmean, zip(*runs, strict=True))])
    click.echo(table(["seed", "one: mAP50", "mAP50-95", "two: mAP50", "mAP50-95"], rows))


if __name__ == "__main__":
    main()

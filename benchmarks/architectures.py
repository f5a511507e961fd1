"""Each architecture's size, and its loss before and after a short run on the synthetic pen."""

import tempfile
from pathlib import Path

import click

from calfnet.cli.output import table
from calfnet.data.decoded import Frames
from calfnet.data.pen_dataset import pen_dataset
from calfnet.hardware import best_device
from calfnet.models.architectures import ARCHITECTURES
from calfnet.models.detector import new_detector, size_of
from calfnet.progress import say
from calfnet.training.settings import Augmentation, Training
from calfnet.training.trainer import Trainer


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--epochs", default=8, help="Over 16 images at 96 px.")
def main(names: list[str], epochs: int) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        dataset = pen_dataset(Path(folder), {"train": 2}, 8, 192, animals=3, length=4.5)
        settings = Training(epochs=epochs, batch=4, augmentation=Augmentation(mosaic=False))
        for name in names or ARCHITECTURES:
            detector = new_detector(name, dataset.classes, 96)
            trainer = Trainer(detector, Frames(dataset.samples, 96), settings, best_device())
            losses = [sum(trainer.run_epoch(epoch)) for epoch in range(epochs)]
            one, five = (size_of(new_detector(name, classes)) for classes in ("a", "abcde"))
            rows.append([name, *one.values(), *five.values(), losses[0], losses[-1]])
            say(" ".join(map(str, rows[-1])))
    sizes = [f"{key}, {count}" for count in ("1 class", "5") for key in ("params", "GFLOPs")]
    click.echo(table(["architecture", *sizes, "first loss", "last loss"], rows))


if __name__ == "__main__":
    main()

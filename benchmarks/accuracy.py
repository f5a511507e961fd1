"""Validation accuracy after the same epochs, from calfnet's loop and Ultralytics' trainer."""

import tempfile
from pathlib import Path

import click

from benchmarks.baseline import train_ultralytics, write_yolo
from calfnet.cli.output import table
from calfnet.data.loading import load_dataset
from calfnet.evaluation.accuracy import evaluate
from calfnet.evaluation.predictor import torch_predictor
from calfnet.models.detector import new_detector
from calfnet.models.weights import save_detector
from calfnet.training.loop import train
from calfnet.training.settings import Training


@click.command(help=__doc__)
@click.argument("data", type=Path)
@click.option("--epochs", default=40)
@click.option("--imgsz", default=320)
@click.option("--seeds", default=3, help="Runs of calfnet.")
@click.option("--baseline/--no-baseline", default=True, help="One run of Ultralytics.")
@click.option("--keep", type=Path, help="A folder for the trained weights.")
def main(
    data: Path, epochs: int, imgsz: int, seeds: int, baseline: bool, keep: Path | None
) -> None:
    dataset = load_dataset(data)
    rows = []
    runs = [*(("calfnet", seed) for seed in range(seeds)), *[("ultralytics", 0)] * baseline]
    for side, seed in runs:
        detector = new_detector("yolov8n-p2", dataset.classes, imgsz, seed)
        if side == "calfnet":
            detector = train(detector, dataset, Training(epochs=epochs, seed=seed))
        else:
            with tempfile.TemporaryDirectory() as folder:
                # A step for each batch: its default of one in four starves a short run.
                yolo = write_yolo(dataset, Path(folder))
                detector, _ = train_ultralytics(detector, yolo, epochs, nbs=16)
        if keep:
            save_detector(detector, keep / f"{data.name}-{side}-{seed}.safetensors")
        scores = evaluate(torch_predictor(detector), dataset.split("val"), dataset.classes)
        rows.append([side, seed, scores.map50, scores.map50_95])
    click.echo(table(["trainer", "seed", "mAP50", "mAP50-95"], rows))


if __name__ == "__main__":
    main()

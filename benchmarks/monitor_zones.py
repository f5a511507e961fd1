"""Time by zone on synthetic video of the benchmark pen, against the simulation, and recomputing.

The truth is where the middle of each animal's body is, hidden ones included. The zones are drawn
after the video has been watched, so every figure comes from the kept detections.
"""

import itertools
import json
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from benchmarks.monitor_videos import TRUTH_STEP, pen_video, scene
from calfnet.cli.output import table
from calfnet.data.pen import WIDTH, moments
from calfnet.monitor.run import monitor

FPS = 4
# Strips of the pen from back to front, as shares of its width.
ZONES = {"feed fence": (0, 0.2), "middle": (0.2, 0.5), "drinkers": (0.8, 1)}
MASK = (0.5, 0.8)


def strip(left: float, right: float) -> list[list[float]]:
    return [[left, 0], [right, 0], [right, 1], [left, 1]]


def true_shares(seed: int, seconds: int) -> list[float]:
    ticks = itertools.islice(moments(scene(seed), TRUTH_STEP), round(seconds / TRUTH_STEP))
    x = np.array([animal.x / WIDTH for _, animals in ticks for animal in animals])
    x = x[(x < MASK[0]) | (x >= MASK[1])]
    return [float(np.mean((left <= x) & (x < right))) for left, right in ZONES.values()]


def measured(model: Path, seed: int, seconds: int, folder: Path) -> list[float]:
    video, out, zones = pen_video(seed, seconds, FPS), folder / "out", folder / "zones.json"
    before = monitor([str(video)], model, out)["events"]
    polygons = [{"name": name, "points": strip(*sides)} for name, sides in ZONES.items()]
    zones.write_text(
        json.dumps({video.stem: [*polygons, {"ignore": True, "points": strip(*MASK)}]})
    )
    size, began = (out / "monitor.db").stat().st_size, time.perf_counter()
    (camera,) = monitor([], None, out, zones=zones)["cameras"]
    speed = seconds / (time.perf_counter() - began)
    shares = [sum(camera["zones"][name].values()) for name in ZONES]
    errors = (100 * np.subtract(shares, true_shares(seed, seconds))).tolist()
    return [seed, *errors, before, camera["events"], speed, size / 1000]


@click.command(help=__doc__)
@click.argument("model", type=Path)
@click.option("--seed", default=21_000, help="The first pen's.")
@click.option("--pens", "count", default=12)
@click.option("--seconds", default=300, help="Of each pen.")
def main(model: Path, seed: int, count: int, seconds: int) -> None:
    rows = []
    for each in range(seed, seed + count):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measured(model, each, seconds, Path(folder)))
    click.echo("Each zone's error is in points. Recomputing includes writing the reports.")
    header = ["seed", *ZONES, "events", "with the mask", "x real time", "database kB"]
    click.echo(table(header, rows))


if __name__ == "__main__":
    main()

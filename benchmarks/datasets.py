"""Two measurements of the data commands, on synthetic footage.

python benchmarks/datasets.py scaling FOLDER   import time and memory at 3,000 and 30,000 images
python benchmarks/datasets.py frames FOLDER    how much of a rare behaviour the chosen frames hold

FOLDER keeps the generated files between runs.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import av
import click
import cv2
import numpy as np

from calfnet.cli.output import table
from calfnet.data.pen import BEHAVIOURS, LIGHTINGS, Pen, moments
from calfnet.data.pen_pictures import Camera
from calfnet.files import replacing
from calfnet.progress import progress

FRAMES_A_RECORDING = 100
RARE = "mounting"


@click.group(help=__doc__)
def main() -> None:
    pass


def calfnet_data(home: Path, *words: object) -> tuple[dict[str, Any], float, float]:
    """The command's result, its seconds and its peak memory in MB."""
    command = [sys.executable, "-m", "calfnet", "data", *map(str, words), "--json"]
    variables = os.environ | {"CALFNET_HOME": str(home), "CALFNET_STORE": str(home / "store")}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as process:
        assert process.stdout
        result = json.load(process.stdout)
        peak = os.wait4(process.pid, 0)[2].ru_maxrss
    return result, time.perf_counter() - start, peak / (1e6 if sys.platform == "darwin" else 1e3)


def write_labelled(folder: Path, count: int) -> None:
    """A LabelImg folder of `count` frames, 320 pixels wide."""
    for seed in progress(range(count // FRAMES_A_RECORDING), "Drawing recordings"):
        pen = Pen(seed=seed, lighting=LIGHTINGS[seed % 3])
        if (recording := folder / f"pen{seed}").exists():
            continue
        camera = Camera(pen, 320)
        with replacing(recording) as draft:
            draft.mkdir()
            for now, animals in itertools.islice(moments(pen, 25), FRAMES_A_RECORDING):
                pixels, boxes, _ = camera.picture(now, animals)
                cv2.imwrite(str(draft / f"{now:05.0f}.jpg"), pixels[..., ::-1])
                rows = np.array(boxes, float).reshape(-1, 5)
                starts, ends = rows[:, 1:3] / camera.size, rows[:, 3:] / camera.size
                labels = np.hstack([rows[:, :1], (starts + ends) / 2, ends - starts])
                np.savetxt(draft / f"{now:05.0f}.txt", labels, "%g")
    (folder / "classes.txt").write_text("\n".join(BEHAVIOURS))


@main.command()
@click.argument("folder", type=Path)
@click.option("--images", "counts", multiple=True, default=(3_000, 30_000))
def scaling(folder: Path, counts: tuple[int, ...]) -> None:
    """Import each size twice into an empty folder store."""
    rows = []
    for count in counts:
        write_labelled(folder / str(count), count)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            home, runs = Path(name), []
            for _ in range(2):
                result, seconds, peak = calfnet_data(
                    home, "import", folder / str(count), "--name", "pen"
                )
                stored = {(f, f.stat().st_mtime_ns) for f in home.glob("store/**/*") if f.is_file()}
                runs.append((seconds, peak, stored))
            (seconds, peak, first), (again, _, second) = runs
            rows.append(
                (result["images"], seconds, round(peak), len(first), again, len(second - first))
            )
    click.echo(
        table(["images", "seconds", "peak MB", "objects", "seconds again", "objects again"], rows)
    )


def write_video(path: Path, pen: Pen, seconds: int) -> list[bool]:
    """Film the pen at one frame a second, and say which frames show the rare behaviour."""
    camera, shown = Camera(pen), []
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 1, {"preset": "ultrafast"})
        stream.cctx.width, stream.cctx.height = camera.size
        for now, animals in itertools.islice(moments(pen, 1), seconds):
            pixels, boxes, _ = camera.picture(now, animals)
            shown.append(any(BEHAVIOURS[box.label] == RARE for box in boxes))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return shown


@main.command()
@click.argument("folder", type=Path)
@click.option("--seed", "seeds", multiple=True, default=range(5), type=int)
@click.option("--animals", default=2)
@click.option("--seconds", default=400)
@click.option("--count", default=20)
def frames(folder: Path, seeds: tuple[int, ...], animals: int, seconds: int, count: int) -> None:
    """Count frames with mounting among those chosen, and among as many evenly spaced ones."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for seed in seeds:
        video = folder / f"synthetic-pen-{seed}-{animals}-{seconds}.mp4"
        shown = write_video(video, Pen(seed=seed, animals=animals, appetite={RARE: 0.3}), seconds)
        with tempfile.TemporaryDirectory() as out:
            result, *_ = calfnet_data(
                folder / "home", "frames", video, "--count", count, "--out", out
            )
        chosen = sum(shown[round(file["seconds"])] for file in result["files"])
        # Even spacing is averaged over every starting frame, so that its luck plays no part.
        rows.append((seed, sum(shown), chosen, sum(shown) * count / seconds))
    totals = ("all", *(sum(column) for column in list(zip(*rows, strict=True))[1:]))
    click.echo(table(["seed", f"{RARE} frames", "chosen", "evenly spaced"], [*rows, totals]))


if __name__ == "__main__":
    main()

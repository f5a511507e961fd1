"""Seconds for each command, job and Python call, from the shell's side, start-up included.

MODEL is a detector of the benchmark pen. The images and the video are synthetic, from pens that
nothing else uses. Each step runs once, in a new home, in the order of a user's job.
"""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import click

from benchmarks.baseline import write_yolo
from benchmarks.monitor_videos import H264, cached, looped, pictures, scene
from benchmarks.pen import SCENE
from calfnet.cli.output import table
from calfnet.data.dataset import Split
from calfnet.data.pen_dataset import pen_dataset
from calfnet.environment import home
from calfnet.progress import say

SEED = 7
# Recordings of ten 640 x 360 stills, and seconds of 720p H.264 at 25 fps.
SIZES = {"small": (14, 10), "large": (280, 240)}
ANY_CUT = "--set best.max_drop=1 --set best.max_class_drop=1 --set best.max_slice_drop=1"
SWEEP = f"--data barn --model dense.safetensors {ANY_CUT} --set finetune.epochs=0"
SWEEP += " --set search.sr=0 --set search.drop=none"
DETECT = "calfnet.detect(calfnet.open_predictor('small.onnx'), [calfnet.read_image('frame.jpg')])"
PREDICT = "ultralytics.YOLO('small.onnx')('frame.jpg')"
JOB = "ray job submit -- jobs"
STEPS = {
    "--help": "calfnet --help",
    "data check": "calfnet data check folder",
    "data import": "calfnet data import folder --name barn",
    "data list": "calfnet data list",
    "data frames": "calfnet data frames video.mp4 --count 8 --out frames",
    "train, one epoch": "calfnet train --data barn --model yolov8n --imgsz 320 --epochs 1 --out a",
    "prune, no epoch": "calfnet prune dense.safetensors --data barn --sp 3 --epochs 0 --out small",
    "info": "calfnet info small",
    "explain": "calfnet explain small --image frame.jpg",
    "export, checked": "calfnet export small --data barn --out small.onnx",
    "peer: yolo export, unchecked": "yolo export model=yolov8n.yaml format=onnx simplify=False",
    "eval": "calfnet eval small.onnx --data barn",
    "peer: yolo val": "yolo val model=small.onnx data=folder/data.yaml plots=False",
    "Python: one image": f'python -c "import calfnet; {DETECT}"',
    "peer: Ultralytics, one image": f'python -c "import ultralytics; {PREDICT}"',
    "bench": "calfnet bench small.onnx --seconds 1",
    "compare": "calfnet compare small --data barn",
    "monitor": "calfnet monitor video.mp4 --model small.onnx --out results",
    "peer: yolo predict": "yolo predict model=small.onnx source=video.mp4 vid_stride=12 save=False",
    "score": "calfnet score results log.csv",
    "sweep, one cut": f"calfnet sweep {SWEEP} --set search.sp=2",
    "report": "calfnet report",
    "promote": "calfnet promote",
    "up": "calfnet up",
    "ui": "calfnet ui",
    "doctor": "calfnet doctor",
    "prune_sweep.py, one more cut": f"{JOB}/prune_sweep.py {SWEEP} --set search.sp=3",
    "promote again": "calfnet promote --force",
    "rollback": "calfnet rollback",
    "compare.py": f"{JOB}/compare.py small --data barn",
    "choose_frames.py": f"{JOB}/choose_frames.py video.mp4 --every 1.01 --count 8 --out more",
    "monitor_archive.py": f"{JOB}/monitor_archive.py video.mp4 --model small.onnx --out again",
    "down": "calfnet down",
}


def furnish(folder: Path, model: Path, recordings: int, seconds: int) -> None:
    held_out = recordings // 7
    counts: dict[Split, int] = {
        "train": recordings - 2 * held_out,
        "val": held_out,
        "test": held_out,
    }
    stills = pen_dataset(folder / "stills", counts, 10, 640, SEED, **SCENE)
    write_yolo(stills, folder / "folder")
    codec = (H264[0], H264[1] | {"g": "50"})
    piece = cached("commands.mp4", pictures(scene(SEED * 10_000), 10, 25, 1280), 25, codec)
    shutil.copy(looped(piece, seconds), folder / "video.mp4")
    shutil.copy(stills.samples[0].path, folder / "frame.jpg")
    shutil.copy(model, folder / "dense.safetensors")
    shutil.copytree(Path(__file__).parents[1] / "jobs", folder / "jobs")
    (folder / "log.csv").write_text("start\n3\n")


def seconds_of(command: str, folder: Path) -> float:
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    variables = os.environ | {"CALFNET_HOME": str(folder / "home"), "PATH": path}
    began = time.perf_counter()
    done = subprocess.run(shlex.split(command), cwd=folder, env=variables, capture_output=True)
    took = time.perf_counter() - began
    if done.returncode:
        raise click.ClickException(f"{command}: {(done.stdout + done.stderr).decode()[-2000:]}")
    say(f"{took:.1f} s: {command}")
    return took


@click.command(help=__doc__)
@click.argument("model", type=Path)
@click.option("--size", "sizes", type=click.Choice(list(SIZES)), multiple=True, default=list(SIZES))
def main(model: Path, sizes: tuple[str, ...]) -> None:
    columns = []
    for size in sizes:
        with tempfile.TemporaryDirectory(dir=home()) as name:
            furnish(folder := Path(name), model, *SIZES[size])
            try:
                columns.append([seconds_of(command, folder) for command in STEPS.values()])
            finally:
                seconds_of(STEPS["down"], folder)
    click.echo(table(["seconds", *sizes], list(zip(STEPS, *columns, strict=True))))


if __name__ == "__main__":
    main()

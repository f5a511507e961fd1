"""Writes home.tar.xz, of synthetic data. Run it with commit 6d6fcbf's code on PYTHONPATH."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path("/tmp/calfnet-released")
LENIENT = ["best.max_drop=1", "best.max_class_drop=1", "best.objective=gflops"]
SWEEP = [*LENIENT, "search.sp=1.02,1.05", "search.sr=0", "search.method=lamp", "finetune.epochs=1"]
SWEEP += ["search.round=1", "search.min_width=1", "search.refit=false"]


def calfnet(*words):
    subprocess.run([sys.executable, "-m", "calfnet", *words], check=True)


def write_video(path, dataset):
    import av

    from calfnet.data.images import read_image

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", 4)
        stream.codec_context.height, stream.codec_context.width = dataset.samples[0].size
        for sample in dataset.samples[:16]:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(read_image(sample.path))))
        video.mux(stream.encode())


def main(archive):
    ROOT.mkdir()
    os.chdir(ROOT)
    os.environ["CALFNET_HOME"] = str(ROOT / "home")
    import calfnet as api
    from benchmarks.baseline import write_yolo
    from calfnet.data.pen_dataset import pen_dataset

    pen = pen_dataset(ROOT / "pen", {"train": 3, "val": 2, "test": 1}, 6, 96, animals=3, length=4.5)
    write_yolo(pen, ROOT / "labels")
    write_video(ROOT / "video" / "pen1" / "2026-03-01_10-00-00.mp4", pen)
    cut = api.Cut(sp=60, method="lamp", scope="layer", refit=False, round=1, min_width=2)
    tiny = api.Pruner(api.new_detector("yolov8n", pen.classes, 96)).prune(cut)
    settings = api.Training(
        epochs=120, batch=6, augmentation=api.Augmentation(mosaic=False, scale=0.1)
    )
    api.save_detector(api.train(tiny, pen, settings), "barn.safetensors")
    calfnet("data", "import", "labels", "--name", "barn")
    options = [f"--set={setting}" for setting in SWEEP]
    calfnet("sweep", "--data=barn", "--name=old", "--model=barn.safetensors", *options)
    calfnet("promote")
    calfnet("export", "models:/calfnet-barn@champion", "--data=barn", "--out=barn.onnx")
    calfnet("monitor", "video", "--model=barn.onnx", "--out=results")
    for folder in ("pen", "labels", "home/cache"):
        shutil.rmtree(folder)
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(".", filter=lambda member: member.replace(uname="", gname="", deep=False))
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main(Path(__file__).resolve().with_name("home.tar.xz"))

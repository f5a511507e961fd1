"""A barn of coloured squares, and a small exact network that reads their colours."""

import base64
import csv
import json

import av
import cv2
import numpy as np
import onnx
from click.testing import CliRunner
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from onnx.numpy_helper import from_array

from benchmarks.monitor_videos import write_video
from calfnet.cli import main
from calfnet.data.video.decoding import frame_pixels
from calfnet.monitor.reports.tables import TABLES

COLOURS = {"mounting": (230, 20, 20), "eating": (20, 230, 20), "lying": (20, 20, 230)}
ROWS, COLUMNS, CELL = 3, 5, 32
FLOOR = np.random.default_rng(0).integers(90, 130, (12, 20, 1), np.uint8).repeat(8, 0).repeat(8, 1)
H264 = ("libx264", {"preset": "veryfast", "g": "20"})
BERLIN = "CET-1CEST,M3.5.0,M10.5.0/3"
# Each act is a behaviour, its cell, its start and its end.
DAY = [
    ("lying", 0, 0, 12),
    ("eating", 0, 12, 20),
    ("eating", 14, 2, 8),
    ("mounting", 7, 5, 8),
    ("mounting", 4, 14, 18),
]


def write_model(path, classes=tuple(COLOURS), order=(0, 1, 2)):
    cells = [
        ((n % COLUMNS + 0.5) * CELL, (n // COLUMNS + 0.5) * CELL, CELL, CELL) for n in range(15)
    ]
    constants = {
        "boxes": np.float32(cells).T[None],
        "weights": np.float32(15 * np.eye(3)[list(order)] - 5)[..., None, None],
        "bias": np.full(3, -5, np.float32),
        "shape": np.array([1, 3, -1]),
    }
    nodes = [
        make_node(
            "AveragePool", ["images"], ["means"], kernel_shape=[CELL] * 2, strides=[CELL] * 2
        ),
        make_node("Conv", ["means", "weights", "bias"], ["logits"]),
        make_node("Sigmoid", ["logits"], ["grid"]),
        make_node("Reshape", ["grid", "shape"], ["scores"]),
        make_node("Concat", ["boxes", "scores"], ["output0"], axis=1),
    ]
    size = [ROWS * CELL, COLUMNS * CELL]
    ends = (
        [make_tensor_value_info(n, 1, s)]
        for n, s in [("images", [1, 3, *size]), ("output0", [1, 7, 15])]
    )
    graph = make_graph(nodes, "colours", *ends, [from_array(v, k) for k, v in constants.items()])
    model = make_model(graph, opset_imports=[make_opsetid("", 17)], ir_version=9)
    onnx.helper.set_model_props(model, {"names": str(dict(enumerate(classes))), "imgsz": str(size)})
    onnx.save(model, path)
    return path


def picture(acts, now):
    pixels = FLOOR.repeat(3, 2)
    for behaviour, cell, start, end in acts:
        if start <= now < end:
            top, left = (CELL * place for place in divmod(cell, COLUMNS))
            pixels[top : top + CELL, left : left + CELL] = COLOURS[behaviour]
    return pixels


def film(path, acts=DAY, start=0, end=20, codec=H264, keep=lambda now: True):
    """Ten frames a second, of which `keep` chooses."""
    path.parent.mkdir(parents=True, exist_ok=True)
    times = filter(keep, np.arange(start * 10, end * 10) / 10)
    return write_video(path, ((now - start, picture(acts, now)) for now in times), 10, codec)


def tables(out):
    return {name: (out / name).read_text() for name in TABLES}


def decoded(path):
    """Every frame by its second, from PyAV alone."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    return {round(frame.time - frames[0].time, 3): frame_pixels(frame, 0) for frame in frames}


def picture_in(message):
    (attachment,) = message["attachments"]
    content = np.frombuffer(base64.b64decode(attachment["base64"]), np.uint8)
    return cv2.imdecode(content, cv2.IMREAD_COLOR_RGB)


def run(*arguments):
    """A command's JSON, or its message if it fails."""
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    return result.stderr if result.exit_code else json.loads(result.stdout)


def rows(path, *columns):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(file)]

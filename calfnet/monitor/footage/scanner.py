"""A model that looks at groups of packets, one group on each core."""

import functools
import itertools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from calfnet.data.letterbox import Shape, input_shape, letterbox, placement
from calfnet.data.video.decoding import Decoder, frame_pixels
from calfnet.data.video.demuxer import Demuxer, Group
from calfnet.deploy.runtimes import default_threads, open_predictor, runtime_of
from calfnet.evaluation.predictor import Predictor
from calfnet.evaluation.suppression import NMS_IOU, suppress
from calfnet.monitor.records import Scan
from calfnet.monitor.settings import Study
from calfnet.monitor.storage.detections import rounded

MOUNT_NMS_IOU = 0.5
LEAST_SCALE = 0.9
"""A frame that would have to shrink below this to fit an export is seen in several windows."""
BLANK_DEVIATION = 1.5
"""In grey levels. A recorder fills a lost signal with one colour, which is no empty pen."""
DARK_LEVEL, LEAST_CONTRAST = 32, 8
"""In grey levels. Real night footage under lamps has at least twice the one, and 4x the other."""


class Scanned(NamedTuple):
    scans: list[Scan]
    """Of a group's sampled frames, less those that are damaged, blank or too dark."""
    dark_seconds: float


class Scanner:
    """Each thread decodes and runs the model by itself, so no core waits for another."""

    def __init__(self, study: Study) -> None:
        self.study, self.threads = study, default_threads()
        self._pool = ThreadPoolExecutor(self.threads)
        self._opening = threading.Lock()
        self._path = functools.cache(self._runnable)
        self._predictor = functools.cache(self._open)

    def submit(
        self, group: Group, demuxer: Demuxer, decoder: Decoder, after: list[Future[Scanned]]
    ) -> Future[Scanned]:
        """`after` has the work that uses `decoder` before this."""
        return self._pool.submit(self._scan, group, demuxer, decoder, after)

    def _runnable(self, size: Shape) -> Path:
        """On a CPU, weights are exported for frames of this size."""
        if runtime_of(self.study.model) != "torch":
            return self.study.model
        from calfnet.deploy.export import cached_onnx
        from calfnet.hardware import best_device

        on_cpu = best_device().type == "cpu"
        return cached_onnx(self.study.model, size) if on_cpu else self.study.model

    def _open(self, thread: int, path: Path) -> Predictor:
        return open_predictor(path, None if runtime_of(path) == "torch" else 1)

    def _scan(
        self, group: Group, demuxer: Demuxer, decoder: Decoder, after: list[Future[Scanned]]
    ) -> Scanned:
        with self._opening:
            predictor = self._predictor(threading.get_ident(), self._path(demuxer.size))
        wait(after)
        scans: list[Scan] = []
        dark_seconds = 0.0
        for sample, frame in decoder.chosen_frames(group):
            pixels = scaled_pixels(frame, demuxer.turns, predictor.imgsz)
            if cv2.meanStdDev(pixels)[1].max() < BLANK_DEVIATION:
                continue
            animals, mounts = self._detect(predictor, pixels)
            if _is_dark(pixels, animals[animals[:, 4:].max(1) >= self.study.settings.confidence]):
                dark_seconds += sample.end - sample.start
            else:
                pictured = frame if self.study.annotate or len(mounts) or not scans else None
                scans.append(Scan(*sample[:2], animals[:, :4], animals[:, 4:], mounts, pictured))
        return Scanned(scans, dark_seconds)

    def _detect(self, predictor: Predictor, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows of a box and each class's score, and rows of a box and its score as a mount."""
        study = self.study
        rows = _candidates(predictor, pixels, study.settings.least_score)
        rows = rows[:, [0, 1, 2, 3, *(4 + predictor.classes.index(name) for name in study.classes)]]
        # An animal has one box, whatever it is taken to be doing.
        animals = rows[suppress(rows[:, :4], rows[:, 4:].max(1), NMS_IOU)]
        mounts = np.zeros((0, 5))
        if study.settings.mounting:
            mounts = rows[:, [0, 1, 2, 3, 4 + study.classes.index(study.settings.mounting)]]
            mounts = mounts[mounts[:, 4] > study.settings.least_score]
            mounts = mounts[suppress(mounts[:, :4], mounts[:, 4], MOUNT_NMS_IOU)]
        for found in (animals, mounts):
            found[:, :4] = (found[:, :4] / (pixels.shape[1::-1] * 2)).clip(0, 1)
        return rounded(animals), rounded(mounts)


def _candidates(predictor: Predictor, pixels: np.ndarray, least_score: float) -> np.ndarray:
    """In the frame's pixels. Animals keep the size that the model knows, whatever its shape."""
    size = (pixels.shape[0], pixels.shape[1])
    shape = predictor.shape or input_shape([size], predictor.imgsz)
    found = []
    for down, across in itertools.product(*map(_windows, size, shape)):
        part = pixels[down.pixels, across.pixels]
        imgsz = max(part.shape[:2])
        (rows,) = predictor.candidates(letterbox(part, shape, imgsz)[None], least_score)
        boxes = placement((part.shape[0], part.shape[1]), shape, imgsz).unscaled(rows[:, :4])
        boxes += (across.pixels.start, down.pixels.start) * 2
        x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
        own = (across.low <= x) & (x < across.high) & (down.low <= y) & (y < down.high)
        found.append(np.hstack([boxes, rows[:, 4:]])[own])
    return np.concatenate(found)


class _Window(NamedTuple):
    pixels: slice
    low: float
    high: float
    """It answers for boxes centred between these, which it sees best."""


@functools.cache
def _windows(length: int, room: int) -> list[_Window]:
    """Along one side. They overlap by half or more, so that each animal is whole in its own."""
    if room >= LEAST_SCALE * length:
        return [_Window(slice(0, length), -math.inf, math.inf)]
    count = 1 + math.ceil(2 * (length - room) / room)
    starts = np.linspace(0, length - room, count).round().astype(int).tolist()
    borders = [-math.inf, *((a + b + room) / 2 for a, b in itertools.pairwise(starts)), math.inf]
    # Windows may place one animal a little apart, and it must not fall between them.
    slack = room / 16
    return [
        _Window(slice(start, start + room), low - slack, high + slack)
        for start, (low, high) in zip(starts, itertools.pairwise(borders), strict=True)
    ]


def _is_dark(pixels: np.ndarray, animals: np.ndarray) -> bool:
    """Whether little shows once noise is averaged out, a lamp or the camera's own text aside."""
    small = cv2.resize(pixels, (32, 32), interpolation=cv2.INTER_AREA).max(2)
    low, high = np.sort(small, None)[[small.size // 20, -small.size // 20]].tolist()
    if high >= DARK_LEVEL and high - low >= LEAST_CONTRAST:
        return False
    boxes = (animals[:, :4] * 31).astype(int).tolist()
    return not any(small[y : y2 + 1, x : x2 + 1].mean() >= DARK_LEVEL for x, y, x2, y2 in boxes)


def scaled_pixels(frame: av.VideoFrame, turns: int, longer_side: int) -> np.ndarray:
    """The upright frame as RGB. It is scaled before its colours are converted, which is quicker."""
    scale = longer_side / max(frame.width, frame.height)
    width, height = (max(1, round(side * scale)) for side in (frame.width, frame.height))
    return frame_pixels(frame, turns, (width, height))


scanner_for: Callable[[Study], Scanner] = functools.lru_cache(1)(Scanner)
"""Keeps the model open from one file to the next."""

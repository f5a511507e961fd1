"""A model that looks at groups of packets, one group on each core."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import av
import cv2
import numpy as np
import torch

from calfnet.data.letterbox import Shape, input_shape, letterbox, placement
from calfnet.data.video.decoding import chosen_frames, frame_pixels
from calfnet.data.video.reel import Group, Reel
from calfnet.deploy.export import cached_onnx
from calfnet.deploy.runtimes import open_predictor, runtime_of
from calfnet.evaluation.predictor import NMS_IOU, Predictor
from calfnet.hardware import best_device
from calfnet.monitor.records import Scan
from calfnet.monitor.settings import Study

LEAST_SCORE = 0.1
"""Boxes down to this score keep a track alive."""
MOUNT_NMS_IOU = 0.5
MAX_BOXES = 1000
BLANK_DEVIATION = 1.5
"""In grey levels. A recorder fills a lost signal with one colour, which is no empty pen."""


class Scanner:
    """Each thread decodes and runs the model by itself, so no core waits for another."""

    def __init__(self, study: Study) -> None:
        self.study, self.threads = study, torch.get_num_threads()
        self._pool = ThreadPoolExecutor(self.threads)
        self._opening = threading.Lock()
        self._predictor = functools.cache(self._open)

    def submit(self, group: Group, reel: Reel) -> Future[list[Scan]]:
        """Scans of the group's looks, less those that are damaged or blank."""
        return self._pool.submit(self._scan, group, reel)

    def _open(self, thread: int, size: Shape) -> Predictor:
        path = self.study.model
        with self._opening:
            if runtime_of(path) == "torch" and best_device().type == "cpu":
                path = cached_onnx(path, size)
            return open_predictor(path, None if runtime_of(path) == "torch" else 1)

    def _scan(self, group: Group, reel: Reel) -> list[Scan]:
        predictor = self._predictor(threading.get_ident(), reel.size)
        scans = []
        for look, frame in chosen_frames(group, reel.stream):
            pixels = scaled_pixels(frame, reel.turns, predictor.imgsz)
            if cv2.meanStdDev(pixels)[1].max() >= BLANK_DEVIATION:
                boxes, scores, mounts = self._detect(predictor, pixels)
                pictured = self.study.annotate or len(mounts)
                scans.append(Scan(*look[:2], boxes, scores, mounts, frame if pictured else None))
        return scans

    def _detect(self, predictor: Predictor, pixels: np.ndarray) -> tuple[np.ndarray, ...]:
        """In NumPy, since each call of PyTorch's would wake threads on the other cores."""
        size = (pixels.shape[0], pixels.shape[1])
        shape = predictor.shape or input_shape([size], predictor.imgsz)
        image = cv2.dnn.blobFromImage(letterbox(pixels, shape, predictor.imgsz), 1 / 255)
        output = predictor.run(torch.from_numpy(image))[0].cpu().numpy()
        least = min(LEAST_SCORE, self.study.settings.confidence)
        rows = output[:, output[4:].max(0) >= least].T
        corners, sizes, scores = rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4], rows[:, 4:]
        place = placement(size, shape, predictor.imgsz)
        boxes = place.to_image(np.hstack([corners, corners + sizes])) / (size[::-1] * 2)

        def kept(by: np.ndarray, iou: float) -> np.ndarray:
            found = cv2.dnn.NMSBoxes(np.hstack([corners, sizes]), by, least, iou, top_k=MAX_BOXES)
            return np.array(found, int)

        # An animal has one box, whatever it is taken to be doing.
        animals = kept(scores.max(1), NMS_IOU)
        mounts = np.zeros((0, 5))
        if self.study.settings.mounting:
            mounting = scores[:, self.study.classes.index(self.study.settings.mounting)]
            mounts = np.column_stack([boxes, mounting])[kept(mounting, MOUNT_NMS_IOU)]
        return boxes[animals], scores[animals], mounts


def scaled_pixels(frame: av.VideoFrame, turns: int, longer_side: int) -> np.ndarray:
    """The upright frame as RGB. It is scaled before its colours are converted, which is quicker."""
    scale = longer_side / max(frame.width, frame.height)
    width, height = (max(1, round(side * scale)) for side in (frame.width, frame.height))
    return frame_pixels(frame, turns, (width, height))


scanner_for: Callable[[Study], Scanner] = functools.lru_cache(1)(Scanner)
"""Keeps the model open from one file to the next."""

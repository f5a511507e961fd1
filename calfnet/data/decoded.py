"""Images decoded once a node, into a file that all of its trials read."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from calfnet.data.dataset import Sample, fingerprint
from calfnet.data.images import read_image
from calfnet.data.letterbox import Placement, Shape, input_shape, letterbox, placement
from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.hardware import upload
from calfnet.progress import progress

# The least recently used files are removed to keep the cache below this.
CACHE_BYTES = 100 * 2**30
# The share of a GPU's free memory that one set of frames may take.
DEVICE_SHARE = 0.25
CHUNK = 64


class Frames:
    """Letterboxed frames of one shape, and their boxes.

    Frames are read from the file when asked for, so a process's memory does not grow with the
    dataset, and the operating system keeps one copy for all trials.
    """

    def __init__(self, samples: Sequence[Sample], imgsz: int, shape: Shape | None = None) -> None:
        self.samples = samples
        self.imgsz = imgsz
        self.shape = shape or input_shape((sample.size for sample in samples), imgsz)
        self.boxes = [self._boxes_of(sample) for sample in samples]
        """For each frame, rows of class, left, top, right and bottom."""
        self._frame_bytes = self.shape[0] * self.shape[1] * 3
        self._path = self._decoded()
        self._resident: Tensor | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def read(self, indices: Sequence[int] | np.ndarray) -> Tensor:
        """The frames at `indices`: N x H x W x 3 bytes, on the CPU or where they are kept."""
        if self._resident is not None:
            return self._resident[upload(np.array(indices, np.int64), self._resident.device)]
        return self._from_file(indices)

    def batches(self, indices: Iterable[np.ndarray], device: torch.device) -> Iterator[Tensor]:
        """The frames of each row of `indices`, on `device`.

        Frames that stream to a GPU are read and copied while it works on the batch before.
        """
        if device.type != "cuda" or self._resident is not None:
            yield from (self.read(row).to(device) for row in indices)
            return
        copier = torch.cuda.Stream(device)

        def fetch(row: np.ndarray) -> Tensor:
            with torch.cuda.stream(copier):
                frames = self._from_file(row, pinned=True).to(copier.device, non_blocking=True)
            copier.synchronize()
            return frames

        for frames in one_ahead(fetch, indices):
            # Or the next copy could reuse this memory while the GPU still reads it.
            frames.record_stream(torch.cuda.current_stream(device))
            yield frames

    def keep_on(self, device: torch.device) -> None:
        """Hold all frames on a GPU that has room for them. Elsewhere they go on streaming."""
        if device.type != "cuda" or self._resident is not None:
            return
        if len(self) * self._frame_bytes < DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]:
            resident = torch.empty((len(self), *self.shape, 3), dtype=torch.uint8, device=device)
            for start in range(0, len(self), CHUNK):
                resident[start : start + CHUNK] = self.read(range(len(self))[start : start + CHUNK])
            self._resident = resident

    def placement_of(self, sample: Sample) -> Placement:
        return placement(sample.size, self.shape, self.imgsz)

    def _from_file(self, indices: Sequence[int] | np.ndarray, pinned: bool = False) -> Tensor:
        frames = torch.empty((len(indices), *self.shape, 3), dtype=torch.uint8, pin_memory=pinned)
        if not self._path.exists():  # Another process made room in the cache.
            self._decoded()
        with self._path.open("rb") as file:
            for frame, index in zip(frames.numpy(), indices, strict=True):
                file.seek(int(index) * self._frame_bytes)
                file.readinto(frame.data)
        return frames

    def _boxes_of(self, sample: Sample) -> np.ndarray:
        boxes = np.array(sample.boxes, np.float32).reshape(-1, 5)
        boxes[:, 1:] = self.placement_of(sample).to_frame(boxes[:, 1:])
        return boxes

    def _decoded(self) -> Path:
        folder = home() / "cache" / "frames"
        folder.mkdir(parents=True, exist_ok=True)
        height, width = self.shape
        path = folder / f"{fingerprint(self.samples)}-{self.imgsz}-{height}x{width}.rgb"
        size = len(self) * self._frame_bytes
        with FileLock(path.with_suffix(".lock")):
            if not path.exists() or path.stat().st_size != size:
                _make_room(folder, size)
                with replacing(path) as draft:
                    self._decode(draft)
            os.utime(path)
        return path

    def _decode(self, path: Path) -> None:
        def frame_of(sample: Sample) -> memoryview:
            return letterbox(read_image(sample.path), self.shape, self.imgsz).data

        with path.open("wb") as file, ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in progress(range(0, len(self), CHUNK), "decoding"):
                file.writelines(pool.map(frame_of, self.samples[start : start + CHUNK]))


def one_ahead(
    fetch: Callable[[np.ndarray], Tensor], rows: Iterable[np.ndarray]
) -> Iterator[Tensor]:
    """Like `map`, with the next result being fetched on a thread while this one is used."""
    with ThreadPoolExecutor(1) as thread:
        waiting = None
        for row in rows:
            ready, waiting = waiting, thread.submit(fetch, row)
            if ready:
                yield ready.result()
        if waiting:
            yield waiting.result()


def _make_room(folder: Path, size: int) -> None:
    files = sorted(folder.glob("*.rgb"), key=lambda path: path.stat().st_mtime)
    held = sum(path.stat().st_size for path in files)
    free = shutil.disk_usage(folder).free
    if size > free + held:
        raise CalfnetError(
            f"the decoded images need {size / 2**30:.1f} GiB in {folder}, which has"
            f" {free / 2**30:.1f} GiB free. Point CALFNET_HOME at a larger disk, or lower imgsz."
        )
    for path in files:
        if held + size <= CACHE_BYTES and size <= free:
            break
        freed = path.stat().st_size
        path.unlink(missing_ok=True)
        held, free = held - freed, free + freed

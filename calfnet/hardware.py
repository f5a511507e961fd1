"""The fast path that this process's hardware allows."""

import ctypes
import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from calfnet.errors import CalfnetError

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4
# The oldest NVIDIA driver for each major version of CUDA.
OLDEST_DRIVERS = {"12": 525, "13": 580}

_gpu_allowed = True


def best_device() -> torch.device:
    """The GPU that this process was given, else the CPU."""
    keep_freed_memory()
    return torch.device("cuda" if _gpu_allowed and torch.cuda.is_available() else "cpu")


def allow_gpu(allowed: bool) -> None:
    """Say whether `best_device` may give a GPU, on any thread of this process."""
    global _gpu_allowed
    _gpu_allowed = allowed


@contextmanager
def on_cpu() -> Iterator[None]:
    """Keep this process off its GPUs. Processes that it starts still see them."""
    before = _gpu_allowed
    allow_gpu(False)
    try:
        yield
    finally:
        allow_gpu(before)


def checked_gpus(expected: float = 1) -> list[str]:
    """The names of this process's GPUs, or the reason why PyTorch cannot use `expected` of them.

    It takes no memory on them, so it is safe beside running trials.
    """
    if not torch.backends.cuda.is_built():
        raise CalfnetError(f"PyTorch {torch.__version__} is built without CUDA. Install one with.")
    try:
        torch.cuda.init()  # Unlike `is_available`, this gives the cause.
    except RuntimeError as error:
        driver = OLDEST_DRIVERS.get(str(torch.version.cuda).partition(".")[0])
        raise CalfnetError(
            f"CUDA does not start ({str(error).partition('. ')[0].strip()}). PyTorch"
            f" {torch.__version__} needs NVIDIA's driver{f' {driver} or later' if driver else ''},"
            " and a container must be given the GPUs, as by `docker run --gpus all`."
        ) from error
    cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    if len(cards) < expected:
        raise CalfnetError(f"PyTorch sees only {len(cards)}. Check CUDA_VISIBLE_DEVICES.")
    built = [name[3:].rstrip("af") for name in torch.cuda.get_arch_list() if name[:3] == "sm_"]
    oldest = min(map(int, built), default=0)
    for card in cards:
        if 10 * card.major + card.minor < oldest:
            raise CalfnetError(
                f"the {card.name} has compute capability {card.major}.{card.minor}, and PyTorch"
                f" {torch.__version__} needs {oldest / 10}. Install its build for an older CUDA,"
                " or hide that card with CUDA_VISIBLE_DEVICES."
            )
    return [card.name for card in cards]


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """An array on the device. A copy from memory that is not pinned may wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def fastest_dtype(device: torch.device) -> torch.dtype:
    """The narrowest type that the device computes natively; emulation is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


@functools.cache
def keep_freed_memory() -> None:
    """Make glibc reuse large blocks, which it would map, fault in and unmap for every tensor."""
    if libc := _glibc():
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        # Tune trains on a second thread, whose 64 MiB heaps are kept only if the pad is larger.
        libc.mallopt(M_TOP_PAD, 2**27)


def release_freed_memory() -> None:
    """Give those blocks back. Another thread may have heaps of its own, and never reuse them."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

"""The fast path that this process's hardware allows."""

import ctypes
import functools
import platform

import torch

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4


def best_device() -> torch.device:
    """The GPU that this process was given, else the CPU."""
    keep_freed_memory()
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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

"""Training BatchNorm and its activation as two passes over the values each way, in Numba.

Values come flat, channels last: float32, or bfloat16 as its bits. They are read in lines of
several whole pixels, against coefficients repeated to that length, so that any number of channels
fills the CPU's vectors. Each thread takes one run of lines, which keeps its sums reproducible.
"""

import math

import numba
import numpy as np
from numpy import float32, ndarray

# A line is about this many values, so that its coefficients stay in the first-level cache.
LINE = 512
LANES = 32
ZERO, ONE = float32(0), float32(1)
IDENTITY, RELU, SILU = range(3)
# Taylor's series of exp, from its highest power.
SERIES = tuple(float32(1 / math.factorial(power)) for power in range(5, -1, -1))

# Without a check for division by zero, and with fused multiply-adds, the loops are vectorised.
compiled = numba.njit(error_model="numpy", fastmath={"contract"}, cache=True)
threaded = numba.njit(error_model="numpy", fastmath={"contract"}, cache=True, parallel=True)


@compiled
def forward(
    values: ndarray,
    out: ndarray,
    weight: ndarray,
    bias: ndarray,
    running: tuple[ndarray, ndarray],
    momentum: float,
    eps: float,
    activation: int,
    threads: int,
) -> ndarray:
    """Fill `out` and move the running statistics.

    Gives the terms that `backward` needs, a line each: the mean, the gain, the bias, and the
    inverse of the deviation.
    """
    channels, count = len(weight), len(values) // len(weight)
    whole = channels * LANES // math.gcd(channels, LANES)
    terms = np.empty((4, whole * max(1, LINE // whole)), float32)
    # Measured from the first pixel, the squares lose no precision to a large mean.
    for channel in range(channels):
        terms[0, channel] = _load(values, channel)
    _repeat(terms[:1], channels)
    lanes = np.zeros((threads, 2, terms.shape[1]), float32)
    _moments(values, terms[0], lanes)
    sums = _pooled(lanes, channels)
    for channel in range(channels):
        offset = sums[0, channel] / count
        mean, variance = terms[0, channel] + offset, max(sums[1, channel] / count - offset**2, 0)
        running[0][channel] += momentum * (mean - running[0][channel])
        running[1][channel] += momentum * (variance * count / (count - 1) - running[1][channel])
        inverse = 1 / math.sqrt(variance + eps)
        terms[0, channel], terms[1, channel] = mean, weight[channel] * inverse
        terms[2, channel], terms[3, channel] = bias[channel], inverse
    _repeat(terms, channels)
    _activate(values, out, terms, activation, threads)
    return terms


@compiled
def backward(
    values: ndarray,
    incoming: ndarray,
    out: ndarray,
    terms: ndarray,
    channels: int,
    activation: int,
    threads: int,
) -> ndarray:
    """Fill `out` with the values' gradient. Gives those of the bias and the weight."""
    count = len(values) // channels
    inverse = terms[3]
    lanes = np.zeros((threads, 2, len(inverse)), float32)
    _through_activation(values, incoming, out, terms, activation, lanes)
    sums = _pooled(lanes, channels)
    shares = np.empty((2, len(inverse)), float32)
    for channel in range(channels):
        sums[1, channel] *= inverse[channel]
        shares[0, channel] = sums[0, channel] / count
        shares[1, channel] = sums[1, channel] / count * inverse[channel]
    _repeat(shares, channels)
    _through_norm(values, out, terms, shares, threads)
    return sums


@threaded
def _moments(values: ndarray, origin: ndarray, lanes: ndarray) -> None:
    for thread in numba.prange(len(lanes)):
        plain, squares = lanes[thread, 0], lanes[thread, 1]
        for start in _starts(len(values), len(origin), thread, len(lanes)):
            line = values[start : start + len(origin)]
            for at in range(len(line)):
                value = _load(line, at) - origin[at]
                plain[at] += value
                squares[at] += value * value


@threaded
def _activate(values: ndarray, out: ndarray, terms: ndarray, activation: int, threads: int) -> None:
    mean, gain, bias = terms[0], terms[1], terms[2]
    for thread in numba.prange(threads):
        for start in _starts(len(values), len(mean), thread, threads):
            line, into = values[start : start + len(mean)], out[start:]
            for at in range(len(line)):
                normalised = (_load(line, at) - mean[at]) * gain[at] + bias[at]
                _store(into, at, _activated(normalised, activation))


@threaded
def _through_activation(
    values: ndarray,
    incoming: ndarray,
    out: ndarray,
    terms: ndarray,
    activation: int,
    lanes: ndarray,
) -> None:
    mean, gain, bias = terms[0], terms[1], terms[2]
    for thread in numba.prange(len(lanes)):
        plain, products = lanes[thread, 0], lanes[thread, 1]
        for start in _starts(len(values), len(mean), thread, len(lanes)):
            line, given, into = values[start : start + len(mean)], incoming[start:], out[start:]
            for at in range(len(line)):
                centred = _load(line, at) - mean[at]
                normalised = centred * gain[at] + bias[at]
                gradient = _load(given, at) * _slope(normalised, activation)
                plain[at] += gradient
                products[at] += gradient * centred
                _store(into, at, gradient)


@threaded
def _through_norm(
    values: ndarray, out: ndarray, terms: ndarray, shares: ndarray, threads: int
) -> None:
    mean, gain, level, slope = terms[0], terms[1], shares[0], shares[1]
    for thread in numba.prange(threads):
        for start in _starts(len(values), len(mean), thread, threads):
            line, into = values[start : start + len(mean)], out[start:]
            for at in range(len(line)):
                explained = level[at] + (_load(line, at) - mean[at]) * slope[at]
                _store(into, at, (_load(into, at) - explained) * gain[at])


@compiled
def _starts(total: int, line: int, thread: int, threads: int) -> range:
    """Where each of a thread's lines starts."""
    run = -(-total // (line * threads)) * line
    return range(run * thread, min(total, run * (thread + 1)), line)


@compiled
def _repeat(terms: ndarray, channels: int) -> None:
    """Fill each line with its first pixel."""
    for row in terms:
        for start in range(channels, len(row), channels):
            rest = row[start:]
            for channel in range(channels):
                rest[channel] = row[channel]


@compiled
def _pooled(lanes: ndarray, channels: int) -> ndarray:
    """Each channel's two sums, over all threads and all pixels of a line."""
    pooled = np.zeros((2, channels))
    for pair in lanes:
        for row in range(2):
            for start in range(0, pair.shape[1], channels):
                rest = pair[row, start:]
                for channel in range(channels):
                    pooled[row, channel] += rest[channel]
    return pooled


@compiled
def _activated(value: float32, activation: int) -> float32:
    if activation == SILU:
        return value * _sigmoid(value)
    return ZERO if activation == RELU and value < 0 else value


@compiled
def _slope(value: float32, activation: int) -> float32:
    if activation == SILU:
        gate = _sigmoid(value)
        return gate * (ONE + value * (ONE - gate))
    return ZERO if activation == RELU and value <= 0 else ONE


@compiled
def _sigmoid(value: float32) -> float32:
    """A call of exp would not be vectorised, so this takes exp(x / 32) ** 32 by its series."""
    small = min(max(value * float32(-1 / 32), -ONE), ONE)
    power = float32(0)
    for coefficient in SERIES:
        power = power * small + coefficient
    for _ in range(5):
        power *= power
    return ONE / (ONE + power)


@compiled
def _load(values: ndarray, at: int) -> float32:
    value = values[at]
    if isinstance(value, np.uint16):
        return np.uint32(value << 16).view(float32)
    return float32(value)


@compiled
def _store(values: ndarray, at: int, value: float32) -> None:
    if isinstance(values[at], np.uint16):
        values[at] = np.uint32(float32(value).view(np.uint32) + 0x8000) >> 16
    else:
        values[at] = value

"""Measuring a latency profile on this device, and its file."""

import hashlib
import json
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

import numpy as np
import scipy.optimize
import torch
from filelock import FileLock

from calfnet.data.letterbox import Shape
from calfnet.deploy.latency import (
    device_name,
    is_on_gpu,
    run_times,
    runtime_predictor,
)
from calfnet.deploy.probes import probes
from calfnet.deploy.runtimes import default_threads, require_runtime
from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.evaluation.predictor import Predictor
from calfnet.files import replacing
from calfnet.models.detector import Detector
from calfnet.progress import say
from calfnet.pruning.profile import Profile
from calfnet.pruning.settings import Runtime
from calfnet.pruning.workload import WORK, Workload, workload_of

FORMAT_VERSION = 1
QUICK_SECONDS, THOROUGH_SECONDS = 12, 90
# However long they take to export.
FEWEST_PROBES = 14
SECONDS_A_PROBE = 0.04
ALIGNMENTS = (8, 16)
# The pull toward an equal share of the time for each kind of work, which settles those that a few
# probes cannot tell apart.
RIDGE = 0.3
MOST_BYTES = 100_000

Timing = tuple[Workload, Shape, float]


def measure_profile(runtime: str, precision: str, threads: int, seconds: float) -> Profile:
    """Export and time probes for about `seconds`, and fit what each kind of work costs."""
    require_runtime(runtime, precision)
    say(f"Measuring what layers cost in {runtime} at {precision}")
    timings: list[Timing] = []
    own_threads, end = torch.get_num_threads(), time.monotonic() + seconds
    for detector, shape in probes():
        predictor = runtime_predictor(detector, runtime, [shape], threads, precision)
        milliseconds = undisturbed_ms(predictor, runtime, threads)
        timings.append((workload_of(detector.network), shape, milliseconds))
        if len(timings) >= FEWEST_PROBES and time.monotonic() >= end:
            break
    torch.set_num_threads(own_threads)
    alignment, rates = fitted(timings)
    return Profile(
        runtime=runtime,
        precision=precision,
        threads=threads,
        device=device_name(runtime),
        alignment=alignment,
        rates=rates,
    )


def measured_ms(profile: Profile, shape: Shape, detector: Detector) -> float:
    """What `profile` predicts, measured on this machine."""
    runtime, threads = profile.runtime, profile.threads
    own_threads = torch.get_num_threads()
    predictor = runtime_predictor(detector, runtime, [shape], threads, profile.precision)
    milliseconds = undisturbed_ms(predictor, runtime, threads, seconds=0.5)
    torch.set_num_threads(own_threads)
    return milliseconds


def undisturbed_ms(
    predictor: Predictor, runtime: str, threads: int, seconds: float = SECONDS_A_PROBE
) -> float:
    """A frame's time, as nearly as can be told on a machine that has other work too."""
    is_serial = threads == 1 and not is_on_gpu(runtime)
    times = run_times(predictor, seconds, time.process_time if is_serial else time.perf_counter)
    return 1000 * float(np.quantile(times, 0.25))


def fitted(timings: list[Timing]) -> tuple[int, tuple[float, ...]]:
    """The alignment, and the rates of 0 or more, with the least relative error."""
    fits = []
    for alignment in ALIGNMENTS:
        shares = np.array(
            [
                np.sum(workload.amounts(workload.channels, shape, alignment), 1) / (ms * 1e6)
                for workload, shape, ms in timings
            ]
        )
        # Work that no probe has does not enter the fit, and costs nothing.
        usual, rates = shares.mean(0), np.zeros(len(WORK))
        seen = np.flatnonzero(usual)
        design = np.vstack([shares[:, seen] / usual[seen], RIDGE * np.eye(len(seen))])
        target = np.r_[np.ones(len(shares)), np.full(len(seen), RIDGE / len(seen))]
        solution, error = scipy.optimize.nnls(design, target)
        rates[seen] = solution / usual[seen]
        fits.append((error, alignment, tuple(float(f"{rate:.4g}") for rate in rates)))
    return min(fits)[1:]


def local_profile(runtime: str, precision: str, threads: int | None) -> Profile:
    """This machine's profile, measured briefly the first time. By default, on every core."""
    threads = threads or default_threads()
    device = hashlib.sha256(f"{FORMAT_VERSION} {device_name(runtime)}".encode()).hexdigest()[:12]
    path = home() / "profiles" / f"{runtime}-{precision}-{threads}-{device}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    # Two measurements at once would slow each other.
    with FileLock(path.with_name("measuring.lock")):
        with suppress(CalfnetError):  # It is missing or damaged.
            return load_profile(path)
        save_profile(profile := measure_profile(runtime, precision, threads, QUICK_SECONDS), path)
    return profile


def save_profile(profile: Profile, path: str | Path) -> None:
    rates = dict(zip(WORK, profile.rates, strict=True))
    content = {"format_version": FORMAT_VERSION, **asdict(profile), "rates": rates}
    with replacing(Path(path)) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def load_profile(path: str | Path) -> Profile:
    """Open what `save_profile` wrote, here or on another device."""
    advice = "Make one with `calfnet bench --save-profile FILE` on the device."
    try:
        with Path(path).open("rb") as file:
            content = json.loads(file.read(MOST_BYTES))
    except OSError as error:
        raise CalfnetError(f"{path}: {error.strerror}. {advice}") from error
    except (ValueError, RecursionError) as error:
        raise CalfnetError(f"{path} is no latency profile ({error}). {advice}") from error
    if not isinstance(content, dict) or not _is_count(content.get("format_version")):
        raise CalfnetError(f"{path} is no latency profile: it has no format_version. {advice}")
    if content["format_version"] > FORMAT_VERSION:
        raise CalfnetError(
            f"{path} has format version {content['format_version']}, and this calfnet reads up to"
            f" {FORMAT_VERSION}. Upgrade calfnet."
        )
    checks = {
        "runtime": lambda value: value in get_args(Runtime),
        "precision": lambda value: value in ("fp32", "fp16", "int8"),
        "threads": _is_count,
        "device": lambda value: isinstance(value, str),
        "alignment": lambda value: _is_count(value) and value in ALIGNMENTS,
        "rates": _are_rates,
    }
    for name, check in checks.items():
        if not check(content.get(name)):
            raise CalfnetError(f"{path}: `{name}` is missing or not valid. {advice}")
    content["rates"] = [content["rates"][kind] for kind in WORK]
    return Profile(**{name: content[name] for name in checks})


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _are_rates(rates: Any) -> bool:
    return (
        isinstance(rates, dict)
        and rates.keys() == set(WORK)
        and all(type(rate) in (int, float) and 0 <= rate < 1e12 for rate in rates.values())
        and any(rates.values())
    )

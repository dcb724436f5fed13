"""Timing calls within one process."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from statistics import median
from timeit import Timer

BLOCK_SECONDS = 1e-3  # short calls are timed in blocks of this duration, to amortize reading the clock

WARM_UP_CALLS, WARM_UP_SECONDS = 40, 0.5


def warm_up(call: Callable[[], object]) -> None:
    """Call `WARM_UP_CALLS` times, or for `WARM_UP_SECONDS`. pylstm's autotuner converges during these calls."""
    end = time.perf_counter() + WARM_UP_SECONDS
    for _ in range(WARM_UP_CALLS):
        call()
        if time.perf_counter() > end:
            break


def measure_median(call: Callable[[], object], seconds: float = 0.1) -> float:
    """The median time of a call, over about `seconds`. The first call only warms the caches, unless it is long."""
    timer = Timer(call)
    first_seconds = timer.timeit(1)
    if first_seconds > 2 * seconds:
        return first_seconds
    calls_per_block = max(1, int(BLOCK_SECONDS / timer.timeit(1))) if first_seconds < BLOCK_SECONDS else 1
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        times.append(timer.timeit(calls_per_block))
    return median(times) / calls_per_block


def wait_until_idle() -> None:
    """Wait up to a second until this process's threads stop spinning, which would slow the next measurement."""
    window = 0.012  # longer than a scheduler tick, at which other threads' time is counted
    for _ in range(int(1 / window)):
        before = time.process_time()
        time.sleep(window)
        if time.process_time() - before < window / 10:
            return


def measure_interleaved(
    calls: Mapping[str, Callable[[], object]], rounds: int, seconds: float = 0.1
) -> dict[str, float]:
    """Each call's median time over `rounds` interleaved rounds, after a warm-up."""
    for call in calls.values():
        warm_up(call)
        wait_until_idle()
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(measure_median(call, seconds))
            wait_until_idle()
    return {name: median(values) for name, values in times.items()}


def format_duration(seconds: float) -> str:
    """Three digits and a unit, such as "410 µs"."""
    for unit, size in (("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"

"""The timing method and the table format of the GPU benchmarks."""

import time
from statistics import geometric_mean, median

from pylstm.support import cuda
from tests.gpu.harness import IS_DRY_RUN

_ROUND_COUNT, _ROUND_SECONDS, _MIN_CALLS = (1, 0, 1) if IS_DRY_RUN else (3, 0.015, 3)


def time_calls(*calls, synchronize=True):
    """Return each call's seconds, including the wait for the GPU: the median of alternating rounds of medians."""
    wait = cuda.get_cupy().cuda.runtime.deviceSynchronize if synchronize and not IS_DRY_RUN else lambda: None

    def time_round(call):
        times, deadline = [], time.perf_counter() + _ROUND_SECONDS
        while len(times) < _MIN_CALLS or time.perf_counter() < deadline:
            start = time.perf_counter()
            call()
            wait()
            times.append(time.perf_counter() - start)
        return median(times)

    rounds = [[time_round(call) for call in calls] for _ in range(_ROUND_COUNT)]
    return [median(column) for column in zip(*rounds, strict=True)]


def print_table(title, rows):
    """`rows` yields a name, torch's seconds, pylstm's seconds and a note. Each is printed as soon as it is measured."""
    print(f"\n{title:34}{'torch, us':>10}{'pylstm':>9}{'ratio':>7}")
    ratios = []
    for name, torch_seconds, seconds, note in rows:
        ratios.append(torch_seconds / seconds)
        figures = "" if IS_DRY_RUN else f"{1e6 * torch_seconds:10.0f}{1e6 * seconds:9.0f}{ratios[-1]:7.2f}"
        print(f"{name:34}{figures}  {note}")
    if not IS_DRY_RUN:
        print(f"geometric mean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")

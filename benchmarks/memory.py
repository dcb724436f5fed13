"""Long input.

Each figure is how far a fresh process's peak resident memory rises during one call of `final`, with the model
(8 -> 32, two layers) and the input already there.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.measurement import run_isolated
from benchmarks.report import ResultLine, format_megabytes
from benchmarks.workloads import Workload
from pylstm.lstm import LSTM

STEP_COUNTS = (100_000, 1_000_000, 10_000_000)


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    increases = {T: run_isolated(_measure_final_call, T, seed) for T in STEP_COUNTS}
    text = ", ".join(f"{format_megabytes(increase)} at {T:,} steps" for T, increase in increases.items())
    return [
        ResultLine(
            "Memory that `final` needs beyond weights and input", text, {str(T): increases[T] for T in STEP_COUNTS}
        )
    ]


def measure_peak_increase(call: Callable[[], object]) -> int:
    """By how many bytes resident memory, at its peak during `call`, exceeds what it was before. It needs Linux."""
    Path("/proc/self/clear_refs").write_text("5")  # sets the peak to the present size
    before = read_peak_memory()
    call()
    return read_peak_memory() - before


def read_peak_memory() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def _measure_final_call(T: int, seed: int) -> int:
    lstm = LSTM(Workload("long", "", 8, 32, 2, 1, T).create_weights(seed))
    x = np.random.default_rng(seed).standard_normal((T, 8), np.float32)
    return measure_peak_increase(lambda: lstm.final(x))

"""Idle time.

The CPU time of the whole process, over three seconds in which it takes one step (128 -> 128) every 32 ms.
"""

from __future__ import annotations

import time

from benchmarks.report import ResultLine
from benchmarks.workloads import WORKLOADS
from pylstm.bench.backends.pylstm import bind_call
from pylstm.lstm import LSTM

PERIOD_SECONDS = 0.032
SECONDS = 3


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    loads = {
        label: _measure_cpu_load(name, seed) for label, name in (("one stream", "step-1"), ("64 streams", "step-64"))
    }
    text = ", ".join(f"{load:.1%} of a core for {label}" for label, load in loads.items())
    return [ResultLine("CPU use at one step every 32 ms", text, loads)]


def _measure_cpu_load(name: str, seed: int) -> float:
    case = WORKLOADS[name].create_case(seed)
    step = bind_call(LSTM(case.weights), case)
    time.sleep(0.3)  # NumPy's own threads spin after they start
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    for _ in range(round(SECONDS / PERIOD_SECONDS)):
        step()
        time.sleep(PERIOD_SECONDS)
    return (time.process_time() - cpu_start) / (time.perf_counter() - wall_start)

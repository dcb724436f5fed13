"""Small calls.

One sequence of 10 steps of 8 -> 32, where handling the arguments is much of the cost. The forms alternate in one
process. The mask drops two steps, and there is one reset.
"""

from __future__ import annotations

import numpy as np

from benchmarks.report import ResultLine
from benchmarks.workloads import Workload
from pylstm.bench.timing import format_duration, measure_interleaved
from pylstm.lstm import LSTM

SMALL = Workload("small", "", 8, 32, 1, 1, 10)


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    case, steps = SMALL.create_case(seed), np.arange(SMALL.T)[None]
    lstm, x, lengths = LSTM(case.weights), case.pad_input(), case.lengths.astype(np.float32)
    mask, reset = ~np.isin(steps, (3, 7)), steps == 5
    float64_x, sequences = x.astype(np.float64), list(x)
    calls = {
        "plain": lambda: lstm(x),
        "`final`": lambda: lstm.final(x),
        "float `lengths`": lambda: lstm(x, lengths=lengths),
        "float64 x": lambda: lstm(float64_x),
        "a list": lambda: lstm(sequences),
        "`mask`": lambda: lstm(x, mask=mask),
        "`reset`": lambda: lstm(x, reset=reset),
    }
    times = measure_interleaved(calls, rounds)
    text = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in times.items())
    return [ResultLine(f"A call on {SMALL.T} steps of {SMALL.I} -> {SMALL.H}", text, times)]

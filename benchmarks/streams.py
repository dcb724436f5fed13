"""Live streams.

A pool holds 10,000 streams of 128 -> 128, of which 64 step in each call. It alternates, in one process, with
`lstm.step` on the same frames and a state that is already one array.
"""

from __future__ import annotations

import numpy as np

from benchmarks.report import ResultLine, format_megabytes
from benchmarks.workloads import WORKLOADS
from pylstm.bench.timing import format_duration, measure_interleaved
from pylstm.lstm import LSTM


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    lstm, rng = LSTM(WORKLOADS["step-64"].create_case(seed).weights), np.random.default_rng(seed)
    pool, names = lstm.streams(), [f"call-{k}" for k in range(10_000)]
    frames = rng.standard_normal((64, lstm.weights.input_size), np.float32)
    for name in names:
        pool.step([name], frames[:1])
    state = lstm.step(frames)[1]
    ids = [names[k] for k in rng.choice(len(names), 64, replace=False)]
    times = measure_interleaved(
        {"pool": lambda: pool.step(ids, frames), "plain": lambda: lstm.step(frames, state)}, 3 * rounds
    )
    cost, states = times["pool"] / times["plain"], len(names) * sum(part.nbytes for part in pool.state(ids[0]))
    text = f"{cost:.2f}x ({format_duration(times['pool'])} against {format_duration(times['plain'])})"
    return [
        ResultLine("Stepping 64 of 10,000 streams, over the time of `lstm.step`", text, data=times),
        ResultLine(
            "Memory for 10,000 streams", f"{format_megabytes(pool.nbytes)} for {format_megabytes(states)} of states"
        ),
    ]

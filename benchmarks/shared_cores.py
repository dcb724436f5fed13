"""Shared cores.

The time of the default thread count over that of `threads=1`, under the same load: beside processes that spin on half
of the cores, and with one process for each core, all running the same model at once. These times are means, so that
stalls count.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from statistics import fmean, median

from benchmarks.report import ResultLine, report_relative_times
from benchmarks.workloads import WORKLOADS
from pylstm.bench import machine
from pylstm.bench.backends.pylstm import bind_call
from pylstm.bench.process import WorkerProcess
from pylstm.lstm import LSTM

WORKLOAD_NAMES = ("step-64", "forecast", "tts", "db-512", "db-1024")  # together they cover every parallel strategy
SECONDS = 0.4


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    with ExitStack() as stack:
        processes = [stack.enter_context(WorkerProcess()) for _ in range(max(machine.get_core_count(), 2))]
        spinners = processes[1 : 1 + len(processes) // 2]
        with_spinners = {
            name: _measure_slowdown(name, processes[:1], spinners, rounds, seed) for name in WORKLOAD_NAMES
        }
        concurrent = {name: _measure_slowdown(name, processes, [], rounds, seed) for name in WORKLOAD_NAMES}
    return [
        report_relative_times("Time beside a busy core, over that of `threads=1`", with_spinners),
        report_relative_times(f"Time with {len(processes)} processes at once, over that of `threads=1`", concurrent),
    ]


def _measure_slowdown(
    name: str, runners: Sequence[WorkerProcess], spinners: Sequence[WorkerProcess], rounds: int, seed: int
) -> float:
    times: dict[int | None, list[float]] = {None: [], 1: []}
    for round_index in range(rounds + 1):
        for threads, samples in times.items():
            spinning = [process.submit(_measure_mean_time, int) for process in spinners]
            running = [process.submit(_time_workload, name, seed, threads) for process in runners]
            results = [future.result() for future in (*running, *spinning)]
            if round_index:  # the first round creates the models, and warms them up
                samples.append(fmean(results[: len(running)]))
    return median(times[None]) / median(times[1])


@cache
def _create_call(name: str, seed: int, threads: int | None) -> Callable[[], object]:
    case = WORKLOADS[name].create_case(seed)
    return bind_call(LSTM(case.weights, threads=threads), case)


def _time_workload(name: str, seed: int, threads: int | None) -> float:
    return _measure_mean_time(_create_call(name, seed, threads))


def _measure_mean_time(call: Callable[[], object]) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS:
        call()
        count += 1
    return elapsed / count

"""Options.

Each option alternates with the plain call on the same shapes, in one process, and its figure is the worst of four
workloads. A projection (to H) is allowed its extra arithmetic, and `trace` and padding the time to write their extra
output once. The mask drops a random tenth of the steps, against the remaining steps given by offsets. A reset
falls on one step in 50. A list and padding are compared with offsets, on the two ragged workloads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.measurement import count_case_flops
from benchmarks.report import ResultLine, report_relative_times
from benchmarks.workloads import WORKLOADS, Workload
from pylstm.bench.backends.pylstm import bind_call
from pylstm.bench.timing import measure_interleaved
from pylstm.lstm import LSTM

WORKLOAD_NAMES = ("forecast", "db-256", "tagger", "events")
PADDED_HIDDEN_SIZES = {25: 32, 50: 64, 150: 160}  # hidden sizes of real models, and the next multiple of 16


class Option(NamedTuple):
    name: str
    call: Callable[[], object]
    baseline: Callable[[], object]
    flop_ratio: float = 1.0  # as a multiple of the plain call's
    extra_output_size: int = 0  # how many more values it returns


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    lines = []
    for label, options in (
        ("a cell's option", _generate_cell_options),
        ("another form of call", _generate_input_forms),
    ):
        worst: dict[str, float] = defaultdict(float)
        for option in (option for name in WORKLOAD_NAMES for option in options(WORKLOADS[name], seed)):
            worst[option.name] = max(worst[option.name], _measure_relative_time(option, rounds))
        lines.append(report_relative_times(f"Time with {label}, over the plain call's, at worst", worst))
    sizes = {}
    for H, padded_size in PADDED_HIDDEN_SIZES.items():
        unpadded, baseline = (
            _create_call(replace(WORKLOADS["forecast"], H=size), seed)[0] for size in (H, padded_size)
        )
        sizes[f"H = {H}:"] = _measure_relative_time(Option("", unpadded, baseline), rounds)
    return [*lines, report_relative_times("Time for a hidden size, over that for the next multiple of 16", sizes)]


def _measure_relative_time(option: Option, rounds: int) -> float:
    calls = {"option": option.call, "plain": option.baseline}
    if option.extra_output_size:
        calls["output"] = lambda: np.ones(option.extra_output_size, np.float32)
    times = measure_interleaved(calls, rounds, 0.05)
    return times["option"] / (times["plain"] * option.flop_ratio + times.get("output", 0))


def _create_call(workload: Workload, seed: int, **options: object) -> tuple[Callable[[], object], int]:
    case = workload.create_case(seed, **options)
    return bind_call(LSTM(case.weights), case), count_case_flops(case)


def _generate_cell_options(workload: Workload, seed: int) -> Iterator[Option]:
    rng, H = np.random.default_rng(seed), workload.H
    baseline, baseline_flops = _create_call(workload, seed)
    for name, options in {
        "peepholes": {"peepholes": rng.uniform(-0.1, 0.1, (3, H))},
        "projection": {"projection": rng.uniform(-1, 1, (H, H)) * H**-0.5},
        "hard sigmoid": {"gate_activation": "hard_sigmoid_0.2"},
    }.items():
        call, flops = _create_call(workload, seed, **options)
        yield Option(name, call, baseline, flops / baseline_flops)


def _generate_input_forms(workload: Workload, seed: int) -> Iterator[Option]:
    case, rng = workload.create_case(seed), np.random.default_rng(seed)
    lstm, x, padded, offsets, valid = LSTM(case.weights), case.x, case.pad_input(), case.offsets, case.valid_mask
    baseline, width = bind_call(lstm, case), case.weights.output_size
    source, starts = (x, offsets) if case.is_ragged else (padded, None)
    mask, reset = rng.random(source.shape[:-1]) > 0.1, rng.random(source.shape[:-1]) < 0.02
    unmasked_rows, unmasked_offsets = source[mask], np.concatenate([[0], np.cumsum(mask)])[offsets]
    yield Option(
        "`mask`", lambda: lstm(source, mask=mask, offsets=starts), lambda: lstm(unmasked_rows, offsets=unmasked_offsets)
    )
    yield Option("`reset`", lambda: lstm(source, reset=reset, offsets=starts), baseline)
    traced = len(x) * width * (2 * workload.layers - 1)
    yield Option("`trace`", lambda: lstm.trace(source, offsets=starts), baseline, extra_output_size=traced)
    if case.is_ragged:
        parts, padding = [part.copy() for part in np.split(x, offsets[1:-1])], int((~valid).sum()) * width
        yield Option("a list", lambda: lstm(parts), baseline)
        yield Option("padding", lambda: lstm(padded, lengths=case.lengths), baseline, extra_output_size=padding)

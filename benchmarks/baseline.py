"""This checkout against another build of pylstm, in the same run. It is for developers, and never published.

Each build has its own long-lived process, and the two alternate. Both get the same arrays, make the same untimed calls
first, and are checked against float64.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.report import ResultLine, report_speedup, summarize_speedups
from benchmarks.suite import Settings
from benchmarks.workloads import WORKLOADS, Workload, create_random_workloads
from pylstm.bench import timing
from pylstm.bench.case import BenchmarkCase
from pylstm.bench.comparison import TOLERANCES
from pylstm.errors import Error

WORKER = Path(__file__).resolve().with_name("baseline_worker.py")
ROUND_SECONDS = 0.1


class Build(AbstractContextManager["Build"]):
    """A process that runs baseline_worker.py with the pylstm of one checkout."""

    def __init__(self, checkout: Path) -> None:
        self.checkout = checkout.resolve()
        environment = os.environ | {"PYTHONPATH": str(self.checkout)}
        self._process: Any = subprocess.Popen(
            [sys.executable, WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()

    def prepare_case(self, case: BenchmarkCase, precision: str, expected: np.ndarray) -> None:
        layers = [[(c.W, c.R, c.compute_total_bias(), c.reverse) for c in layer.cells] for layer in case.weights.layers]
        x = case.x if case.is_step or case.is_ragged else case.pad_input()
        state = case.state and tuple(case.state)
        y, package = self._send_request(
            "prepare", layers, precision, x, state, case.offsets if case.is_ragged else None
        )
        if self.checkout not in package.parents:
            raise Error(f"{self.checkout} must be a built checkout of pylstm, but Python imported {package}.")
        if not (error := np.abs(y.ravel() - expected).max()) <= TOLERANCES[precision]:
            raise Error(f"{self.checkout} gives a wrong result in {precision}: the error in y is {error:.1e}.")
        self._seconds = self._send_request("time", 1, 3)
        self._seconds = self._send_request(
            "time", 1, min(timing.WARM_UP_CALLS, 1 + int(timing.WARM_UP_SECONDS / self._seconds))
        )

    def time_round(self) -> float:
        call_count = max(1, int(timing.BLOCK_SECONDS / self._seconds))
        return self._send_request("time", call_count, max(3, int(ROUND_SECONDS / (call_count * self._seconds))))

    def _send_request(self, *request: Any) -> Any:
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise Error(f"The build in {self.checkout} exited with the error above. Is it compiled?") from None


def compare_builds(checkout: Path, settings: Settings) -> Iterator[ResultLine]:
    """The speedup of this build over the one in `checkout`, on each workload and on average."""
    named = settings.select_workloads(list(WORKLOADS.values()))
    random_shapes = settings.select_workloads(create_random_workloads(settings.shape_count, settings.seed))
    groups = [
        ("workloads", "float32", named),
        ("workloads", "int16", named),
        ("random shapes", "float32", random_shapes),
    ]
    with Build(WORKER.parents[1]) as current_build, Build(checkout) as baseline_build:
        for title, precision, workloads in groups:
            lines = []
            for workload in workloads:
                times = _measure_builds((current_build, baseline_build), workload, precision, settings)
                lines.append(report_speedup(f"{workload.name} ({workload.shape}), {precision}", *times))
                yield lines[-1]
            if lines:
                yield summarize_speedups(f"The {title}, {precision}", lines)


def _measure_builds(builds: Sequence[Build], workload: Workload, precision: str, settings: Settings) -> list[float]:
    case = workload.create_case(settings.seed)
    expected = case.compute_expected().y
    timing.wait_until_idle()
    for build in builds:
        build.prepare_case(case, precision, expected)
    rounds = [[build.time_round() for build in builds] for _ in range(settings.rounds)]
    return [median(times) for times in zip(*rounds, strict=True)]

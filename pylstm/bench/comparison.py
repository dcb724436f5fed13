"""Timing backends on a case: each in its own long-lived process, one at a time, in interleaved rounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager
from statistics import median
from typing import Any

from pylstm.bench import machine, timing, worker
from pylstm.bench.backends import Backend
from pylstm.bench.case import BenchmarkCase, FlatResult
from pylstm.bench.process import WorkerProcess

# By backend name: its fastest variant's "seconds", "rounds", "form", "threads" and "error", or why it was "skipped".
type Times = dict[str, dict[str, Any]]

# The maximum error in y of a correct result. Each is several times the precision's error on random weights.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "int16": 3e-3, "int8": 0.15}


class Comparison(AbstractContextManager["Comparison"]):
    """One worker process per backend, reused across cases."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._processes = {backend: WorkerProcess() for backend in backends}

    def __exit__(self, *exception: object) -> None:
        for process in self._processes.values():
            process.shutdown()

    def run_case(
        self, case: BenchmarkCase, rounds: int, seconds: float = 0.1, tolerances: Mapping[str, float] = TOLERANCES
    ) -> Times:
        """Check every backend against float64, then time each for about `seconds` in each of `rounds`."""
        expected = case.compute_expected()
        timing.wait_until_idle()
        entries = {
            c: self._prepare_backend(c, case, expected, tolerances[c.precision], seconds) for c in self._processes
        }
        samples: dict[Backend, list[list[float]]] = {c: [] for c in entries if "variants" in entries[c]}
        for _ in range(rounds):
            for backend, round_times in samples.items():
                round_times.append(self._processes[backend].call_function(worker.time_round, seconds))
        for backend, round_times in samples.items():
            variants = zip(entries[backend].pop("variants"), zip(*round_times, strict=True), strict=True)
            variant, times = min(variants, key=lambda pair: median(pair[1]))
            entries[backend] |= variant | {"seconds": median(times), "rounds": list(times)}
        return {backend.name: entry | {"peer": backend.is_peer} for backend, entry in entries.items()}

    def _prepare_backend(
        self, backend: Backend, case: BenchmarkCase, expected: FlatResult, tolerance: float, seconds: float
    ) -> dict[str, Any]:
        arguments = backend, case, expected, machine.get_thread_counts(backend.threads), tolerance, seconds
        try:
            return self._processes[backend].call_function(worker.prepare_variants, *arguments)
        except Exception as error:  # each peer raises its own exception types for an unsupported model
            if not backend.is_peer:
                raise
            if isinstance(error, BrokenProcessPool):
                self._processes[backend] = WorkerProcess()
            return {"skipped": str(error).strip().partition("\n")[0] or type(error).__name__}


def find_fastest_peer(times: Times) -> str | None:
    timed = [name for name, entry in times.items() if entry["peer"] and "seconds" in entry]
    return min(timed, key=lambda name: times[name]["seconds"], default=None)

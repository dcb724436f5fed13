"""The sections that time the recurrent layer alone, in pylstm and in the other libraries (its peers)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.measurement import count_case_flops, is_busy
from benchmarks.report import ResultLine, summarize_ratios
from benchmarks.workloads import WORKLOADS, Workload, create_random_workloads
from pylstm.bench.backends import PEERS, Backend, get_installed_peers
from pylstm.bench.comparison import Comparison, find_fastest_peer
from pylstm.bench.process import WorkerProcess
from pylstm.engines import cpu
from pylstm.errors import Error

# A workload's "name", "example" and "shape", the contenders' "times", the machine's "peak" in float32, the fraction
# "peak_fraction" that pylstm reaches, and whether other processes "disturbed" the run.
Row = dict[str, Any]

PRECISIONS = ("float32", "int16", "int8")


@dataclass(frozen=True)
class LayerSection:
    title: str
    kind: str = "lstm"
    precisions: Sequence[str] = ("float32",)
    names: Sequence[str] | None = tuple(WORKLOADS)  # None is random shapes
    reuse_outputs: bool = False  # whether a step writes into preallocated arrays

    def create_workloads(self, shape_count: int, seed: int) -> list[Workload]:
        workloads = (
            create_random_workloads(shape_count, seed)
            if self.names is None
            else [WORKLOADS[name] for name in self.names]
        )
        return [replace(workload, kind=self.kind) for workload in workloads]

    def run_workloads(self, workloads: Sequence[Workload], rounds: int, seed: int) -> Iterator[Row]:
        pylstm_backends = [Backend("pylstm", precision) for precision in self.precisions]
        peers = [peer for precision in self.precisions for peer in get_installed_peers(precision)]
        with WorkerProcess() as process:
            peak = process.call_function(_measure_peak_flops)
        with Comparison(
            [replace(backend, reuse=self.reuse_outputs) for backend in pylstm_backends + peers]
        ) as comparison:
            for workload in workloads:
                case = workload.create_case(seed)
                times = comparison.run_case(case, rounds)
                for name in (backend.name for backend in pylstm_backends if "skipped" in times[backend.name]):
                    raise Error(f"{name} on {workload.name}: {times[name]['skipped']}.")
                peak_fraction = count_case_flops(case) / times["pylstm"]["seconds"] / peak
                results = {"times": times, "peak": peak, "peak_fraction": peak_fraction, "disturbed": is_busy()}
                yield {"name": workload.name, "example": workload.example, "shape": workload.shape, **results}

    def summarize_rows(self, rows: Sequence[Row]) -> Iterator[ResultLine]:
        for precision in self.precisions:
            if speedups := compute_speedups(rows, precision):
                yield summarize_ratios(f"{self.title}, {precision}", speedups)


def find_row_peer(row: Row, precision: str) -> str | None:
    """The fastest peer in float32. Against pylstm's int8, the peers' int8 counts too."""
    times = row["times"]
    return find_fastest_peer({name: times[name] for name in times if precision == "int8" or name in PEERS.values()})


def compute_speedups(rows: Sequence[Row], precision: str) -> dict[str, float]:
    """The fastest peer's time over pylstm's, by workload, wherever a peer ran."""
    pylstm_name = Backend("pylstm", precision).name
    return {
        row["name"]: row["times"][peer]["seconds"] / row["times"][pylstm_name]["seconds"]
        for row in rows
        if (peer := find_row_peer(row, precision))
    }


def _measure_peak_flops() -> float:
    return max(cpu.measure_peak_flops("float32", cpu.get_default_thread_count()) for _ in range(5))


LAYER_SECTIONS = {
    "lstm": LayerSection("LSTM", precisions=PRECISIONS),
    "gru": LayerSection("GRU", "gru", PRECISIONS),
    "random": LayerSection("LSTMs of random shapes", names=None),
    "step-out": LayerSection(
        "step-1 with `out=`, against peers with bound buffers", names=["step-1"], reuse_outputs=True
    ),
}

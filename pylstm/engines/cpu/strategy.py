"""Lists the candidate strategies for parallelizing a call. Results are bitwise independent of the strategy.

Threads form groups. Groups take different directions or sequences, and never synchronize. Within a group, threads
divide either the hidden units, with a barrier at every step, or the layers, with a barrier at every chunk.

An approximate cost model counts each strategy's compute cycles and its cache line transfers between cores. The
transfer latency varies tenfold between machines, so the model only lists the strategies that could be fastest. The
native module times those on the user's calls (cpp/cpu/threads/autotuner.h).
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from pylstm.engines.cpu.panels import PackedCell

# Cycle counts, accurate to a factor of about two.
_STEP_CYCLES = 220  # the latency of one step's dependency chain, for any hidden size
_GATE_CYCLES = 40  # the gates of one vector of hidden units
_TRANSFER_CYCLES = (500, 100, 1500)  # a cache line transfer between cores: typical, minimum and maximum
CYCLES_PER_SECOND = 3e9

_MAX_COST_RATIO = 1.1  # a strategy is a candidate if, at any transfer latency, it costs at most this times the minimum
_MAX_CANDIDATES = 6
_CHUNK_ROWS = 96  # enough that the input GEMM is compute-bound even when W is read from main memory
_TILE_ROWS = 6
_INTERLEAVED_ROWS = 24  # a multiple of the tile height of every instruction set
_MAX_CALL_CYCLES = 4e8  # after about this many cycles on one core, a call returns to Python, which handles signals


class Schedule(IntEnum):
    """How a thread group schedules chunks and layers. Each value is documented in cpp/cpu/forward/task.h."""

    LOCKSTEP = 0
    PIPELINE = 1
    INTERLEAVED = 2


class ParallelStrategy(NamedTuple):
    thread_count: int
    slice_count: int  # threads per group
    schedule: int
    max_sequences: int  # per task
    max_chunk_rows: int  # per input GEMM
    prefetch_threshold_bytes: int  # a thread prefetches its weights if they are larger than this
    serial_seconds: float  # the estimated time on one thread


class CellWorkload(NamedTuple):
    """The weights that one cell reads per step."""

    input_bytes: int  # W
    step_bytes: int  # R and the projection
    block_count: int  # vectors of hidden units


def get_workload(cell: PackedCell) -> CellWorkload:
    step_bytes = cell.R.nbytes + (cell.second.nbytes if cell.second else 0)
    return CellWorkload(cell.W.nbytes, step_bytes, -(-cell.sizes[1] // cell.W.panels.lane_count))


class CpuInfo(NamedTuple):
    thread_count: int
    vector_bytes: int
    l1_bytes: int
    l2_bytes: int


class StrategyPlanner:
    """Lists the candidate strategies for one group of layers."""

    def __init__(self, layers: tuple[CellWorkload, ...], directions: int, cpu: CpuInfo) -> None:
        self._model = model = _CostModel(layers, directions, cpu)
        budget = _MAX_CALL_CYCLES * _CHUNK_ROWS / directions
        self.max_rows = max(128, int(budget / model.estimate_lockstep(_CHUNK_ROWS, 1, 1).cycles))
        self.max_steps = max(8, int(budget / model.estimate_lockstep(1, _CHUNK_ROWS, 1).cycles))

    def get_candidates(self, sequence_count: int, max_length: int, row_count: int) -> list[ParallelStrategy]:
        """For `sequence_count` sequences of at most `max_length` steps, `row_count` in all. Best estimate first."""
        return _get_candidates(self._model, sequence_count, max_length, row_count)


class _Cost(NamedTuple):
    cycles: float
    transfers: float


class _CostModel(NamedTuple):
    """Costs are per thread, for a group of `slice_count` threads that runs `batch_size` sequences in one direction."""

    layers: tuple[CellWorkload, ...]
    directions: int
    cpu: CpuInfo

    def estimate_gemm(self, weight_bytes: float, rows: float, working_set_bytes: float) -> float:
        """The cycles of one GEMM over `weight_bytes` of weights, when the core's working set is `working_set_bytes`.

        One cycle performs two vector multiply-adds, and reads one vector from L2 or half a vector from L3 or memory.
        """
        _, vector_bytes, l1_bytes, l2_bytes = self.cpu
        read_cycles = 0 if working_set_bytes <= l1_bytes else 2 - min(1.0, 0.75 * l2_bytes / working_set_bytes)
        return weight_bytes / vector_bytes * (max(read_cycles, rows / 2) + 0.2 * min(read_cycles, rows / 2))

    def estimate_layers(self, batch_size: float, steps: int, slice_count: int) -> Iterator[tuple[float, float]]:
        """For each layer, the cycles of its input GEMM and of its recurrence."""
        rows = batch_size * steps
        chunks = min(steps, math.ceil(rows / _CHUNK_ROWS))
        working_set_bytes = sum(workload.input_bytes + workload.step_bytes for workload in self.layers) / slice_count
        for input_bytes, step_bytes, blocks in self.layers:
            slice_blocks = math.ceil(blocks / slice_count)
            W, R = input_bytes * slice_blocks / blocks, step_bytes * slice_blocks / blocks
            recurrence = chunks * self.estimate_gemm(R, batch_size, working_set_bytes) + (
                steps - chunks
            ) * self.estimate_gemm(R, batch_size, R)
            yield (
                chunks * self.estimate_gemm(W, rows / chunks, working_set_bytes),
                recurrence + rows * slice_blocks * _GATE_CYCLES + steps * _STEP_CYCLES,
            )

    def estimate_lockstep(self, batch_size: float, steps: int, slice_count: int) -> _Cost:
        """A barrier costs about three transfers, and the cache lines of h are transferred concurrently."""
        cache_lines = (
            batch_size
            * sum(workload.block_count for workload in self.layers)
            * self.cpu.vector_bytes
            / 64
            * (1 - 1 / slice_count)
        )
        transfers = steps * (3 * len(self.layers) * math.log2(slice_count) + cache_lines / 24)
        return _Cost(sum(map(sum, self.estimate_layers(batch_size, steps, slice_count))), transfers)

    def estimate_interleaved(self, batch_size: float, steps: int, slice_count: int) -> _Cost | None:
        """Interleaving hides part of the shorter GEMM if R is read from L2, and overlaps part of each barrier wait."""
        R = max(workload.step_bytes for workload in self.layers) / slice_count
        interleaves = batch_size < 2 and self.cpu.l1_bytes < R <= self.cpu.l2_bytes
        if batch_size * steps < 2 * _INTERLEAVED_ROWS or not (interleaves or (slice_count > 1 and batch_size <= 4)):
            return None
        cycles, transfers = self.estimate_lockstep(batch_size, steps, slice_count)
        if self.cpu.vector_bytes == 32:  # with AVX2's 16 registers, the interleaved tile is too small to gain from this
            return _Cost(1.08 * cycles, 0.7 * transfers)
        overlapped_cycles = sum(map(min, self.estimate_layers(batch_size, steps, slice_count))) / 4
        return _Cost(cycles - overlapped_cycles if interleaves else 1.05 * cycles, 0.7 * transfers)

    def estimate_pipeline(self, batch_size: float, steps: int, slice_count: int, chunks: float) -> _Cost:
        """The slowest thread limits the throughput, and filling the pipeline takes one chunk per layer."""
        stages = list(self.estimate_layers(batch_size, steps, 1))
        layers = [recurrence + (input_gemm if k else 0) for k, (input_gemm, recurrence) in enumerate(stages)]
        total, slowest = sum(map(sum, stages)), max(sum(layers[k::slice_count]) for k in range(slice_count))
        depth = 1 if self.directions == 2 else len(layers)
        if self.directions == 2:  # these run layer by layer
            slowest = sum(recurrence for _, recurrence in stages)
        bottleneck_cycles = max(slowest, total / slice_count)
        cache_lines = batch_size * steps * self.layers[0].block_count * self.cpu.vector_bytes / 16
        return _Cost(
            bottleneck_cycles + (total - bottleneck_cycles) * min(1, depth / chunks),
            6 * (chunks + depth) + cache_lines / 48,
        )

    def enumerate_strategies(
        self, sequence_count: int, steps: int, row_count: int
    ) -> Iterator[tuple[tuple[int, int, Schedule, int], _Cost]]:
        """Each (thread count, slice count, schedule, chunk rows), with the cost of the whole call."""
        D = self.directions
        for threads, slice_count in _enumerate_groupings(self.cpu.thread_count, sequence_count * D):
            groups = threads // slice_count
            subsets = min(sequence_count, groups // math.gcd(groups, D))
            rounds = math.ceil(subsets * D / groups)
            # The group with the longest sequence finishes last.
            mean_other_length = (row_count - steps) / max(sequence_count - 1, 1)
            batch_size = max(1, 1 + (math.ceil(sequence_count / subsets) - 1) * mean_other_length / steps)
            launches = 9 * math.log2(threads) * (len(self.layers) if D == 2 else 1)
            options: list[tuple[Schedule, int, _Cost | None]] = [
                (Schedule.LOCKSTEP, _CHUNK_ROWS, self.estimate_lockstep(batch_size, steps, slice_count)),
                (
                    Schedule.INTERLEAVED,
                    _INTERLEAVED_ROWS * (1 if batch_size * steps < 140 else 2),
                    self.estimate_interleaved(batch_size, steps, slice_count),
                ),
            ]
            if (
                slice_count > 1 and steps >= 8 and batch_size < _TILE_ROWS * 2
            ):  # larger batches divide better by hidden units
                rows = min(_CHUNK_ROWS, _TILE_ROWS * max(2, round(batch_size * steps / 72)))
                chunks = min(steps, batch_size * steps / rows)
                options.append(
                    (Schedule.PIPELINE, rows, self.estimate_pipeline(batch_size, steps, slice_count, chunks))
                )
            for schedule, rows, cost in options:
                if cost:
                    yield (
                        (threads, slice_count, schedule, rows),
                        _Cost(rounds * cost.cycles, rounds * cost.transfers + launches),
                    )


@lru_cache(maxsize=4096)
def _get_candidates(model: _CostModel, sequence_count: int, max_length: int, row_count: int) -> list[ParallelStrategy]:
    costs = dict(model.enumerate_strategies(sequence_count, max_length, row_count))
    serial_cycles = next(iter(costs.values())).cycles
    times = [
        {strategy: cycles + latency * transfers for strategy, (cycles, transfers) in costs.items()}
        for latency in _TRANSFER_CYCLES
    ]
    min_times = [min(strategy_times.values()) for strategy_times in times]
    cost_ratios = {
        strategy: [
            strategy_times[strategy] / min_time for strategy_times, min_time in zip(times, min_times, strict=True)
        ]
        for strategy in costs
    }
    candidates = sorted(
        (strategy for strategy in costs if min(cost_ratios[strategy]) <= _MAX_COST_RATIO),
        key=lambda strategy: min(cost_ratios[strategy]),
    )
    return [
        ParallelStrategy(
            threads,
            slices,
            schedule,
            _CHUNK_ROWS // 2,
            rows,
            model.cpu.l2_bytes * 3 // 4,
            serial_cycles / CYCLES_PER_SECOND,
        )
        for threads, slices, schedule, rows in sorted(candidates[:_MAX_CANDIDATES], key=cost_ratios.__getitem__)
    ]


def _enumerate_groupings(max_threads: int, task_count: int) -> Iterator[tuple[int, int]]:
    """The (thread count, group size) pairs to evaluate, in increasing thread count."""
    for threads in sorted(
        {max(1, max_threads >> shift) for shift in range(max_threads.bit_length())} | {min(2, max_threads)}
    ):
        max_groups = min(threads, task_count)
        for slice_count in sorted(
            {threads // max(1, max_groups >> shift) for shift in range(max_groups.bit_length() + 1)}
        ):
            yield min(threads // slice_count, task_count) * slice_count, slice_count

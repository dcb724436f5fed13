"""Selects the parallel strategy of the backward pass.

The strategy determines the summation order of the gradients. So it is never autotuned, unlike the forward strategy:
it is a function of the batch shape, the thread count and the CPU, and gradients are bitwise reproducible.

Threads take either shards (a direction and a subset of the sequences, with a private copy of the weight gradients) or
slices of the hidden units (with a barrier at every step). An approximate cycle count selects the combination.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from pylstm.engines.cpu.strategy import CYCLES_PER_SECOND, CellWorkload, CpuInfo

# Cycle counts typical of server cores. Only their ratios matter.
_GATE_CYCLES = 40  # the gate derivatives of one vector of hidden units
_BARRIER_CYCLES = 1200
_CACHE_LINE_CYCLES = 20  # transferring one cache line of partial sums to another core
_LAUNCH_CYCLES = 20_000  # dispatching the three phases of a call to the workers
_L2_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 48, 16  # read from L2, and from L3 or memory

_CHUNK_ROWS, _MAX_SEQUENCES = 192, 48


class BackwardStrategy(NamedTuple):
    """The fields are documented in cpp/cpu/backward/backward.h."""

    thread_count: int
    shard_count: int
    slice_count: int
    max_sequences: int
    max_chunk_rows: int
    prefetch_threshold_bytes: int
    serial_seconds: float


@lru_cache(maxsize=1024)
def select_backward_strategy(
    workload: CellWorkload, directions: int, cpu: CpuInfo, sequence_count: int, max_length: int, row_count: int
) -> BackwardStrategy:
    """The strategy for `sequence_count` sequences of at most `max_length` steps, with `row_count` steps in total."""
    cache_bytes = cpu.l2_bytes * 3 // 4
    weight_bytes, cycles_per_byte = workload.input_bytes + workload.step_bytes, 1 / (2 * cpu.vector_bytes)

    def estimate_cycles(threads: int, shard_count: int, slice_count: int) -> float:
        fraction = math.ceil(workload.block_count / slice_count) / workload.block_count
        shard_rows, R = max(max_length, row_count / shard_count), workload.step_bytes * fraction
        compute_cycles, read_cycles = (
            shard_rows * R * cycles_per_byte,
            max_length * R / (_L2_BYTES_PER_CYCLE if cache_bytes >= R else _MEMORY_BYTES_PER_CYCLE),
        )
        recurrence_cycles = max(compute_cycles, read_cycles) + 0.2 * min(
            compute_cycles, read_cycles
        )  # they do not overlap perfectly
        shard_cycles = recurrence_cycles + shard_rows * fraction * (
            (weight_bytes + workload.input_bytes) * cycles_per_byte + workload.block_count * _GATE_CYCLES
        )
        if slice_count > 1:
            cache_lines = shard_rows * workload.block_count * cpu.vector_bytes / 64 * (1 - fraction)
            shard_cycles += max_length * _BARRIER_CYCLES * math.log2(slice_count) + cache_lines * _CACHE_LINE_CYCLES
        reduction_cycles = (
            2 * directions * shard_count * weight_bytes / _MEMORY_BYTES_PER_CYCLE / threads
        )  # write each shard's gradients, then reduce
        return (
            shard_cycles * math.ceil(directions * shard_count * slice_count / threads)
            + reduction_cycles
            + _LAUNCH_CYCLES * math.log2(threads)
        )

    options = [(1, 1, 1)]
    for threads in {max(1, cpu.thread_count >> shift) for shift in range(cpu.thread_count.bit_length())}:
        threads_per_direction = max(1, threads // directions)
        for slice_count in {
            min(threads_per_direction >> shift, workload.block_count)
            for shift in range(threads_per_direction.bit_length())
        }:
            options.append((threads, min(threads_per_direction // slice_count, sequence_count), slice_count))
    best = min(sorted(options), key=lambda option: estimate_cycles(*option))
    return BackwardStrategy(
        *best, _MAX_SEQUENCES, _CHUNK_ROWS, cache_bytes, estimate_cycles(1, 1, 1) / CYCLES_PER_SECOND
    )

"""Attention and batched matrix products on the CPU engine's kernels and thread pool."""

import numpy as np

from pylstm import _cpu
from pylstm.engines.cpu import machine


class AttentionKernels:
    """The arrays of a call are all float32 or all float64. A sample's result depends on no other sample."""

    def __init__(self, threads: int | None = None) -> None:
        self._isa_name, self._thread_count = machine.get_instruction_set().name, machine.resolve_thread_count(threads)

    def batched_matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return `a @ b` for (B, M, K) and (B, K, N) arrays."""
        if not (a.size and b.size):
            return a @ b
        operands = *_get_storage(a), *_get_storage(b)
        return _cpu.batched_matmul(self._isa_name, a.itemsize == 8, *operands, self._thread_count)

    def compute_attention(
        self, query: np.ndarray, key: np.ndarray, value: np.ndarray, head_count: int, scale: float, average: bool
    ) -> np.ndarray:
        """Return unmasked dot-product attention of non-empty arrays, or with `average`, its mean over the queries."""
        query, key, value = np.ascontiguousarray(query), np.ascontiguousarray(key), np.ascontiguousarray(value)
        is_float64 = query.itemsize == 8
        return _cpu.compute_attention(
            self._isa_name, is_float64, query, key, value, head_count, scale, average, self._thread_count
        )


def _get_storage(x: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return a contiguous array, and whether x is its transpose."""
    if x.flags.c_contiguous:
        return x, False
    transposed = x.swapaxes(1, 2)
    return (transposed, True) if transposed.flags.c_contiguous else (x.copy(), False)

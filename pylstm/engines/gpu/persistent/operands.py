"""The arguments of a launch: the weights, the state, and the location of each sequence's rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pylstm.engines.gpu.persistent.backend import ArrayBackend
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import Array


class CellWeights(NamedTuple):
    """One direction's weights or their gradients: contiguous, in torch's layout, with R aligned to 16 bytes."""

    W: Array
    R: Array
    bias: Array | None = None
    recurrent_bias: Array | None = None
    peepholes: Array | None = None


class StatePair(NamedTuple):
    """The state that a pass reads and the one that it writes. They may be the same, except in a `StepLayer`.

    Each is (h, c) or (h,), with contiguous (cells, batch, hidden_size) parts in the layer's dtype.
    """

    source: Sequence[Array | None] | None  # None, or a None part, is zeros
    target: Sequence[Array]
    first_cell: int = 0  # the index of the layer's first direction on axis 0

    def get_addresses(self, backend: ArrayBackend, cell_bytes: int) -> list[int]:
        """Return the addresses of the source's h and c and the target's h and c, with 0 for an absent one."""
        addresses, offset = [0, 0, 0, 0], self.first_cell * cell_bytes
        for start, parts in ((0, self.source or ()), (2, self.target)):
            for index, part in enumerate(parts, start):
                if part is not None:
                    addresses[index] = backend.get_address(part) + offset
        return addresses


class RowLayout(NamedTuple):
    """Locates each step of each sequence among the rows of x and y. See `Rows` in layout.cuh."""

    batch: int
    step_stride: int
    steps: int = 0
    sequence_stride: int = 0
    reverse: bool = False  # the first direction runs backwards in time
    table: Array | None = None
    step_offsets: Array | None = None

    @classmethod
    def from_dense(cls, steps: int, batch: int, time_major: bool, reverse: bool = False) -> RowLayout:
        """For (steps, batch) or (batch, steps) rows. It needs no device memory."""
        return cls(batch, batch, steps, 1, reverse) if time_major else cls(batch, 1, steps, steps, reverse)

    @classmethod
    def from_batch_sizes(cls, backend: ArrayBackend, batch_sizes: np.ndarray) -> RowLayout:
        """For the data of torch's PackedSequence, with the state in sorted order. It uploads one table."""
        batch = int(batch_sizes[0])
        ranks = np.arange(batch)
        lengths = np.searchsorted(-batch_sizes, -ranks)  # the number of steps whose batch size exceeds each rank
        parts = ranks, lengths, ranks, np.cumsum(batch_sizes) - batch_sizes
        table = backend.upload_array(np.concatenate(parts, dtype=np.int32))
        return cls(batch, 0, table=table, step_offsets=table[3 * batch :])

    @classmethod
    def from_plan(cls, backend: ArrayBackend, plan: SequencePlan, first_row: int = 0) -> RowLayout:
        """For a plan without a mask, on arrays that start at `first_row`. Unequal lengths upload one table."""
        step_stride = plan.stride if plan.max_length > 1 else 0
        if plan.sequence_stride is not None and plan.starts[0] == first_row:
            return cls(plan.sequence_count, step_stride, plan.max_length, plan.sequence_stride, plan.reverse)
        table = np.array([plan.order, plan.lengths[plan.order], plan.starts[plan.order] - first_row], np.int32)
        return cls(plan.sequence_count, step_stride, reverse=plan.reverse, table=backend.upload_array(table))

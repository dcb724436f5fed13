"""The plan of torch's input, which is time-major or packed."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from pylstm.sequence import SequencePlan
from pylstm.sequence.plan import get_dense_plan
from pylstm.torch.call import BatchShape


def get_plan(batch: BatchShape) -> SequencePlan:
    if batch.batch_sizes is None:
        return get_dense_plan(batch.sequence_count, batch.step_count, True)
    return _create_packed_plan(batch.batch_sizes, batch.row_count)


@lru_cache(maxsize=4)
def _create_packed_plan(batch_sizes: bytes, row_count: int) -> SequencePlan:
    """The plan reads and writes the rows of a `PackedSequence` in place."""
    sizes = np.frombuffer(batch_sizes, np.int64)
    ranks, first_rows = np.arange(sizes[0]), np.cumsum(sizes) - sizes
    lengths = np.searchsorted(-sizes, -ranks)  # the number of steps that have more sequences than the rank
    starts = np.cumsum(lengths) - lengths
    steps = np.arange(row_count) - np.repeat(starts, lengths)
    return SequencePlan(lengths, starts, row_count, kept_rows=first_rows[steps] + np.repeat(ranks, lengths))

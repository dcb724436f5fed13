"""Splitting a plan into chunks that each fit one cuDNN call, by their sizes and by the memory that they need."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pylstm.engines.base import State
from pylstm.engines.gpu.cudnn.algorithms import StackShape
from pylstm.engines.gpu.cudnn.call import WorkspaceLimitError
from pylstm.errors import DeviceError
from pylstm.sequence import SequencePlan
from pylstm.support import cuda
from pylstm.support.arrays import Array

MAX_STEPS = 65535  # cuDNN rejects more
MAX_BATCH = 65535  # the limit of a grid's second axis; cuDNN does not document how it lays out a batch
MAX_ELEMENTS = 1 << 28  # of a call's x or gates, so that cuDNN's 32-bit indices cannot overflow


class PlanChunk(NamedTuple):
    """Some steps of some sequences."""

    plan: SequencePlan
    sequences: np.ndarray | None = None  # their indices in the full plan, or None for all sequences

    def get_state_indices(self, x: Array) -> Array:
        """Return, on the GPU, the index in the full plan of each nonempty sequence, longest first."""
        plan = self.plan
        if self.sequences is None:
            return plan.get_table("order", x)[: plan.nonempty_count]
        return cuda.get_cupy().asarray(self.sequences[plan.order[: plan.nonempty_count]])

    def get_lengths(self) -> np.ndarray:
        """Return those sequences' lengths. cuDNN rejects an empty sequence, or zeroes its state."""
        return self.plan.lengths[self.plan.order[: self.plan.nonempty_count]].astype(np.int32)

    def split_by_sequences(self, boundaries: list[int]) -> Iterator[PlanChunk]:
        for start, stop in pairwise(boundaries):
            indices = self.plan.order[start:stop]
            yield PlanChunk(self.plan.select(indices), indices if self.sequences is None else self.sequences[indices])

    def split_by_steps(self, boundaries: list[int]) -> Iterator[PlanChunk]:
        for start, stop in pairwise(boundaries):
            yield PlanChunk(self.plan.slice_steps(range(start, stop), self.plan.reverse), self.sequences)


class PlanSplitter:
    """For layers of one shape. Bidirectional layers cannot be split in time, so their plans must fit `max_steps`."""

    def __init__(self, shape: StackShape) -> None:
        gate_count = len(shape.kind.gates) * shape.hidden_size * shape.directions * shape.layer_count
        self._shape, self.max_rows = shape, max(1, MAX_ELEMENTS // max(shape.input_size, gate_count))
        self.max_steps = min(MAX_STEPS, self.max_rows)

    def fits_one_call(self, steps: int, batch: int) -> bool:
        """Whether one call can run a batch whose longest sequence has `steps`, even if cuDNN pads the others."""
        return steps <= self.max_steps and batch <= MAX_BATCH and steps * batch <= self.max_rows

    def run_chunks(self, run_chunk: Callable[[PlanChunk], None], chunk: PlanChunk) -> None:
        """Cover `chunk` with calls, in time order for each sequence. `run_chunk` may raise WorkspaceLimitError."""
        plan = chunk.plan
        if plan.max_length > self.max_steps:
            smaller_chunks = chunk.split_by_steps([*range(0, plan.max_length, self.max_steps), plan.max_length])
        elif not self.fits_one_call(plan.max_length, plan.nonempty_count):
            smaller_chunks = chunk.split_by_sequences(self._get_batch_boundaries(chunk.get_lengths()))
        else:
            try:
                return run_chunk(chunk)
            except WorkspaceLimitError as error:  # its traceback holds the call's arrays, so retry outside this block
                smaller_chunks = self._split_after_error(chunk, error)
        for smaller_chunk in smaller_chunks:
            self.run_chunks(run_chunk, smaller_chunk)

    def _get_batch_boundaries(self, lengths: np.ndarray) -> list[int]:
        boundaries = [0]
        while (start := boundaries[-1]) < len(lengths):
            boundaries.append(start + min(MAX_BATCH, self.max_rows // int(lengths[start]), len(lengths) - start))
        return boundaries

    def _split_after_error(self, chunk: PlanChunk, error: WorkspaceLimitError) -> Iterator[PlanChunk]:
        plan = chunk.plan
        if not self._shape.can_split(plan.max_length, plan.nonempty_count):
            raise DeviceError(f"The GPU has too little free memory for even one sequence. {error}") from None
        if self._shape.can_split(plan.max_length, batch=1):  # a split in time keeps the GPU occupied
            return chunk.split_by_steps(_get_even_boundaries(plan.max_length, error.chunk_count))
        return chunk.split_by_sequences(_get_even_boundaries(plan.nonempty_count, error.chunk_count))


def gather_state(state: State, indices: Array) -> State:
    """Return a copy of some sequences' entries."""
    return tuple([part.take(indices, axis=1) for part in state])


def scatter_state(state: State, indices: Array | slice, entries: State) -> None:
    for part, new_entries in zip(state, entries, strict=True):
        part[:, indices] = new_entries


def _get_even_boundaries(count: int, chunk_count: int) -> list[int]:
    chunk_count = min(chunk_count, count)
    return [index * count // chunk_count for index in range(chunk_count + 1)]

"""A batch of sequences in the layout of an Arrow list column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Sequences(NamedTuple):
    """Concatenated sequences."""

    steps: np.ndarray  # (N, ...)
    offsets: np.ndarray  # (B + 1,), from 0
    is_null: np.ndarray  # (B,): a null row has no steps

    @classmethod
    def from_dense(cls, x: np.ndarray) -> Sequences:
        """From a (B, T, ...) array."""
        B, T = x.shape[:2]
        return cls(x.reshape(B * T, *x.shape[2:]), np.arange(B + 1) * T, np.zeros(B, bool))

    @classmethod
    def concatenate_rows(cls, chunks: Sequence[Sequences]) -> Sequences:
        if len(chunks) == 1:
            return chunks[0]
        steps, _, is_null = zip(*chunks, strict=True)
        offsets = lengths_to_offsets(np.concatenate([chunk.lengths for chunk in chunks]))
        return cls(np.concatenate(steps), offsets, np.concatenate(is_null))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def slice_rows(self, start: int, stop: int) -> Sequences:
        offsets = self.offsets[start : stop + 1]
        return Sequences(self.steps[offsets[0] : offsets[-1]], offsets - offsets[0], self.is_null[start:stop])

    def take_rows(self, rows: np.ndarray) -> Sequences:
        if np.array_equal(rows, np.arange(len(self.is_null))):
            return self
        lengths = self.lengths[rows]
        offsets = lengths_to_offsets(lengths)
        step_indices = np.arange(offsets[-1]) + np.repeat(self.offsets[rows] - offsets[:-1], lengths)
        return Sequences(self.steps[step_indices], offsets, self.is_null[rows])

    def create_prefix_mask(self, lengths: np.ndarray) -> np.ndarray:
        """(N,): true for the first `lengths[b]` steps of each sequence b."""
        return np.arange(len(self.steps)) < np.repeat(self.offsets[:-1] + lengths, self.lengths)


def lengths_to_offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)])

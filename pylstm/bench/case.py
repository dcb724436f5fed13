"""A model with its input, and the flattened results on which all backends must agree."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pylstm.lstm import Recurrent
from pylstm.weights import Weights


@dataclass(frozen=True)
class BenchmarkCase:
    weights: Weights
    x: np.ndarray  # (N, I) float32: the concatenated sequences
    lengths: np.ndarray  # (B,)
    state: Any = None  # in the layout of a call. If set, the case is a single streaming step.

    @classmethod
    def create_random(
        cls, weights: Weights, lengths: np.ndarray, rng: np.random.Generator, step: bool = False
    ) -> BenchmarkCase:
        """Standard normal input. A streaming step starts from the final state of another random step."""
        x = rng.standard_normal((int(lengths.sum()), weights.input_size), np.float32)
        state = Recurrent.from_weights(weights, threads=1).step(x[::-1])[1] if step else None
        return cls(weights, x, lengths, state)

    @property
    def is_step(self) -> bool:
        return self.state is not None

    @property
    def is_ragged(self) -> bool:
        return bool(self.lengths.min() < self.lengths.max())

    @property
    def offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @property
    def valid_mask(self) -> np.ndarray:
        """(B, T): true for the steps of the padded batch that are not padding."""
        return np.arange(self.lengths.max()) < self.lengths[:, None]

    def pad_input(self, time_major: bool = False) -> np.ndarray:
        """x as a contiguous (B, T, I) or (T, B, I) array."""
        padded = np.zeros((*self.valid_mask.shape, self.x.shape[1]), np.float32)
        padded[self.valid_mask] = self.x
        return np.ascontiguousarray(padded.swapaxes(0, 1)) if time_major else padded

    def unpad_output(self, y: Any) -> np.ndarray:
        """(T, B, width) as (N, width)."""
        return np.asarray(y).swapaxes(0, 1)[self.valid_mask]

    def compute_expected(self) -> FlatResult:
        y, state = Recurrent.from_weights(self.weights, precision="float64")(self.x, self.state, offsets=self.offsets)
        return self.to_result(y, state)

    def split_state(self, state: Any) -> tuple[Any, ...]:
        """A state as a tuple of its parts. pylstm and torch both return a GRU's h without a tuple."""
        return (state,) if len(self.weights.kind.state_names) == 1 else tuple(state)

    def to_result(self, y: Any, state: Any) -> FlatResult:
        return FlatResult.from_arrays(y, *self.split_state(state))


@dataclass(frozen=True)
class FlatResult:
    """y, h and c as vectors: y in the order of `BenchmarkCase.x`, and the states by cell. A GRU's c is empty."""

    y: np.ndarray
    h: np.ndarray
    c: np.ndarray

    @classmethod
    def from_arrays(cls, y: Any, h: Iterable[Any], c: Iterable[Any] = ((),)) -> FlatResult:
        return cls(np.ravel(np.asarray(y)), *(np.concatenate([np.ravel(np.asarray(a)) for a in s]) for s in (h, c)))

    def compute_errors(self, expected: FlatResult) -> tuple[float, float]:
        """The maximum error in y and in the state. c is unbounded, so its error is relative above 1."""
        state = [np.abs(self.h - expected.h), np.abs(self.c - expected.c) / np.maximum(np.abs(expected.c), 1)]
        return float(np.abs(self.y - expected.y).max()), float(np.concatenate(state).max())


def sample_ragged_lengths(B: int, T: int, rng: np.random.Generator) -> np.ndarray:
    """Log-normal (median T / 3.5, sigma 0.6), clipped to [1, T]. At least one length is T."""
    lengths = np.clip(np.rint(rng.lognormal(math.log(T / 3.5), 0.6, B)), 1, T).astype(np.int64)
    lengths[rng.integers(B)] = T
    return lengths

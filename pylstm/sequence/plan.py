"""`SequencePlan`: the row index of each step of each sequence, and the execution order."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from pylstm.errors import InputError
from pylstm.sequence import counts
from pylstm.serialization import Serializable
from pylstm.support import cuda
from pylstm.support.arrays import Array, as_array, get_namespace

_MAX_CACHED_PLAN_ROWS = 1 << 14  # above this row count, creating a plan is a negligible part of a call


def _make_read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False, repr=False)
class SequencePlan(Serializable):
    """An immutable map between *sequence rows*, in the caller's order, and *batch rows*, in execution order.

    Batch rows hold step 0 of every sequence, longest first, then step 1 of those still active, and so on.
    A sequence's *rank* is its index in that order. Step t of sequence s is sequence row `starts[s] + t * stride`.
    If a mask removed rows, that number is instead an index into `kept_rows`. Tables are computed lazily.

    The constructor takes validated int64 arrays, without a copy. Users call `from_lengths` or `from_offsets`.
    """

    lengths: np.ndarray  # (B,), in the caller's order
    starts: np.ndarray  # (B,)
    row_count: int  # the number of sequence rows, including padding
    stride: int = 1
    kept_rows: np.ndarray | None = None  # the sequence rows that a mask did not remove
    reverse: bool = False  # each sequence is run from its last step to its first

    def __post_init__(self) -> None:
        for table in (self.lengths, self.starts, self.kept_rows):
            if table is not None:
                table.setflags(write=False)

    @classmethod
    def from_offsets(cls, offsets: Any, reverse: bool = False) -> SequencePlan:
        """Sequence s is rows `offsets[s]` up to `offsets[s + 1]`."""
        parsed_offsets = counts.parse_offsets(offsets)
        return cls(
            parsed_offsets[1:] - parsed_offsets[:-1],
            parsed_offsets[:-1],
            int(parsed_offsets[-1]),
            reverse=bool(reverse),
        )

    @classmethod
    def from_lengths(cls, lengths: Any, reverse: bool = False) -> SequencePlan:
        """The sequences are concatenated, with no padding."""
        parsed_lengths = counts.parse_lengths(lengths)
        return cls(
            parsed_lengths, np.cumsum(parsed_lengths) - parsed_lengths, int(parsed_lengths.sum()), reverse=bool(reverse)
        )

    def __repr__(self) -> str:
        sizes = f"{self.sequence_count} sequences, {self.total_steps} steps, longest {self.max_length}"
        return f"SequencePlan({sizes}, reverse={self.reverse})"

    @property
    def sequence_count(self) -> int:
        """B."""
        return len(self.lengths)

    @cached_property
    def total_steps(self) -> int:
        """N: the sum of the lengths, which is the number of batch rows."""
        return int(self.lengths.sum())

    @cached_property
    def max_length(self) -> int:
        return int(self.lengths.max(initial=0))

    # Tables

    @cached_property
    def order(self) -> np.ndarray:
        """Rank -> sequence: longest first, ties in the caller's order."""
        return _make_read_only(np.argsort(-self.lengths, kind="stable"))

    @cached_property
    def ranks(self) -> np.ndarray:
        """Sequence -> rank: the inverse of `order`."""
        return _make_read_only(np.argsort(self.order))

    @cached_property
    def batch_sizes(self) -> np.ndarray:
        """The number of active sequences at each step."""
        ended = np.cumsum(np.bincount(self.lengths, minlength=1))
        return _make_read_only(self.sequence_count - ended[:-1])

    @cached_property
    def step_offsets(self) -> np.ndarray:
        """Step t is batch rows `step_offsets[t]` up to `step_offsets[t + 1]`."""
        return _make_read_only(np.cumulative_sum(self.batch_sizes, include_initial=True))

    @cached_property
    def index(self) -> np.ndarray:
        """Batch row -> sequence row."""
        step = np.repeat(np.arange(self.max_length), self.batch_sizes)
        rank = np.arange(self.total_steps) - self.step_offsets[step]
        return self._get_row_indices(self.order[rank], step)

    @cached_property
    def visited_rows(self) -> np.ndarray:
        """The sequence rows that are run: sequence after sequence, each in processing order."""
        sequence = np.repeat(np.arange(self.sequence_count), self.lengths)
        return self._get_row_indices(sequence, np.arange(self.total_steps) - self.sequence_offsets[sequence])

    @cached_property
    def sequence_offsets(self) -> np.ndarray:
        """Sequence s is `visited_rows[sequence_offsets[s] : sequence_offsets[s + 1]]`."""
        return _make_read_only(np.cumulative_sum(self.lengths, include_initial=True))

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether the sequences are concatenated in order with no gaps, so that `visited_rows` is 0, 1, 2, ..."""
        is_dense_forward = (
            self.total_steps == self.row_count
            and self.kept_rows is None
            and not self.reverse
            and (self.stride == 1 or self.max_length < 2)
        )
        return is_dense_forward and np.array_equal(self.starts, self.sequence_offsets[:-1])

    @cached_property
    def last_rows(self) -> np.ndarray:
        """Sequence -> the batch row of its last step, or 0 if it is empty."""
        rows = self.step_offsets[self.lengths - 1] + self.ranks
        rows[self.lengths == 0] = 0
        return _make_read_only(rows)

    @cached_property
    def nonempty_count(self) -> int:
        """The number of non-empty sequences. They come first in `order`."""
        return int(np.count_nonzero(self.lengths))

    @cached_property
    def sequence_stride(self) -> int | None:
        """The row distance between sequences, if they have equal lengths, equal spacing and no mask."""
        if (
            not self.total_steps
            or self.kept_rows is not None
            or self.total_steps != self.sequence_count * self.max_length
        ):
            return None
        gaps = np.diff(self.starts)
        return 0 if not len(gaps) else int(gaps[0]) if gaps.min() == gaps.max() > 0 else None

    def _get_row_indices(self, sequence: np.ndarray, step: np.ndarray) -> np.ndarray:
        if self.reverse:
            step = self.lengths[sequence] - 1 - step
        position = self.starts[sequence] + step * self.stride
        return _make_read_only(position if self.kept_rows is None else self.kept_rows[position])

    def get_cached[T](self, key: Hashable, create: Callable[[], T]) -> T:
        """Cache a value derived from this plan, such as its native form, for the plan's lifetime."""
        cache = self.__dict__.setdefault("_memo", {})
        if key not in cache:
            cache[key] = create()
        return cache[key]

    def get_cached_on_device[T](self, key: Hashable, create: Callable[[], T]) -> T:
        """Like `get_cached`, for GPU arrays. They are reused only on the CUDA stream that created them."""
        cache: dict[Hashable, tuple[Hashable, T]] = self.get_cached("uploads", dict)
        queue = cuda.get_queue_key()
        entry = cache.get(key)
        if entry is None or entry[0] != queue:
            entry = cache[key] = queue, create()
        return entry[1]

    def get_table(self, name: str, reference_array: Array) -> Array:
        """`order`, `ranks`, `last_rows` or `index`, on the device of `reference_array`. One upload copies all four."""
        if isinstance(reference_array, np.ndarray):
            return getattr(self, name)
        return self.get_cached_on_device("tables", self._upload_tables)[name]

    def _upload_tables(self) -> dict[str, Array]:
        names, B = ("order", "ranks", "last_rows", "index"), self.sequence_count
        dtype = np.int32 if self.row_count <= np.iinfo(np.int32).max else np.int64
        concatenated = cuda.get_cupy().asarray(np.concatenate([getattr(self, name) for name in names], dtype=dtype))
        return dict(
            zip(
                names,
                (concatenated[:B], concatenated[B : 2 * B], concatenated[2 * B : 3 * B], concatenated[3 * B :]),
                strict=True,
            )
        )

    # Other plans over the same rows

    def reversed(self) -> SequencePlan:
        """The same sequences, in the opposite direction."""
        return self.get_cached("reversed", lambda: self._replace_sequences(self.lengths, self.starts, not self.reverse))

    def select(self, sequences: slice | np.ndarray) -> SequencePlan:
        """A subset of the sequences, without duplicates."""
        if not isinstance(sequences, slice):
            sequences = np.arange(self.sequence_count)[sequences]
            if len(np.unique(sequences)) < len(sequences):
                raise InputError(f"sequences must name each sequence at most once, but it is {sequences.tolist()}.")
        return self._replace_sequences(self.lengths[sequences], self.starts[sequences], self.reverse)

    def slice_steps(self, steps: range | None, reverse: bool = False) -> SequencePlan:
        """A range of steps (None for all), indexed in the processing order of the direction `reverse`."""
        if steps is None:
            return self if reverse == self.reverse else self.reversed()
        lengths = np.clip(self.lengths - steps.start, 0, len(steps))
        skipped = np.maximum(self.lengths - steps.stop, 0) if reverse else np.minimum(self.lengths, steps.start)
        return self._replace_sequences(lengths, self.starts + skipped * self.stride, reverse)

    def _replace_sequences(self, lengths: np.ndarray, starts: np.ndarray, reverse: bool) -> SequencePlan:
        return SequencePlan(lengths, starts, self.row_count, self.stride, self.kept_rows, reverse)

    # Row permutations

    def to_batch(self, flat: Array, out: Array | None = None, add: bool = False) -> Array:
        """Gather sequence rows into batch rows. With `add`, they are added to `out`."""
        flat = self._check_row_count(flat, self.row_count, "flat")
        self._check_out(out, flat, self.total_steps, add)
        batch = flat[self.get_table("index", flat)]
        if out is None:
            return batch
        out[...] = out + batch if add else batch
        return out

    def to_sequence(self, batch: Array, out: Array | None = None, add: bool = False) -> Array:
        """Scatter batch rows back to sequence rows. With `add`, they are added to `out`."""
        batch = self._check_row_count(batch, self.total_steps, "batch")
        self._check_out(out, batch, self.row_count, add)
        xp, index = get_namespace(batch), self.get_table("index", batch)
        if out is None:
            out = (xp.empty if self.total_steps == self.row_count else xp.zeros)(
                (self.row_count, *batch.shape[1:]), batch.dtype
            )
        elif not add and xp.may_share_memory(out, batch):
            batch = batch.copy()
        out[index] = out[index] + batch if add else batch
        return out

    def flip(self, flat: Array) -> Array:
        """Sequence rows with each sequence reversed within its own length."""
        return self.to_sequence(self.reversed().to_batch(flat))

    def step(self, batch: Array, t: int) -> Array:
        """A view of step t's batch rows."""
        batch = self._check_row_count(batch, self.total_steps, "batch")
        if not isinstance(t, int | np.integer) or not 0 <= t < self.max_length:
            raise InputError(f"t is {t!r}, but the plan has {self.max_length} steps, counted from 0.")
        return batch[int(self.step_offsets[t]) : int(self.step_offsets[t + 1])]

    def sort(self, state: Array, axis: int = 0) -> Array:
        """One row for each sequence, from the caller's order to longest first."""
        return self._permute_sequences(state, "order", axis)

    def unsort(self, state: Array, axis: int = 0) -> Array:
        """The inverse of `sort`."""
        return self._permute_sequences(state, "ranks", axis)

    def last(self, batch: Array) -> Array:
        """The row that each sequence processed last, in the caller's order. An empty sequence gets zeros."""
        batch = self._check_row_count(batch, self.total_steps, "batch")
        if not self.total_steps:
            return get_namespace(batch).zeros((self.sequence_count, *batch.shape[1:]), batch.dtype)
        rows = batch[self.get_table("last_rows", batch)]
        if self.nonempty_count < self.sequence_count:
            rows[self.get_table("order", batch)[self.nonempty_count :]] = 0
        return rows

    def _permute_sequences(self, state: Array, table: str, axis: int) -> Array:
        state = self._check_row_count(state, self.sequence_count, "state", axis)
        return state.take(self.get_table(table, state), axis=axis)

    def _check_row_count(self, value: Any, row_count: int, name: str, axis: int = 0) -> Array:
        array = as_array(value, name)
        if not -array.ndim <= axis < array.ndim or array.shape[axis] != row_count:
            raise InputError(
                f"{name} must have {row_count} rows along axis {axis} for {self!r}, but it is {array.shape}."
            )
        return array

    @staticmethod
    def _check_out(out: Array | None, source: Array, row_count: int, add: bool) -> None:
        if out is None:
            if add:
                raise InputError("add=True needs out=, the array to add to.")
            return
        shape, xp = (row_count, *source.shape[1:]), get_namespace(source)
        if not isinstance(out, xp.ndarray) or out.shape != shape or out.dtype != source.dtype:
            received = f"{type(out).__name__} {getattr(out, 'dtype', '')} {getattr(out, 'shape', '')}"
            raise InputError(f"out must be a {xp.__name__} array of {source.dtype} {shape}, but it is {received}.")
        if xp is np and not out.flags.writeable:
            raise InputError("out must be writable, but it is read-only.")


def make_padded_plan(lengths: np.ndarray, T: int, time_major: bool) -> SequencePlan:
    """The plan of a (B, T) or (T, B) block of rows."""
    B = len(lengths)
    return SequencePlan(lengths, np.arange(B) * (1 if time_major else T), B * T, stride=B if time_major else 1)


def get_dense_plan(B: int, T: int, time_major: bool) -> SequencePlan:
    """The plan of a block with no padding. Small plans are cached, as creating one costs more than a short call."""
    return (_get_cached_dense_plan if B * T <= _MAX_CACHED_PLAN_ROWS and T else _make_dense_plan)(B, T, time_major)


def _make_dense_plan(B: int, T: int, time_major: bool) -> SequencePlan:
    return make_padded_plan(np.full(B, T, np.int64), T, time_major)


_get_cached_dense_plan = lru_cache(maxsize=32)(_make_dense_plan)

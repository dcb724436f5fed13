"""Converts the state between the caller's form, `(h, c)` or h, and the parts that engines update in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pylstm.cell import Cell
from pylstm.engines.base import State, StatePart
from pylstm.errors import InputError
from pylstm.sequence.segments import Segments
from pylstm.support import arrays
from pylstm.support.arrays import Array, Device

_MAX_DEPTH = 4  # exceeds the rank of any part of a state


class StateLayout:
    """The shapes and initial values of a model's state. `batch_shape` is (B,), or () for unbatched input."""

    def __init__(self, cells: Sequence[Cell], device: Device, dtype: np.dtype) -> None:
        self._device, self._dtype = device, dtype
        self.reverse = [cell.reverse for cell in cells]
        self.names = cells[0].kind.state_names
        self._widths = {name: [cell.state_sizes[k] for cell in cells] for k, name in enumerate(self.names)}
        self._initial_values = {name: [getattr(cell, f"initial_{name}") for cell in cells] for name in self.names}
        self.is_uniform = all(len(set(widths)) == 1 for widths in self._widths.values())
        shares_index = self.is_uniform and len(set(self.reverse)) == 1  # then one index serves every cell at once
        self._by_direction: list[tuple[Any, bool]] = (
            [(..., self.reverse[0])] if shares_index else [*enumerate(self.reverse)]
        )
        self.starts_at_zero = all(value is None for values in self._initial_values.values() for value in values)

    def parse_state(self, state: Any, batch_shape: tuple[int, ...]) -> State:
        """New arrays that hold `state`, or the initial state if it is None."""
        parts = [state] * len(self.names) if state is None else self._split_parts(state, batch_shape)
        return tuple([self._copy_part(part, name, batch_shape) for part, name in zip(parts, self.names, strict=True)])

    def get_batch_size(self, state: Any) -> int | None:
        """The batch size that an unvalidated batched `state` has, or else the one that a stored initial state fixes."""
        is_pair = len(self.names) > 1 and isinstance(state, tuple | list)
        for part in state if is_pair else [state]:
            if part is not None:
                first_entry = part[0] if isinstance(part, tuple | list) and part else part
                shape = (
                    first_entry.shape if arrays.is_array(first_entry) else arrays.as_array(first_entry, "state").shape
                )
                return shape[-2] if len(shape) >= 2 else None
        stored = [value for values in self._initial_values.values() for value in values if value is not None]
        return next((len(value) for value in stored if value.ndim == 2 and len(value) > 1), None)

    def format_state(self, state: State, batch_shape: tuple[int, ...], convert_result: Callable[[Array], Any]) -> Any:
        """The state in the caller's form."""
        if self.is_uniform:
            parts = [convert_result(part if batch_shape else part[:, 0]) for part in state]
        else:
            parts = [tuple(convert_result(entry if batch_shape else entry[0]) for entry in part) for part in state]
        return tuple(parts) if len(parts) > 1 else parts[0]

    def scatter_to_segments(self, state: State, segments: Segments, segment_count: int) -> State:
        """One state for each segment: the sequence's state for the segment that is processed first, otherwise zero."""
        segment_states = tuple([self._allocate_zeros(name, segment_count) for name in self.names])
        asarray = self._device.xp.asarray
        for entries, reverse in self._by_direction:
            index = asarray(segments.last_indices if reverse else segments.first_indices)
            for target, part in zip(segment_states, state, strict=True):
                target[entries][..., index, :] = part[entries]
            if not reverse and len(discarded := segments.reset_at_start):
                for target in segment_states:
                    target[entries][..., index[asarray(discarded)], :] = 0
        return segment_states

    def gather_from_segments(self, segment_states: State, segments: Segments) -> State:
        """The state of the segment that each sequence processed last."""
        xp = self._device.xp
        if self.is_uniform and len(self._by_direction) == 1:
            index = xp.asarray(segments.first_indices if self.reverse[0] else segments.last_indices)
            return tuple([part.take(index, 1) for part in segment_states])
        first, last = xp.asarray(segments.first_indices), xp.asarray(segments.last_indices)
        parts = [
            [part[k][first if reverse else last] for k, reverse in enumerate(self.reverse)] for part in segment_states
        ]
        return tuple(map(xp.stack, parts) if self.is_uniform else parts)

    def _split_parts(self, state: Any, batch_shape: tuple[int, ...]) -> Sequence[Any]:
        """Split the caller's state into its parts. One cell's entry of a part has the axes (*batch_shape, width)."""
        is_pair = isinstance(state, tuple | list) and len(state) == 2
        if len(self.names) == 1:
            if (
                is_pair
                and _get_depth(state[0]) == len(batch_shape) + 2
                and _get_depth(state[1]) == len(batch_shape) + 2
            ):
                raise InputError("state is a pair, as an LSTM's is, but this model's state is h alone.")
            return (state,)
        if not is_pair:
            received = type(state).__name__ + (f" of {len(state)}" if isinstance(state, tuple | list) else "")
            raise InputError(f"state must be the pair (h, c), or None, but it is a {received}.")
        if not self.is_uniform and _get_depth(state[0]) == len(batch_shape) + 1:
            raise InputError("state must be the pair (h, c), each a tuple of arrays, but it is one tuple of arrays.")
        return state

    def _allocate_zeros(self, name: str, B: int) -> StatePart:
        widths, zeros = self._widths[name], self._device.xp.zeros
        if self.is_uniform:
            return zeros((len(widths), B, widths[0]), self._dtype)
        return [zeros((B, width), self._dtype) for width in widths]

    def _create_initial_part(self, name: str, batch_shape: tuple[int, ...]) -> StatePart:
        B = batch_shape[0] if batch_shape else 1
        part = self._allocate_zeros(name, B)
        if self.starts_at_zero:
            return part
        for k, stored in enumerate(self._initial_values[name]):
            if stored is None:
                continue
            if stored.ndim == 2 and len(stored) not in (1, B):
                raise InputError(
                    f"The model stores an initial {name} for exactly {len(stored)} sequences, but x has {B}. "
                    "Pass a state."
                )
            part[k][...] = self._device.to_device(stored, self._dtype)
        return part

    def _copy_part(self, value: Any, name: str, batch_shape: tuple[int, ...]) -> StatePart:
        widths = self._widths[name]
        if value is None:
            return self._create_initial_part(name, batch_shape)
        B = batch_shape[0] if batch_shape else 1
        if self.is_uniform:
            axes = "(layers * directions, batch, width)" if batch_shape else "(layers * directions, width)"
            copy = self._check_and_copy(value, f"state's {name}", (len(widths), *batch_shape, widths[0]), axes)
            return copy if batch_shape else copy.reshape(len(widths), 1, widths[0])
        indexable = isinstance(value, tuple | list) or (arrays.is_array(value) and value.ndim)
        if not indexable or len(value) != len(widths):
            raise InputError(f"The layers differ in width, so state's {name} must be a tuple of {len(widths)} arrays.")
        axes = "(batch, width)" if batch_shape else "(width,)"
        return [
            self._check_and_copy(value[k], f"state's {name}[{k}]", (*batch_shape, width), axes).reshape(B, width)
            for k, width in enumerate(widths)
        ]

    def _check_and_copy(self, value: Any, name: str, shape: tuple[int, ...], axes: str) -> Array:
        array = arrays.as_array(value, name)
        self._device.check_device(array, name)
        if array.shape != shape:
            raise InputError(f"{name} must be {axes} = {shape} for this input, but it is {array.shape}.")
        converted = self._device.to_device(array, self._dtype)
        return converted.copy() if converted is array else converted


def _get_depth(value: Any) -> int:
    """The number of axes, counting those of nested tuples and lists, whose items may differ in shape."""
    depth = 0
    while isinstance(value, tuple | list) and value and depth < _MAX_DEPTH:
        value, depth = value[0], depth + 1
    return depth + getattr(value, "ndim", 0)


def select_sequences(state: State, sequences: slice) -> State:
    """A view of some sequences' entries."""
    return tuple([[e[sequences] for e in part] if isinstance(part, list) else part[:, sequences] for part in state])


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each array of a state or a result: an array, or nested tuples of arrays."""
    return tuple([map_arrays(function, part) for part in value]) if type(value) is tuple else function(value)


def flatten_arrays(value: Any) -> list[Any]:
    """The arrays of a state or a result, as a flat list."""
    return [leaf for part in value for leaf in flatten_arrays(part)] if type(value) is tuple else [value]

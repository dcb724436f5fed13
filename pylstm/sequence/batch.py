"""Validates each input form, and converts it to rows and one plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from pylstm.errors import InputError
from pylstm.sequence import counts
from pylstm.sequence.plan import SequencePlan, get_dense_plan, make_padded_plan
from pylstm.sequence.segments import Segments, apply_mask_and_reset
from pylstm.support import arrays
from pylstm.support.arrays import Array, Device


@dataclass(slots=True)
class Batch:
    """A call's input."""

    x: Array  # (..., I), in the caller's layout. The leading axes, flattened, are the plan's sequence rows.
    plan: SequencePlan
    batch_shape: tuple[int, ...]  # the state's batch axis: (B,), or () for one unbatched sequence
    convert_result: Callable[[Array], Any]  # converts a result to the caller's array type
    list_offsets: list[int] | None = None  # the B + 1 row offsets of the sequences, if x is a list
    segments: Segments | None = None

    def restore_layout(self, rows: Array) -> Any:
        """Convert a result with one row for each sequence row to the input form of x."""
        if self.list_offsets is None:
            return self.convert_result(rows.reshape(*self.x.shape[:-1], rows.shape[1]))
        flat = self.convert_result(rows)
        return [flat[start:end] for start, end in pairwise(self.list_offsets)]


def parse_batch(
    input_size: int,
    device: Device,
    dtype: np.dtype,
    x: Any,
    lengths: Any,
    offsets: Any,
    plan: SequencePlan | None,
    mask: Any,
    reset: Any,
    time_major: bool,
) -> Batch:
    """Validate the arguments of a call to a model with the given input size."""
    layout_argument_count = (lengths is not None) + (offsets is not None) + (plan is not None)
    if layout_argument_count > 1:
        raise InputError("lengths, offsets and plan are mutually exclusive. Pass only one of them.")
    if (sequences := _as_sequence_list(x)) is None:
        batch = _parse_array(x, input_size, device, lengths, offsets, plan, time_major)
    elif layout_argument_count:
        raise InputError("x is a list of sequences, so lengths, offsets and plan must be None.")
    else:
        batch = _parse_sequence_list(sequences, input_size, device, dtype)
    if mask is not None or reset is not None:
        flags = _parse_row_flags(mask, "mask", batch), _parse_row_flags(reset, "reset", batch)
        batch.plan, batch.segments = apply_mask_and_reset(batch.plan, *flags)
    return batch


def get_dense_shape(x: Any) -> tuple[int, ...]:
    """The shape of x, or () if it is a list of sequences."""
    if getattr(x, "ndim", 1) > 1:
        return x.shape
    return _as_dense_array(x).shape if _as_sequence_list(x) is None else ()


def _as_sequence_list(x: Any) -> list[Any] | tuple[Any, ...] | None:
    """The sequences of x, or None if x is to be read as one dense array."""
    if type(x).__name__ == "PackedSequence":
        raise InputError("x is a PackedSequence. Pass torch's unpack_sequence(x), or use pylstm.torch.accelerate.")
    items = _object_array_to_list(x)
    if isinstance(items, list | tuple) and (_is_sequence_list(items) or (items is not x and _is_sequence(items[0]))):
        return items
    return None


def _as_dense_array(x: Any) -> Array:
    return arrays.as_array(_object_array_to_list(x), "x")


def _parse_array(
    x: Any, input_size: int, device: Device, lengths: Any, offsets: Any, plan: SequencePlan | None, time_major: bool
) -> Batch:
    array = _as_dense_array(x)
    device.check_device(array, "x")
    if array.ndim not in (2, 3) or array.shape[-1] != input_size:
        expected = f"(T, {input_size}) or ({'T, B' if time_major else 'B, T'}, {input_size})"
        raise InputError(f"x must be {expected}, as the model's input_size is {input_size}, but it is {array.shape}.")
    is_flat = offsets is not None or plan is not None
    plan = (
        _make_flat_plan(array.shape, offsets, plan) if is_flat else _make_block_plan(array.shape, lengths, time_major)
    )
    batch_shape = (plan.sequence_count,) if is_flat or array.ndim == 3 else ()
    return Batch(array, plan, batch_shape, arrays.get_result_converter(x))


def _object_array_to_list(value: Any) -> Any:
    """Convert a 1-D object array, such as a pandas column of sequences, to a list. Other values are unchanged."""
    holds_objects = getattr(getattr(value, "dtype", None), "kind", None) == "O" and getattr(value, "ndim", None) == 1
    return list(value) if holds_objects else value


def _is_sequence_list(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether a list has a sequence for each item. Nested lists of one length are one dense array instead."""
    if not items or any(arrays.is_array(item) and item.ndim >= 2 for item in items):
        return True
    lists = [item for item in items if isinstance(item, list | tuple)]
    return len(set(map(len, lists))) > 1 and any(item and _is_sequence(item) for item in lists)


def _is_sequence(item: Any) -> bool:
    """Whether `item` is a list of rows, and not itself a row of numbers."""
    return isinstance(item, list | tuple) and (not item or isinstance(item[0], list | tuple) or np.ndim(item[0]) > 0)


def _parse_sequence_list(items: list[Any] | tuple[Any, ...], input_size: int, device: Device, dtype: np.dtype) -> Batch:
    sequences = [arrays.as_array(item, f"x[{k}]") for k, item in enumerate(items)]
    for k, sequence in enumerate(sequences):
        if sequence.shape == (0,):  # an empty list has no feature axis
            sequences[k] = sequence.reshape(0, input_size)
        elif sequence.ndim != 2 or sequence.shape[1] != input_size:
            raise InputError(f"Each sequence in a list must be (T, {input_size}), but x[{k}] is {sequence.shape}.")
        if type(sequence) is not np.ndarray:
            device.check_device(sequence, f"x[{k}]")
    lengths = list(map(len, sequences))
    offsets = list(accumulate(lengths, initial=0))
    plan = SequencePlan(np.array(lengths, np.int64), np.array(offsets[:-1], np.int64), offsets[-1])
    if all(type(sequence) is np.ndarray for sequence in sequences):
        with np.errstate(all="ignore"):
            flat = np.concatenate(sequences or [np.empty((0, input_size))], dtype=dtype, casting="unsafe")
    else:
        flat = device.xp.concatenate([device.to_device(sequence, dtype) for sequence in sequences])
    convert_result = arrays.get_result_converter(items[0] if items else None)
    return Batch(flat, plan, (len(lengths),), convert_result, offsets)


def _make_flat_plan(shape: tuple[int, ...], offsets: Any, plan: SequencePlan | None) -> SequencePlan:
    name = "offsets" if plan is None else "plan"
    if plan is None:
        plan = SequencePlan.from_offsets(offsets)
    elif not isinstance(plan, SequencePlan):
        raise InputError(f"plan must be a SequencePlan, but it is a {type(plan).__name__}.")
    if plan.reverse:
        raise InputError("plan has reverse=True, but a model needs a forward plan: its weights set the direction.")
    if len(shape) != 2:
        raise InputError(f"With {name}, x must be (N, I), with the sequences concatenated, but it is {shape}.")
    if plan.row_count != shape[0]:
        raise InputError(
            f"{name} must end at x's last row, {shape[0]}, but the end is {plan.row_count} (x is {shape})."
        )
    return plan


def _make_block_plan(shape: tuple[int, ...], lengths: Any, time_major: bool) -> SequencePlan:
    time_major = bool(time_major) and len(shape) == 3
    B, T = (1, shape[0]) if len(shape) == 2 else (shape[1], shape[0]) if time_major else shape[:2]
    if lengths is None:
        return get_dense_plan(B, T, time_major)
    parsed_lengths = counts.parse_lengths(lengths)
    if len(parsed_lengths) == B and parsed_lengths.max(initial=0) <= T:
        return make_padded_plan(parsed_lengths, T, time_major)

    if len(shape) == 2:
        axes, hint = "time, input", "Pass offsets= instead if x holds several concatenated sequences."
    elif time_major:
        axes, hint = "time, batch, input", "Pass time_major=False if the batch comes first."
    else:
        axes, hint = "batch, time, input", "Pass time_major=True if time comes first."
    if len(parsed_lengths) != B:
        problem = f"lengths must have one entry for each of x's {B} sequences, but it has {len(parsed_lengths)}"
    else:
        problem = f"lengths[{parsed_lengths.argmax()}] is {parsed_lengths.max()}, but x has only {T} steps"
    raise InputError(f"{problem} (x is {shape}: {axes}). {hint}")


def _parse_row_flags(value: Any, name: str, batch: Batch) -> np.ndarray | None:
    """`mask` or `reset` as one boolean for each sequence row."""
    if value is None:
        return None
    if batch.list_offsets is None:
        return _parse_boolean_array(value, name, batch.x.shape[:-1])
    lengths, value = np.diff(batch.list_offsets).tolist(), _object_array_to_list(value)
    if not isinstance(value, list | tuple) or len(value) != len(lengths):
        raise InputError(f"x is a list of {len(lengths)} sequences, so {name} must be a list of as many arrays.")
    parts = [_parse_boolean_array(item, f"{name}[{k}]", (lengths[k],)) for k, item in enumerate(value)]
    return np.concatenate([np.empty(0, bool), *parts])


def _parse_boolean_array(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    array = arrays.to_host(value, name)
    if array.shape != shape:
        raise InputError(f"{name} must be {shape}, like x without its last axis, but it is {array.shape}.")
    flags = array.astype(bool, copy=False)
    if flags is not array and (flags != array).any():
        raise InputError(f"{name} must be boolean, or 0 and 1, but it holds {array[flags != array][0]}.")
    return flags.reshape(-1)

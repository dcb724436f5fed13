"""Conversion between Arrow columns (one sample per row) and `Sequences`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pylstm.datasets.job import InputSpec
from pylstm.datasets.sequences import Sequences, lengths_to_offsets
from pylstm.errors import InputError

_UNTYPED = pa.list_(pa.float32())


class RowError(Exception):
    """An invalid value in a row of a batch. The caller knows the batch's position in its file."""

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem

    def format_message(self, path: object, name: str, first_row: int) -> str:
        return f"{path}, column {name!r}, row {first_row + self.row} (counted from 0): {self.problem}."


def get_list_depth(arrow_type: pa.DataType, lenient: bool = True) -> int:
    """1 for a list of numbers, 2 for a list of such lists, and 0 for any other type.

    Unless `lenient`, integer and null element types give 0.
    """
    depth, arrow_type = 0, get_storage_type(_UNTYPED if lenient and _is_untyped(arrow_type) else arrow_type)
    while is_list(arrow_type):
        depth, arrow_type = depth + 1, get_storage_type(arrow_type.value_type)
    is_numeric = is_number(arrow_type) if lenient else pa.types.is_floating(arrow_type)
    return depth if is_numeric and depth <= 2 else 0


def is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(get_storage_type(arrow_type), pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(arrow_type: pa.DataType) -> bool:
    return pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)


def is_scalar_feature(arrow_type: pa.DataType) -> bool:
    return is_number(arrow_type) or pa.types.is_boolean(arrow_type)


def is_text(arrow_type: pa.DataType) -> bool:
    value_type = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
    return value_type in (pa.string(), pa.large_string(), pa.string_view())


def get_list_lengths(lists: pa.Array) -> np.ndarray:
    """A null row has length 0."""
    lists = lists.storage if isinstance(lists, pa.ExtensionArray) else lists
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def read_input(batch: pa.RecordBatch, spec: InputSpec, names: Sequence[str], path: object, first_row: int) -> Sequences:
    """One input of a model, from one column or from one column per feature."""
    has_scalars = spec.is_text or is_scalar_feature(batch[names[0]].type)
    width, features = spec.step_width if len(names) == 1 else 1, list[Sequences]()
    for name in names:
        try:
            features.append(_read_scalars(batch[name], spec) if has_scalars else read_sequences(batch[name], width))
            _check_lengths(features[-1], spec, None if has_scalars else features[0], names[0])
        except RowError as error:
            raise InputError(error.format_message(path, name, first_row)) from None
    if len(features) == 1:
        return features[0]
    steps = np.hstack([feature.steps for feature in features])
    return Sequences.from_dense(steps[..., None]) if has_scalars else features[0]._replace(steps=steps)


def read_sequences(column: pa.Array, width: int) -> Sequences:
    """Each row is a list of steps of `width` values, or those values in one flat list. The result is a view."""

    def create_step_error(index: Any, problem: str) -> RowError:
        row = int(np.searchsorted(offsets, index, side="right")) - 1
        return RowError(row, f"step {index - offsets[row]} {problem}")

    column = column.cast(_UNTYPED) if _is_untyped(column.type) else _get_storage_array(column, [width])
    lengths, values = get_list_lengths(column), _get_storage_array(column.flatten(), [])
    is_nested = get_list_depth(column.type) == 2
    if not is_nested and (lengths % width).any():
        row = int(np.argmax(lengths % width > 0))
        raise RowError(row, f"the list has {lengths[row]} values, which is not a multiple of the input size {width}")
    offsets = lengths_to_offsets(lengths if is_nested else lengths // width)
    if is_nested:
        widths = get_list_lengths(values)
        if (widths != width).any():
            index = np.argmax(widths != width)
            problem = f"has {widths[index]} values" if values[index].is_valid else "is null"
            raise create_step_error(index, f"{problem}, but the model's input size is {width}")
        values = values.flatten()
    if values.null_count:
        raise create_step_error(pc.index(values.is_null(), True).as_py() // width, "contains a null")
    return Sequences(values.to_numpy().reshape(-1, width), offsets, column.is_null().to_numpy(zero_copy_only=False))


def _read_scalars(column: pa.Array, spec: InputSpec) -> Sequences:
    """One step of one value per row. A null text is a null row, and a null feature is an error."""
    is_null = column.is_null().to_numpy(zero_copy_only=False)
    if spec.is_text:
        texts = column.cast(pa.large_string()).drop_null().to_numpy(zero_copy_only=False)
        return Sequences(texts[:, None], lengths_to_offsets(~is_null), is_null)
    if is_null.any():
        raise RowError(int(is_null.argmax()), "the value is null")
    return Sequences.from_dense(column.to_numpy(zero_copy_only=False)[:, None, None])


def _check_lengths(feature: Sequences, spec: InputSpec, first: Sequences | None, first_name: str) -> None:
    if first is None:
        return
    if spec.is_sequence:
        expected, rule = first.lengths, f"each feature needs a value at every step of {first_name!r}"
    else:
        expected, rule = ~feature.is_null * (spec.shape or (1,))[0], f"input {spec.name!r} has a fixed size"
    if (is_unequal := feature.lengths != expected).any():
        row = int(is_unequal.argmax())
        raise RowError(row, f"{rule}, so expected {expected[row]} values, got {feature.lengths[row]}")


def _get_storage_array(array: pa.Array, last_axis: list[int]) -> pa.Array:
    """An extension array's storage. That drops a tensor type's shape, so the shape is validated first."""
    arrow_type = array.type
    if isinstance(arrow_type, pa.FixedShapeTensorType) and len(arrow_type.shape) > 1:
        if arrow_type.shape[1:] != last_axis or (arrow_type.permutation or [0, 1]) != [0, 1]:
            raise RowError(0, f"tensors must be (steps, input size) and unpermuted, got {arrow_type}")
    return array.storage if isinstance(arrow_type, pa.BaseExtensionType) else array


def get_storage_type(arrow_type: pa.DataType) -> pa.DataType:
    return arrow_type.storage_type if isinstance(arrow_type, pa.BaseExtensionType) else arrow_type


def _is_untyped(arrow_type: pa.DataType) -> bool:
    """Whether this is the type that a writer infers from rows that are all null or empty."""
    return pa.types.is_null(arrow_type.value_type if pa.types.is_list(arrow_type) else arrow_type)

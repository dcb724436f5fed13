"""A model's outputs and states as Arrow columns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from pylstm.datasets.sequences import Sequences, lengths_to_offsets


def build_output_column(y: Sequences, large: bool) -> pa.Array:
    """One list per row. Any further axes are fixed-size lists."""
    array_class, offset_type = (pa.LargeListArray, pa.int64()) if large else (pa.ListArray, pa.int32())
    offsets = pa.array(y.offsets, offset_type)
    return array_class.from_arrays(offsets, _build_fixed_size_lists(y.steps), mask=_build_null_mask(y.is_null))


def build_state_column(entries: Sequence[np.ndarray], is_null: np.ndarray) -> pa.Array:
    """h or c: for each row, a list with one vector per direction of each layer."""
    widths = [entry.shape[1] for entry in entries]
    values = np.concatenate(list(entries), axis=1)[~is_null]
    if len(set(widths)) == 1:
        vectors = _build_fixed_size_lists(values.reshape(-1, widths[0]))
    else:
        vectors = pa.ListArray.from_arrays(_build_offsets(np.tile(widths, len(values))), pa.array(values.reshape(-1)))
    return pa.ListArray.from_arrays(_build_offsets(~is_null * len(widths)), vectors, mask=_build_null_mask(is_null))


def _build_offsets(lengths: np.ndarray) -> pa.Array:
    return pa.array(lengths_to_offsets(lengths), pa.int32())


def _build_null_mask(is_null: np.ndarray) -> pa.Array | None:
    return pa.array(is_null) if is_null.any() else None


def _build_fixed_size_lists(array: np.ndarray) -> pa.Array:
    values = pa.array(array.reshape(-1))
    for size in reversed(array.shape[1:]):
        arrow_type = pa.list_(pa.field("element", values.type, nullable=False), size)  # faster to write
        values = pa.FixedSizeListArray.from_arrays(values, type=arrow_type)
    return values

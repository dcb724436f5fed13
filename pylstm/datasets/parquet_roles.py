"""The lengths, mask and reset columns of a Parquet table."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from pylstm.datasets.columns import RowError, get_list_lengths, get_storage_type, is_list, is_number, is_scalar_feature
from pylstm.datasets.job import Job
from pylstm.datasets.roles import Role, RoleFields
from pylstm.datasets.sequences import Sequences
from pylstm.errors import InputError


def find_role_columns(job: Job, schema: pa.Schema, path: Path) -> RoleFields:
    input_names = {name for names in job.options.columns for name in names}
    fields = [field for field in schema if field.name not in input_names and schema.names.count(field.name) == 1]
    fields = fields if job.inputs[job.primary_index].is_sequence else []
    flags = [field.name for field in fields if _is_flag_list(field.type)]
    numbers = [field.name for field in fields if is_number(field.type) or pa.types.is_decimal(field.type)]
    compatible = {Role.LENGTHS: numbers, Role.MASK: flags, Role.RESET: flags}
    # A column with a role's own name is used even if its type is unsuitable, so that it raises an error.
    other_names = {field.name for field in fields}
    compatible = {role: [*names, *({str(role)} & other_names - set(names))] for role, names in compatible.items()}
    compatible[Role.OFFSETS] = []
    return RoleFields(job.options.roles, job.supported_roles - {Role.OFFSETS}, compatible, str(path))


def read_role_columns(
    roles: RoleFields, table: pa.Table, x: Sequences, path: Path, first_row: int
) -> dict[Role, np.ndarray]:
    """The values of each used role for the rows of `table`, after checking the unused candidates."""
    arguments = {}
    for role, name in roles.names.items():
        try:
            arguments[role] = _read_column(role, table[name].combine_chunks(), x)
        except RowError as error:
            advice = f" Pass {role}=False if the column has another meaning."
            raise InputError(error.format_message(path, name, first_row) + advice) from None

    def read_candidate(role: Role, name: str) -> np.ndarray | None:
        column = table[name].combine_chunks()
        if role is Role.LENGTHS:
            return _to_floats(column, x)
        with suppress(RowError):
            return _read_flags(column, x)
        return None

    roles.check_batch(x, arguments, read_candidate, first_row == 0)
    return arguments


def _is_flag_list(arrow_type: pa.DataType) -> bool:
    return is_list(arrow_type) and is_scalar_feature(get_storage_type(arrow_type).value_type)


def _read_column(role: Role, column: pa.Array, x: Sequences) -> np.ndarray:
    try:
        if role is Role.LENGTHS:
            return _read_lengths(column, x)
        if _is_flag_list(column.type):
            return _read_flags(column, x)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # the cast to float failed
        pass
    raise RowError(0, f"expected {'an integer' if role is Role.LENGTHS else 'a list of flags'}, got {column.type}")


def _to_floats(column: pa.Array, x: Sequences) -> np.ndarray:
    """A null becomes NaN, and the value in a null row of `x` becomes 0."""
    return np.where(x.is_null, 0, column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _read_lengths(column: pa.Array, x: Sequences) -> np.ndarray:
    lengths = _to_floats(column, x)
    if (is_invalid := ~((lengths >= 0) & (lengths <= x.lengths) & (lengths == np.floor(lengths)))).any():
        row = int(is_invalid.argmax())
        raise RowError(row, f"expected an integer from 0 to the row's {x.lengths[row]} steps, got {column[row]}")
    return lengths.astype(np.int64)


def _read_flags(column: pa.Array, x: Sequences) -> np.ndarray:
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    lengths = get_list_lengths(column)
    if (is_unequal := (lengths != x.lengths) & ~x.is_null).any():
        row = int(is_unequal.argmax())
        raise RowError(row, f"expected one flag for each of the row's {x.lengths[row]} steps, got {lengths[row]}")
    values = column.filter(~x.is_null).flatten().cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    if (is_invalid := (values != 0) & (values != 1)).any():
        step = int(is_invalid.argmax())
        row = int(np.searchsorted(x.offsets, step, side="right")) - 1
        raise RowError(row, f"expected flags that are 0 or 1, got {values[step]:g}")
    return values == 1

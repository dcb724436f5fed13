"""Selection of the Parquet columns that contain a model's inputs. Ambiguous tables are rejected."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from textwrap import shorten

import pyarrow as pa
import pyarrow.parquet as pq

from pylstm.datasets.columns import (
    RowError,
    get_list_depth,
    get_list_lengths,
    is_list,
    is_scalar_feature,
    is_text,
    read_sequences,
)
from pylstm.datasets.job import InputSpec, Job, count_elements
from pylstm.datasets.parquet_input import count_values, open_parquet, wrap_parquet_errors
from pylstm.errors import InputError

_SAMPLE_ROWS = 16
_PER_FEATURE_ADVICE = "If each column contains one feature, repeat --column for each, in the model's order."
_FLAT_ADVICE = "If each row's list is a whole sequence of concatenated steps, pass --flat."

type Sample = dict[str, pa.Array]  # the first rows of each list column


def choose_columns(job: Job, path: Path) -> tuple[tuple[str, ...], ...]:
    """For each input, the named columns or the default. The step width is inferred from the first rows."""
    with open_parquet(path) as file, wrap_parquet_errors(path):
        schema, sample, columns = file.schema_arrow, _read_sample(file), []
        role_names = {name or role for role, name in job.options.roles.items() if name is not False}
        for spec, names in zip(job.inputs, job.options.columns, strict=True):
            if not names and len(job.inputs) > 1:
                names = (_require_input_name(spec, schema, path),)
            candidates = {name: rows for name, rows in sample.items() if name not in role_names} or sample
            names = names or (_infer_column(spec, schema, candidates, path),)
            check_columns(spec, names, schema, path)
            if spec.is_sequence and names[0] in sample:
                if len(names) == 1 and get_list_depth(sample[names[0]].type) == 1 and not job.options.flat:
                    _check_flat(spec, file, names[0], sample, path)
                if spec.required_steps and not role_names & set(schema.names):
                    _check_window_length(spec, file, names, sample[names[0]], path)
            columns.append(names)
        return tuple(columns)


def check_columns(spec: InputSpec, names: tuple[str, ...], schema: pa.Schema, path: Path) -> None:
    for name in names:
        if schema.names.count(name) != 1:
            raise InputError(f"{path} must have one column named {name!r}, but has {_format_schema(schema)}.")
    types = [schema.field(name).type for name in names]
    if spec.is_text:
        if len(names) > 1 or not is_text(types[0]):
            raise InputError(f"{path}: input {spec.name!r} requires one string column, got {names[0]!r}: {types[0]}.")
        return
    has_scalars = not spec.is_sequence and all(map(is_scalar_feature, types))
    feature_count = count_elements(spec.shape) if has_scalars else spec.step_width
    if len(names) != feature_count and (has_scalars or len(names) > 1):
        raise InputError(f"Input {spec.name!r} takes {feature_count} features, but --column names {len(names)}.")
    for name, arrow_type in zip(names, types, strict=True):
        if not has_scalars and not get_list_depth(arrow_type):
            hint = "" if pa.types.is_nested(arrow_type) else f" {_format_grouping_advice(names)}"
            raise InputError(f"{path}: column {name!r} must contain lists of numbers or steps, got {arrow_type}.{hint}")


def _read_sample(file: pq.ParquetFile) -> Sample:
    schema = file.schema_arrow
    names = [field.name for field in schema if is_list(field.type) and schema.names.count(field.name) == 1]
    batch = next(file.iter_batches(_SAMPLE_ROWS, columns=names, use_threads=False), None) if names else None
    return {name: pa.nulls(0, schema.field(name).type) if batch is None else batch[name] for name in names}


def _require_input_name(spec: InputSpec, schema: pa.Schema, path: Path) -> str:
    if spec.name not in schema.names:
        raise InputError(
            f"{path} has no column named after the model's input {spec.name!r}, with the sample shape {spec.shape}. "
            f"The columns are {_format_schema(schema)}. Name one with --column {spec.name}=NAME."
        )
    return spec.name


def _infer_column(spec: InputSpec, schema: pa.Schema, sample: Sample, path: Path) -> str:
    if spec.is_text:
        names = [field.name for field in schema if is_text(field.type)]
        if spec.name not in names and len(names) != 1:
            raise InputError(f"{path} must have one string column, but has {names}. Name the text with --column.")
        return spec.name if spec.name in names else names[0]
    width = spec.step_width
    names = [name for name, rows in sample.items() if get_list_depth(rows.type, lenient=False)]
    if spec.is_integer:
        names = [name for name, rows in sample.items() if get_list_depth(rows.type) and name not in names] or names
    names = [name for name in names if _matches_width(sample[name], width)] or names
    if len(names) == 1:
        return names[0]
    if not names:
        problem, hint = "no column can", "Expected lists of numbers or steps; integers require --column. "
        hint += _format_grouping_advice(["a", "b"][:width])
    else:
        problem, hint = f"{' and '.join(map(repr, names))} could each", "Name the input with --column."
        if width > 1 and sum(get_list_depth(sample[name].type) == 1 for name in names) > 1:
            hint += f" {_PER_FEATURE_ADVICE}"
    raise InputError(
        f"In {path}, {problem} contain one sequence per row, with steps of width {width}. "
        f"The columns are {_format_schema(schema)}. {hint}"
    )


def _check_flat(spec: InputSpec, file: pq.ParquetFile, name: str, sample: Sample, path: Path) -> None:
    """A flat list is read as T x I values. Raises if the table suggests another layout."""
    width, lengths, row_count = spec.step_width, get_list_lengths(sample[name]), file.metadata.num_rows
    is_nonempty, value_count = lengths > 0, sum(count_values(file, name))
    has_values = is_nonempty.any() or value_count > row_count
    if has_values and (lengths[is_nonempty] == width).all() and value_count <= width * row_count and spec.shape[0] != 1:
        raise InputError(
            f"In {path}, each row of {name!r} contains one step of width {width}, so it would run as a separate "
            f"sequence. {_format_grouping_advice([name])} {_FLAT_ADVICE}"
        )
    for other_name, rows in sample.items() if width > 1 else ():
        # A majority of rows suffices, because Spark's collect_list omits nulls.
        if other_name != name and 2 * (is_nonempty & (get_list_lengths(rows) == lengths)).sum() > is_nonempty.sum():
            raise InputError(
                f"In {path}, the lists in {name!r} are as long as those in {other_name!r}, which suggests one value "
                f"per step, but the model's input size is {width}. {_PER_FEATURE_ADVICE} {_FLAT_ADVICE}"
            )


def _check_window_length(
    spec: InputSpec, file: pq.ParquetFile, names: tuple[str, ...], rows: pa.Array, path: Path
) -> None:
    """Rows of one length are a dense batch, which must have the model's step count, as in `predict`."""
    value_count, row_count = sum(count_values(file, names[0])), file.metadata.num_rows
    width = spec.step_width if len(names) == 1 else 1
    step_counts = get_list_lengths(rows) // (1 if get_list_depth(rows.type) == 2 else width)
    is_dense = len(rows) > 1 and (step_counts * width * row_count == value_count).all()
    if is_dense and step_counts[0] != spec.required_steps:
        raise InputError(
            f"In {path}, every row of {names[0]!r} has {step_counts[0]} steps, but input {spec.name!r} has "
            f"{spec.required_steps}. To run that many steps, add a column 'lengths' with that value."
        )


def _matches_width(rows: pa.Array, width: int) -> bool:
    try:
        read_sequences(rows, width)
    except RowError:
        return False
    return True


def _format_grouping_advice(names: Iterable[str]) -> str:
    return (
        "If each row is one time step, group the rows into sequences first, as in pandas: "
        f"df.sort_values('time').groupby('id')[{list(names)}].agg(list).reset_index()."
    )


def _format_schema(schema: pa.Schema) -> str:
    return shorten(", ".join(f"{field.name!r} ({field.type})" for field in schema), 500)

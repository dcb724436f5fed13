"""Reading a Parquet file in batches of bounded size, with every column's values intact."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pylstm.datasets.columns import read_input
from pylstm.datasets.job import Job
from pylstm.datasets.sequences import Sequences
from pylstm.errors import InputError

_MAX_READ_GROWTH = 8  # the maximum ratio between the row counts of consecutive reads
_MAX_MICROSECONDS = (2**63 - 1) // 1000  # the range of int64 nanoseconds since 1970


class TableBatch(NamedTuple):
    table: pa.Table  # all columns
    inputs: list[Sequences]  # one per input of the model
    first_row: int  # its index in the file


@contextmanager
def open_parquet(path: Path, int96_unit: str = "us") -> Iterator[pq.ParquetFile]:
    with wrap_parquet_errors(path):
        # Buffered, since a row group may be the whole file.
        file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit)
    with file:
        yield file


@contextmanager
def wrap_parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def read_batches(job: Job, file: pq.ParquetFile, path: Path) -> Iterator[TableBatch]:
    """Small reads are concatenated, and oversized reads are split."""
    chunks: list[TableBatch] = []
    fill = 0.0
    with wrap_parquet_errors(path):
        for chunk in _read_chunks(job, file, path):
            chunks.append(chunk)
            table, x = chunk.table, chunk.inputs[job.primary_index]
            fill += max(len(x.steps) / job.batch_steps, len(table) / job.batch_rows, table.nbytes / job.batch_bytes)
            if fill >= 0.5:
                yield from _split_batch(job, _concatenate_batches(chunks))
                chunks, fill = [], 0.0
    if chunks:
        yield from _split_batch(job, _concatenate_batches(chunks))


def count_values(file: pq.ParquetFile, name: str) -> list[int]:
    """The number of values of a column in each row group. A null or empty row counts as one."""
    leaf = [path[0] for path in file.reader.column_paths].index(name)
    return [file.metadata.row_group(k).column(leaf).num_values for k in range(file.num_row_groups)]


def find_lossless_int96_unit(path: Path) -> str:
    """Spark, Hive and Impala store times as INT96. In 64 bits, microseconds hold every date, and nanoseconds only
    the years 1678 to 2261."""
    with (
        open_parquet(path, "us") as microsecond_file,
        open_parquet(path, "ns") as nanosecond_file,
        wrap_parquet_errors(path),
    ):
        leaves = zip(microsecond_file.reader.column_paths, microsecond_file.schema, strict=True)
        names = list(dict.fromkeys(leaf_path[0] for leaf_path, leaf in leaves if leaf.physical_type == "INT96"))
        exceeds_nanosecond_range = has_nanoseconds = False
        for us, ns in zip(
            _iterate_timestamps(microsecond_file, names), _iterate_timestamps(nanosecond_file, names), strict=True
        ):
            if us.type != ns.type:
                micro, nano = (times.cast(pa.int64()).fill_null(0).to_numpy() for times in (us, ns))
                exceeds_nanosecond_range |= bool((abs(micro) > _MAX_MICROSECONDS).any())
                has_nanoseconds |= bool((micro * 1000 != nano).any())  # both sides overflow alike
    if exceeds_nanosecond_range and has_nanoseconds:
        raise InputError(
            f"{path}: the INT96 times in {', '.join(map(repr, names))} have both nanoseconds and dates outside the "
            "years 1678 to 2261. No other Parquet type holds both, so round them to microseconds first."
        )
    return "ns" if has_nanoseconds else "us"


def _read_chunks(job: Job, file: pq.ParquetFile, path: Path) -> Iterator[TableBatch]:
    """A read is sized in rows, whose lengths are unknown until they are read.

    The estimate is the larger of two mean lengths: that of the previous read, which is safe if lengths decrease, and
    that of the rest of the row group, which is safe if they increase.
    """
    names, first_row, rows = job.options.columns[job.primary_index], 0, 1
    values_per_step = job.inputs[job.primary_index].step_width if len(names) == 1 else 1
    for k, values in enumerate(count_values(file, names[0])):
        group = file.metadata.row_group(k)
        rows_left, steps_left = group.num_rows, values / values_per_step
        max_rows = min(job.batch_rows, job.batch_bytes * rows_left / max(group.total_byte_size, 1))

        def estimate_batch_rows(steps: float, count: int) -> float:
            return job.batch_steps * count / max(steps, 1)

        rows = max(1, int(min(rows, max_rows, estimate_batch_rows(steps_left, rows_left))))
        for batch in file.iter_batches(rows, row_groups=[k], use_threads=False):
            inputs = [
                read_input(batch, *pair, path, first_row) for pair in zip(job.inputs, job.options.columns, strict=True)
            ]
            yield TableBatch(pa.Table.from_batches([batch]), inputs, first_row)
            x = inputs[job.primary_index]
            first_row, rows_left = first_row + len(batch), rows_left - len(batch)
            steps_left -= len(x.steps) + np.count_nonzero(x.lengths == 0) / values_per_step
            rows = max(1, int(min(rows * _MAX_READ_GROWTH, estimate_batch_rows(len(x.steps), len(batch)))))
            if rows_left:
                rows = max(1, int(min(rows, max_rows, estimate_batch_rows(steps_left, rows_left))))
                file.reader.set_batch_size(rows)


def _concatenate_batches(chunks: Sequence[TableBatch]) -> TableBatch:
    tables, inputs, first_rows = zip(*chunks, strict=True)
    return TableBatch(
        pa.concat_tables(tables), list(map(Sequences.concatenate_rows, zip(*inputs, strict=True))), first_rows[0]
    )


def _split_batch(job: Job, batch: TableBatch) -> Iterator[TableBatch]:
    table, inputs, first_row = batch
    offsets = inputs[job.primary_index].offsets
    if offsets[-1] <= 2 * job.batch_steps:  # a remainder of a few rows would run slowly
        yield batch
        return
    for start, stop in job.split_batches(offsets):
        yield TableBatch(table[start:stop], [x.slice_rows(start, stop) for x in inputs], first_row + start)


def _iterate_timestamps(file: pq.ParquetFile, names: list[str]) -> Iterator[pa.Array]:
    """Every array of timestamps in these columns, however deeply it is nested."""
    for batch in file.iter_batches(columns=names, use_threads=False) if names else ():
        arrays = batch.columns
        while arrays:
            array = arrays.pop()
            if pa.types.is_timestamp(array.type):
                yield array
            elif pa.types.is_struct(array.type):
                arrays += array.flatten()
            elif pa.types.is_nested(array.type):
                arrays.append(array.values)

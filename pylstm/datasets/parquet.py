"""Running one Parquet file in batches. Decoding, inference and encoding overlap."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from pylstm.datasets.job import Job
from pylstm.datasets.parquet_input import TableBatch, find_lossless_int96_unit, open_parquet, read_batches
from pylstm.datasets.parquet_output import Part, build_output_schema, open_output
from pylstm.datasets.parquet_roles import find_role_columns, read_role_columns
from pylstm.datasets.recurrent_job import RecurrentJob
from pylstm.datasets.result_columns import build_output_column, build_state_column
from pylstm.datasets.roles import Role
from pylstm.datasets.selection import check_columns
from pylstm.datasets.sequences import Sequences
from pylstm.errors import InputError


def run_part(job: Job, part: Part, advance: Callable[[int], object] = int) -> None:
    """Write the part's output, and call `advance` with the row count of each batch."""
    source, input_names = part.source, [name for names in job.options.columns for name in names]
    with open_parquet(source, find_lossless_int96_unit(source)) as file:
        input_schema = file.schema_arrow
        for spec, names in zip(job.inputs, job.options.columns, strict=True):
            check_columns(spec, names, input_schema, source)
        roles = find_role_columns(job, input_schema, source)
        large = pa.types.is_large_list(input_schema.field(job.options.columns[job.primary_index][0]).type)
        no_rows = [Sequences.from_dense(np.empty((0, 0, spec.step_width), np.float32)) for spec in job.inputs]
        added = _compute_columns(job, no_rows, {}, large)
        schema = build_output_schema(file, input_names, added, source)
        kept_indices = [k for k, name in enumerate(input_schema.names) if name not in input_names]

        def compute_table(batch: TableBatch) -> pa.Table:
            arguments = read_role_columns(roles, batch.table, batch.inputs[job.primary_index], source, batch.first_row)
            try:
                results = _compute_columns(job, batch.inputs, arguments, large)
            except InputError as error:
                raise InputError(f"{source}, column {', '.join(map(repr, input_names))}: {error}") from None
            return pa.Table.from_arrays([*map(batch.table.column, kept_indices), *results.values()], schema=schema)

        with open_output(part, schema, len(added)) as write_table:
            concurrency = 1 if job.settings.get("threads") == 1 else 2
            _run_pipeline(read_batches(job, file, source), compute_table, write_table, concurrency, advance)


def _run_pipeline(
    batches: Iterator[TableBatch],
    compute_table: Callable[[TableBatch], pa.Table],
    write_table: Callable[[pa.Table], None],
    concurrency: int,
    advance: Callable[[int], object],
) -> None:
    """`concurrency` batches run at once. A single one would stall on the cores that decode and encode."""

    def write_result(result: Future[pa.Table]) -> int:
        write_table(result.result())
        return len(result.result())

    with ThreadPoolExecutor(concurrency) as compute_pool, ThreadPoolExecutor(1) as write_pool:
        pending = deque[Future[int]]()
        for batch in batches:
            pending.append(write_pool.submit(write_result, compute_pool.submit(compute_table, batch)))
            if len(pending) > concurrency + 1:
                advance(pending.popleft().result())
        for future in pending:
            advance(future.result())


def _compute_columns(
    job: Job, inputs: Sequence[Sequences], arguments: Mapping[Role, np.ndarray], large: bool
) -> dict[str, pa.Array]:
    """The result columns, by name."""
    if isinstance(job, RecurrentJob) and job.options.final:
        (x,) = inputs
        parts = [[entry.astype(job.dtype) for entry in part] for part in job.compute_states(x, arguments)]
        results = [build_state_column(part, x.is_null) for part in parts]
    else:
        results = [build_output_column(y, large) for y in job.compute_outputs(inputs, arguments)]
    return dict(zip(job.result_names, results, strict=True))

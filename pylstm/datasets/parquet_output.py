"""Writing a Parquet result: the input's other columns, the new ones, and metadata that matches them."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pylstm.datasets import fingerprints
from pylstm.datasets.job import create_exists_error
from pylstm.errors import InputError
from pylstm.support.files import atomic_write

# Other programs' copies of the schema. Those programs prefer them to the Parquet schema, and would miss new columns.
_SCHEMA_COPIES = (b"org.apache.spark.sql.parquet.row.metadata", b"parquet.avro.schema", b"huggingface")


@dataclass(frozen=True)
class Part:
    """One input file and its output."""

    source: Path
    target: Path
    row_count: int
    fingerprint: str
    force: bool

    def check_target(self) -> bool:
        """Whether an identical run has completed the target. Raises if writing it would replace any other file."""
        if self.force or not self.target.is_file():
            return False
        fingerprint = fingerprints.read_fingerprint(self.target)
        if fingerprint != self.fingerprint:
            detail = ", and is the output of a run with a different input, model or options" if fingerprint else ""
            raise create_exists_error(self.target, detail)
        return True


def build_output_schema(
    file: pq.ParquetFile, used: Collection[str], added: dict[str, pa.Array], source: Path
) -> pa.Schema:
    """The schema of `file` without the columns `used`, and with those `added`."""
    schema = file.schema_arrow
    kept = [_to_writable_field(file, field, source) for field in schema if field.name not in used]
    for name in added.keys() & {field.name for field in kept}:
        raise InputError(f"{source}: the output adds {name!r}, but the input has such a column too. Pass --prefix.")
    metadata = {
        k: value
        for k, value in (schema.metadata or {}).items()
        if k not in (*_SCHEMA_COPIES, fingerprints.METADATA_KEY)
    }
    if b"pandas" in metadata:
        metadata[b"pandas"] = json.dumps(_update_pandas_metadata(schema.pandas_metadata, {*used, *added}))
    return pa.schema(kept + [pa.field(name, column.type) for name, column in added.items()], metadata)


@contextmanager
def open_output(part: Part, schema: pa.Schema, added_count: int) -> Iterator[Callable[[pa.Table], None]]:
    """Yield the function that appends rows. The last `added_count` columns are the model's results."""
    with (
        atomic_write(part.target) as temporary_path,
        pa.OSFile(os.fspath(temporary_path), "wb") as sink,
        pq.ParquetWriter(sink, schema, **_get_writer_options(pa.schema(list(schema)[:-added_count]))) as writer,
    ):

        def write_table(table: pa.Table) -> None:
            writer.write_table(table)
            if hasattr(os, "posix_fadvise"):  # starts writeback, and releases the page cache that is already written
                os.posix_fadvise(sink.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        yield write_table
        part.check_target()  # another run may have created it since
        writer.add_key_value_metadata(
            {fingerprints.METADATA_KEY: fingerprints.encode_fingerprint(part.fingerprint, part.target, sink.tell())}
        )


def _to_writable_field(file: pq.ParquetFile, field: pa.Field, source: Path) -> pa.Field:
    """pyarrow reads Parquet's enums and intervals as plain bytes, and would write them so."""
    leaves = zip(file.reader.column_paths, file.schema, strict=True)
    types = [leaf.converted_type for path, leaf in leaves if path[0] == field.name]
    if "INTERVAL" in types:
        raise InputError(
            f"{source}: column {field.name!r} contains intervals, which pyarrow cannot write. "
            "Store them as numbers, such as seconds, or drop the column."
        )
    return _convert_enums_to_strings(field, iter(types)) if "ENUM" in types else field


def _convert_enums_to_strings(field: pa.Field, leaf_types: Iterator[str]) -> pa.Field:
    arrow_type = field.type
    if not arrow_type.num_fields:
        return field.with_type(pa.string()) if next(leaf_types) == "ENUM" else field
    children = [_convert_enums_to_strings(arrow_type.field(k), leaf_types) for k in range(arrow_type.num_fields)]
    if pa.types.is_map(arrow_type):
        return field.with_type(pa.map_(*children[0].type))
    return field.with_type(pa.struct(children) if pa.types.is_struct(arrow_type) else pa.list_(*children))


def _update_pandas_metadata(metadata: dict[str, Any], changed: set[str]) -> dict[str, Any]:
    """pandas casts all column labels to the type that they had, which fails on "y" unless that was one string."""
    labels = metadata.get("column_indexes") or []
    strings = len(labels) == 1 and labels[0].get("pandas_type") in ("unicode", "string", "str")
    columns = [column for column in metadata["columns"] if column.get("field_name", column["name"]) not in changed]
    return metadata | {"columns": columns, "column_indexes": labels if strings else []}


def _get_writer_options(kept: pa.Schema) -> dict[str, Any]:
    """Dictionary encoding, statistics and compression for the input's columns. They do not pay off for results."""
    probe = pa.BufferOutputStream()
    pq.write_metadata(kept, probe)
    leaves = [leaf.path for leaf in pq.read_metadata(pa.BufferReader(probe.getvalue())).schema]
    return {
        "use_dictionary": leaves,
        "write_statistics": leaves,
        "compression": dict.fromkeys(leaves, "snappy"),
        "write_batch_size": 1 << 14,
    }

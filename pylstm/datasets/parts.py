"""A Parquet data set as parts: each input file gives one output file, which an identical run skips."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pylstm.datasets.directories import SUCCESS_MARKER, list_directory
from pylstm.datasets.fingerprints import compute_part_fingerprint, read_fingerprint
from pylstm.datasets.job import Job, Progress, Summary
from pylstm.datasets.parquet import run_part
from pylstm.datasets.parquet_input import open_parquet
from pylstm.datasets.parquet_output import Part
from pylstm.datasets.parquet_roles import find_role_columns
from pylstm.datasets.selection import choose_columns
from pylstm.errors import InputError
from pylstm.support.files import remove_stale_temporary_directories


def run_parquet(
    job: Job, source: Path, target: Path, force: bool, scheduler: str | None, progress: Progress
) -> Summary:
    is_directory = source.is_dir()
    files, ignored = list_directory(source) if is_directory else ([source], [])
    pairs = _pair_files(source, files, target) if is_directory else [(source, target)]
    _check_partitions(job, source, files)
    _check_outputs_are_not_inputs(pairs)
    largest = max(files, key=os.path.getsize)  # a part with no values may have null types
    job = replace(job, options=job.options._replace(columns=choose_columns(job, largest)))
    job_fingerprint = job.compute_fingerprint()
    parts = [_create_part(job, job_fingerprint, *pair, force) for pair in pairs]
    pending = [part for part in parts if not part.check_target()]
    total = sum(part.row_count for part in parts)
    done = total - sum(part.row_count for part in pending)

    def advance_progress(row_count: int) -> None:
        nonlocal done
        done += row_count
        progress(done, total)

    advance_progress(0)
    if is_directory:
        _prepare_directory(target, pending)
    if scheduler is None:
        for part in pending:
            run_part(job, part, advance_progress)
    elif pending:
        from pylstm.datasets.cluster import run_parts

        run_parts(job, pending, scheduler, advance_progress)
    if is_directory:
        _finalize_directory(target, parts)
    return Summary(total, len(parts), len(parts) - len(pending), tuple(ignored))


def _pair_files(source: Path, files: Sequence[Path], target: Path) -> list[tuple[Path, Path]]:
    if not files:
        raise InputError(f"The directory {source} contains no Parquet files.")
    if target.exists() and not target.is_dir():
        raise InputError(f"{source} is a directory, so the output must be one too, but {target} is a file.")
    pairs = [(path, target / path.relative_to(source)) for path in files]
    output_paths = {path for _, path in pairs}
    for path in list_directory(target)[0] if target.exists() else []:
        if path not in output_paths:
            raise InputError(f"{target} must be new, or contain only outputs for {source}, but contains {path}.")
    return pairs


def _check_partitions(job: Job, source: Path, files: Sequence[Path]) -> None:
    """Readers turn a directory such as h=23 into a column, which would collide with a result of that name."""
    for directory_name in sorted({name for path in files for name in path.relative_to(source).parent.parts}):
        name, equals, _ = directory_name.partition("=")
        if equals and name in job.result_names:
            raise InputError(f"{source}: the output adds {name!r}, but the input is partitioned by it. Pass --prefix.")


def _check_outputs_are_not_inputs(pairs: Sequence[tuple[Path, Path]]) -> None:
    inputs = {_get_file_identity(source): source for source, _ in pairs}
    for _, target in pairs:
        if target.is_file() and (source := inputs.get(_get_file_identity(target))):
            raise InputError(f"The output {target} and the input {source} are the same file.")


def _get_file_identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _create_part(job: Job, job_fingerprint: str, source: Path, target: Path, force: bool) -> Part:
    with open_parquet(source) as file:
        roles = find_role_columns(job, file.schema_arrow, source)
        if roles.names or roles.similar_names:  # so an output that ignored such a column is not taken as complete
            job_fingerprint += repr([(str(role), name) for role, name in roles.names.items()])
        fingerprint = compute_part_fingerprint(job_fingerprint, source, file.metadata)
        return Part(source.absolute(), target.absolute(), file.metadata.num_rows, fingerprint, force)


def _prepare_directory(directory: Path, pending: list[Part]) -> None:
    if pending:
        (directory / SUCCESS_MARKER).unlink(missing_ok=True)
    for part in pending:
        part.target.parent.mkdir(parents=True, exist_ok=True)


def _finalize_directory(directory: Path, parts: list[Part]) -> None:
    for part in parts:
        if read_fingerprint(part.target) != part.fingerprint:
            raise InputError(
                f"{part.target} is not the file that this run wrote. Either another run has replaced it, or a "
                "worker does not share these directories."
            )
    for parent in {part.target.parent for part in parts}:
        remove_stale_temporary_directories(parent)
    (directory / SUCCESS_MARKER).touch()

"""Running a .npy or .npz file."""

from __future__ import annotations

import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import batched
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from pylstm.datasets.job import Job, Progress, Summary, create_exists_error
from pylstm.datasets.numpy_batches import Batches, SampleBatches, SequenceBatches
from pylstm.datasets.numpy_files import ArrayReader, open_arrays, write_header, write_rows
from pylstm.datasets.prediction_job import PredictionJob
from pylstm.datasets.recurrent_job import RecurrentJob
from pylstm.errors import InputError
from pylstm.support.files import atomic_write

type Results = Iterator[Sequence[np.ndarray]]  # for each batch, its rows of each output or of each state entry


def run_numpy(job: Job, source: Path, target: Path, force: bool, progress: Progress) -> Summary:
    """A .npy target is y. A .npz target has the results, and the source's other arrays."""
    _check_target(job, target, force)
    with open_arrays(source) as arrays, atomic_write(target) as temporary_path:
        batches = (SampleBatches if isinstance(job, PredictionJob) else SequenceBatches)(job, arrays, source)
        results = _compute_results(job, batches, progress)
        if target.suffix.lower() == ".npy":
            with temporary_path.open("wb") as file:
                _write_outputs(job, batches, results, [file])
        else:
            other_arrays = {name: array for name, array in arrays.items() if name not in batches.input_names}
            for name in other_arrays.keys() & _get_added_names(job):
                raise InputError(f"{source}: the output adds {name!r}, but the input has it too. Pass --prefix.")
            _write_archive(job, batches, results, other_arrays, temporary_path)
        _check_target(job, target, force)  # another run may have created it since
    return Summary(1 if batches.is_single_sequence else batches.row_count)


def _check_target(job: Job, target: Path, force: bool) -> None:
    suffix = target.suffix.lower()
    if suffix != ".npz" and (job.options.final or len(job.result_names) > 1):
        raise InputError(f"The results {job.result_names} are stored by name, so the output must be .npz: {target}.")
    if suffix not in (".npy", ".npz"):
        raise InputError(f"NumPy input requires a .npy or .npz output, got {target}.")
    if target.is_file() and not force:
        raise create_exists_error(target)


def _compute_results(job: Job, batches: Batches, progress: Progress) -> Results:
    """A single sequence carries its state across batches, and has one final state."""
    done, state = 0, None
    progress(0, batches.row_count)
    for row_count, arguments in batches:
        done, initial_state = done + row_count, state if batches.is_single_sequence else None
        if isinstance(job, PredictionJob):
            yield job.predict_outputs(**arguments)
        elif isinstance(job, RecurrentJob) and job.options.final:
            state = job.model.final(state=initial_state, **arguments)
            if not batches.is_single_sequence or done == batches.row_count:
                yield [entry for part in job.split_state(state) for entry in part]
        else:
            y, state = job.model(state=initial_state, **arguments)
            yield [y]
        progress(done, batches.row_count)


def _write_archive(
    job: Job, batches: Batches, results: Results, other_arrays: dict[str, ArrayReader], path: Path
) -> None:
    """A ZIP file takes one member at a time, so several results are first spooled to temporary files."""
    names = _get_added_names(job)
    with zipfile.ZipFile(path, "w") as archive, ExitStack() as stack:
        if not job.options.final and len(names) == 1:
            with _open_member(archive, *names) as file:
                _write_outputs(job, batches, results, [file])
        else:
            spool_count = len(_get_state_widths(job) if job.options.final else names)
            spools = [stack.enter_context(TemporaryFile(dir=path.parent)) for _ in range(spool_count)]
            (_write_states if job.options.final else _write_outputs)(job, batches, results, spools)
            spools_per_name = spool_count // len(names)
            for name, name_spools in zip(names, batched(spools, spools_per_name), strict=True):
                with _open_member(archive, name) as file:
                    for spool in name_spools:
                        spool.seek(0)
                        shutil.copyfileobj(spool, file)
        for name, array in other_arrays.items():
            with _open_member(archive, name) as file:
                array.copy_to(file)


def _write_outputs(job: Job, batches: Batches, results: Results, files: Sequence[IO[bytes]]) -> None:
    row_shapes: dict[str, tuple[int, ...]] = {}
    for outputs in results:
        for name, y, file in zip(job.result_names, outputs, files, strict=True):
            if name not in row_shapes:
                write_header(file, (batches.x.shape[0], *y.shape[1:]), job.dtype)
            if row_shapes.setdefault(name, y.shape[1:]) != y.shape[1:]:
                raise InputError(
                    f"The shape of {name!r} differs between samples ({row_shapes[name]} and {y.shape[1:]}), so it is "
                    "not one array. Use Parquet input and output."
                )
            write_rows(file, y, job.dtype)


def _write_states(job: Job, batches: Batches, results: Results, files: Sequence[IO[bytes]]) -> None:
    """One file per state entry. With uniform widths, the files of h concatenate to one (cells, B, H) array."""
    batch_shape = () if batches.is_single_sequence else (batches.row_count,)
    cell_axis = (len(job.description.cells),) if _has_uniform_state(job) else ()
    for k, (file, width) in enumerate(zip(files, _get_state_widths(job), strict=True)):
        if not cell_axis or k % cell_axis[0] == 0:
            write_header(file, (*cell_axis, *batch_shape, width), job.dtype)
    for entries in results:
        for file, entry in zip(files, entries, strict=True):
            write_rows(file, entry, job.dtype)


def _get_state_widths(job: Job) -> list[int]:
    """The width of every cell's h, and then of every cell's c."""
    return [width for part in zip(*(cell.state_sizes for cell in job.description.cells), strict=True) for width in part]


def _has_uniform_state(job: Job) -> bool:
    return len({cell.state_sizes for cell in job.description.cells}) == 1


def _get_added_names(job: Job) -> list[str]:
    if not job.options.final or _has_uniform_state(job):
        return job.result_names
    return [f"{name}_{k}" for name in job.result_names for k in range(len(job.description.cells))]


def _open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    return archive.open(f"{name}.npy", "w", force_zip64=True)

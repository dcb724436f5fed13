"""The arrays of a .npy or .npz file, validated and split into the arguments of successive calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from pylstm.datasets.job import Job
from pylstm.datasets.numpy_files import ArrayReader
from pylstm.datasets.numpy_selection import choose_arrays, find_role_arrays, read_lengths
from pylstm.datasets.roles import Role, RoleFields
from pylstm.datasets.sequences import Sequences, lengths_to_offsets
from pylstm.errors import InputError
from pylstm.sequence.axis_order import infer_time_major

type Batch = tuple[int, dict[str, Any]]  # a row count, and the keyword arguments of the call for those rows


class Batches(ABC):
    """Iteration yields at least one batch."""

    row_count: int
    is_single_sequence = False  # x is one sequence, which each batch continues
    _roles: RoleFields

    def __init__(self, job: Job, arrays: dict[str, ArrayReader], path: Path) -> None:
        self._job, self._arrays, self._is_first_batch = job, arrays, True
        self.input_names = choose_arrays(job, arrays, path)
        self.x = arrays[self.input_names[job.primary_index]]

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    def _check_roles(self, x: np.ndarray, arguments: dict[str, Any]) -> None:
        """Check the unused arrays against a batch `x`, reading their rows in step with it."""
        time_major, offsets = arguments.get("time_major"), arguments.get("offsets")

        def to_batch_major(array: np.ndarray) -> np.ndarray:
            return array.swapaxes(0, 1) if time_major else array

        @cache
        def read_array(name: str) -> np.ndarray:
            reader = self._arrays[name]
            return reader.read_all() if time_major else reader.read_rows(len(x))

        def read_field(role: Role, name: str) -> np.ndarray | None:
            if role is Role.LENGTHS:
                return None if is_flat or self._arrays[name].size != self.row_count else read_array(name).ravel()
            return None if role is Role.OFFSETS else to_batch_major(read_array(name)).ravel()

        is_flat = self.is_single_sequence or offsets is not None
        if offsets is None:
            sequences = Sequences.from_dense(x[None] if is_flat else to_batch_major(x))
        else:
            sequences = Sequences(x, offsets, np.zeros(len(offsets) - 1, bool))
        values = {Role.MASK: to_batch_major(arguments["mask"]).ravel() != 0} if "mask" in arguments else {}
        if arguments.get("lengths") is not None:
            values[Role.LENGTHS] = arguments["lengths"]
        self._roles.check_batch(sequences, values, read_field, self._is_first_batch)
        self._is_first_batch = False


class SequenceBatches(Batches):
    """For an LSTM or a GRU.

    x is (B, T, I) or (T, B, I), with or without `lengths`; (N, I) with `offsets` or `lengths`; or one sequence, (T, I).
    `mask` and `reset` have the shape of x without its last axis.
    """

    def __init__(self, job: Job, arrays: dict[str, ArrayReader], path: Path) -> None:
        super().__init__(job, arrays, path)
        shape = self.x.shape
        self._roles = find_role_arrays(job, arrays, self.input_names, shape[:-1], path)
        self._time_major = len(shape) == 3 and self._resolve_time_major(arrays)
        step_shape = shape[1::-1] if self._time_major else shape[:-1]
        self._lengths = read_lengths(self._roles, arrays, step_shape, path)
        self.is_single_sequence = len(shape) == 2 and self._lengths is None
        self.row_count = step_shape[0] if self._lengths is None else len(self._lengths)

    def __iter__(self) -> Iterator[Batch]:
        shape, lengths = self.x.shape, self._lengths
        if self.is_single_sequence:
            yield from self._iterate_chunks()
        elif self._time_major:  # each sequence is strided across the file
            yield self.row_count, self._read_arguments(shape[0], lengths=lengths, time_major=True)
        elif len(shape) == 3 or lengths is None:
            for start, stop in _split_range(self.row_count, _get_batch_size(self._job, shape[1])):
                batch_lengths = None if lengths is None else lengths[start:stop]
                yield stop - start, self._read_arguments(stop - start, lengths=batch_lengths, time_major=False)
        else:
            offsets = lengths_to_offsets(lengths)
            for start, stop in self._job.split_batches(offsets):
                batch_offsets = offsets[start : stop + 1] - offsets[start]
                yield stop - start, self._read_arguments(int(batch_offsets[-1]), offsets=batch_offsets)

    def _resolve_time_major(self, arrays: dict[str, ArrayReader]) -> bool:
        for stated in (self._job.options.time_major, self._job.description.time_major):
            if stated is not None:
                return bool(stated)
        if (name := self._roles.names.get(Role.LENGTHS)) and self.x.shape[0] != self.x.shape[1]:
            return infer_time_major(self.x.shape, arrays[name].size)
        raise InputError(
            f"{self.x.location} has the shape {self.x.shape}, and the model's file does not store the axis order. "
            "Pass time_major=True for (time, batch, input), or time_major=False for (batch, time, input)."
        )

    def _iterate_chunks(self) -> Iterator[Batch]:
        """A reset on a masked step applies at the next valid step, which may be in a later chunk."""
        has_reverse_cell, has_pending_reset = any(cell.reverse for cell in self._job.description.cells), False
        for start, stop in _split_range(self.row_count, self.row_count if has_reverse_cell else self._job.batch_steps):
            arguments = self._read_arguments(stop - start)
            if "mask" in arguments and "reset" in arguments:
                arguments["reset"] = reset = arguments["reset"].copy()
                if has_pending_reset and not reset[0]:
                    reset[0] = True
                has_pending_reset = reset[np.flatnonzero(arguments["mask"]).max(initial=-1) + 1 :].any()
            yield stop - start, arguments

    def _read_arguments(self, row_count: int, **arguments: Any) -> dict[str, Any]:
        for role in self._roles.names.keys() & {Role.MASK, Role.RESET}:
            flags = self._arrays[self._roles.names[role]].read_rows(row_count)
            arguments[str(role)] = flags.reshape(row_count, *self.x.shape[1:-1])
        x = self.x.read_rows(row_count)
        self._check_roles(x, arguments)
        return {"x": x, **arguments}


class SampleBatches(Batches):
    """For a whole model: each input is (B, *sample_shape), with or without `lengths`."""

    def __init__(self, job: Job, arrays: dict[str, ArrayReader], path: Path) -> None:
        super().__init__(job, arrays, path)
        self.row_count = self.x.shape[0]
        if len({arrays[name].shape[0] for name in self.input_names}) > 1:
            shapes = {name: arrays[name].shape for name in self.input_names}
            raise InputError(f"{path}: the inputs must have the same number of samples, got {shapes}.")
        self._has_time = job.inputs[job.primary_index].is_sequence and len(self.x.shape) > 1
        self._roles = find_role_arrays(job, arrays, self.input_names, self.x.shape[:2] if self._has_time else (), path)
        self._lengths = read_lengths(self._roles, arrays, self.x.shape[:2], path)

    def __iter__(self) -> Iterator[Batch]:
        readers = {name: self._arrays[name] for name in self.input_names}
        max_rows = _get_batch_size(self._job, self.x.shape[1] if self._has_time else 1, *readers.values())
        for start, stop in _split_range(self.row_count, max_rows):
            rows = {name: reader.read_rows(stop - start) for name, reader in readers.items()}
            inputs = [rows[name] for name in self.input_names]
            arguments = {"inputs": inputs, "lengths": None if self._lengths is None else self._lengths[start:stop]}
            if self._has_time:
                self._check_roles(inputs[self._job.primary_index], arguments)
            yield stop - start, arguments


def _get_batch_size(job: Job, step_count: int, *readers: ArrayReader) -> int:
    row_bytes = sum(reader.row_bytes for reader in readers)
    return min(job.batch_rows, job.batch_steps // max(step_count, 1), job.batch_bytes // max(row_bytes, 1))


def _split_range(count: int, max_size: int) -> Iterator[tuple[int, int]]:
    max_size = max(max_size, 1)
    return ((start, min(start + max_size, count)) for start in range(0, max(count, 1), max_size))

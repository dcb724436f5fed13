"""A program's parameters: a file for each, or one file of nameless records in the order of their names."""

from __future__ import annotations

import math
from functools import cached_property
from pathlib import Path

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common.byte_ranges import ByteRange, SourceFiles
from pylstm.formats.common.tensor_reader import TensorReader
from pylstm.formats.common.tensors import Tensor, Tensors, parse_dtype, parse_shape
from pylstm.formats.containers.protobuf import Message
from pylstm.formats.paddle.programs import Variable

_DTYPES = {0: "bool", 1: "<i2", 2: "<i4", 3: "<i8", 4: "<f2", 5: "<f4", 6: "<f8", 20: "u1", 21: "i1", 22: "bfloat16"}


class Parameters:
    def __init__(self, program: Path, names: list[str], source_files: SourceFiles) -> None:
        self._program, self._names, self._source_files = program, dict.fromkeys(names), source_files

    def __contains__(self, variable: Variable) -> bool:
        return variable.name in self._names and variable.op is None

    def read_variable(self, variable: Variable | None) -> np.ndarray:
        if variable is None or variable not in self:
            raise FormatError(f"The tensor {variable and variable.name!r} is missing or is not a stored parameter.")
        return TensorReader({variable.name: self._make_tensor(variable.name)}).read_tensor(variable.name)

    def get_tensors(self) -> Tensors:
        """The lazy tensors have no shapes, since reading those would open one file per tensor."""
        return {name: self._make_tensor(name) for name in self._names}

    def _make_tensor(self, name: str) -> Tensor:
        def load() -> np.ndarray:
            return (
                self._combined_tensors.get(name) or _parse_record(self._source_files.open_sibling(self._program, name))
            ).load()

        return Tensor((), load)

    @cached_property
    def _combined_tensors(self) -> Tensors:
        program = self._program
        candidate_names = (f"{program.stem}.pdiparams", program.name.replace("model", "params"), "__params__", "params")
        name = next(
            (
                name
                for name in candidate_names
                if name != program.name and self._source_files.has_file(program.with_name(name))
            ),
            None,
        )
        if name is None:
            return {}
        file, tensors = self._source_files.open_sibling(program, name), {}
        for key in self._names:
            tensors[key] = _parse_record(file)
        if file.position != file.size:
            raise FormatError(f"{name!r} has more than the {len(tensors)} tensors that the program names.")
        return tensors


def _parse_record(file: ByteRange) -> Tensor:
    file.limiter.count_steps()
    version, levels = file.read_struct("IQ")
    if version or levels > 16:
        raise FormatError(f"A parameter record is corrupt: it has version {version} and {levels} levels of offsets.")
    for _ in range(levels):
        file.take_range(*file.read_struct("Q"))
    description = Message(file.take_range(file.read_struct("Ii")[1]).read_metadata())
    shape, dtype = parse_shape(description.get_integers(2)), _DTYPES[description.get_integer(1)]
    return file.take_range(math.prod(shape) * parse_dtype(dtype).itemsize).as_tensor(dtype, shape)

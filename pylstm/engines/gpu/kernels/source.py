"""A kernel's source for one cell. Sizes and options become compile-time constants, so unused options cost nothing."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pylstm.activations import PARAMETER_COUNTS, SIGMOID, TANH, Activation
from pylstm.cell import Cell
from pylstm.kind import Kind

_TYPES = {"float16": ("Half", "float"), "float32": ("float", "float"), "float64": ("double", "double")}


class CellConfig(NamedTuple):
    """The fields of a `Cell` that determine a kernel's code. The defaults describe torch's LSTM and GRU."""

    kind: Kind
    hidden_size: int
    dtype: str = "float32"  # of the weights, the state and the rows
    peepholes: bool = False
    coupled: bool = False
    gate_activation: Activation = SIGMOID
    activation: Activation = TANH
    output_activation: Activation = TANH
    gate_clip: float | None = None
    cell_clip: float | None = None

    @classmethod
    def from_cell(cls, cell: Cell, dtype: np.dtype) -> CellConfig:
        options = [getattr(cell, name) for name in _OPTION_NAMES]
        return cls(cell.kind, cell.hidden_size, dtype.name, cell.peepholes is not None, *options)

    @property
    def gate_count(self) -> int:
        return len(self.kind.gates)

    def get_options(self) -> dict[str, Any]:
        """Return the scalar options, as keyword arguments of `Cell`."""
        return {name: getattr(self, name) for name in _OPTION_NAMES}


_OPTION_NAMES = CellConfig._fields[CellConfig._fields.index("coupled") :]


def build_source(config: CellConfig, *file_names: str, **constants: int) -> str:
    """Join the cell's equations and `file_names`. An upper-case name in `constants` becomes a macro."""
    stored_type, real_type = _TYPES[config.dtype]
    lines = [read_source("primitives.cuh"), f"using Stored = {stored_type};", f"using Real = {real_type};"]
    constants |= {"kGates": config.gate_count, "kHidden": config.hidden_size}
    constants |= {"kPeepholes": config.peepholes, "kCoupled": config.coupled}
    for name, value in constants.items():
        definition = f"#define {name} {value:d}"
        lines.append(definition if name.isupper() else f"[[maybe_unused]] constexpr int {name} = {value:d};")
    for name in ("gate_activation", "activation", "output_activation"):
        function = getattr(config, name)
        values = (function.alpha, function.beta)[: PARAMETER_COUNTS[function.name]]
        parameters = [f"Real({value!r})" for value in values]
        lines.append(f"#define {name.upper()}(x) activation::{function.name}({', '.join(['x', *parameters])})")
    for name in ("gate_clip", "cell_clip"):
        bound = getattr(config, name)
        expression = "(x)" if bound is None else f"clamp(x, Real({-bound!r}), Real({bound!r}))"
        lines.append(f"#define {name.upper()}(x) {expression}")
    return "\n".join([*lines, *map(read_source, ("cell.cuh", *file_names))])


@cache
def read_source(file_name: str) -> str:
    return Path(__file__).with_name(file_name).read_text()

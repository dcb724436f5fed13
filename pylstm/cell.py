"""A recurrent layer, described independently of any framework. File readers build it, and engines run it.

With input size I, hidden size H and output size P (H without a projection), an LSTM has row blocks i, f, g, o:

    z  = W x + R h + bias + recurrent_bias          and forget_bias is added to z_f
    i  = F(gate_clip(z_i + p_i * c))
    f  = F(gate_clip(z_f + p_f * c))                or 1 - i if coupled
    c' = cell_clip(f * c + i * G(gate_clip(z_g)))
    o  = F(gate_clip(z_o + p_o * c'))
    h' = o * Hact(c')                               or proj_clip(A(projection (o * Hact(c'))))

A GRU has row blocks in the order r, z, n. With b for bias and rb for recurrent_bias:

    r  = F(gate_clip(W_r x + b_r + R_r h + rb_r))
    z  = F(gate_clip(W_z x + b_z + R_z h + rb_z))
    n  = G(gate_clip(W_n x + b_n + r * (R_n h + rb_n)))     if reset_after
    n  = G(gate_clip(W_n x + b_n + R_n (r * h) + rb_n))     otherwise
    h' = (1 - z) * n + z * h

A plain RNN, which only a whole model can contain, has one row block:

    h' = G(gate_clip(W x + R h + bias + recurrent_bias))
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import numpy as np

from pylstm import activations
from pylstm.activations import IDENTITY, SIGMOID, TANH, Activation
from pylstm.errors import InputError
from pylstm.kind import Kind
from pylstm.serialization import Serializable
from pylstm.support.arrays import is_float, to_host

MERGE_MODES = ("concat", "sum", "mul", "ave")
TENSOR_FIELDS = ("W", "R", "bias", "recurrent_bias", "peepholes", "projection", "initial_h", "initial_c")
ACTIVATION_FIELDS = ("gate_activation", "activation", "output_activation", "proj_activation")
CLIP_FIELDS = ("gate_clip", "cell_clip", "proj_clip")


@dataclass(frozen=True, eq=False, repr=False)
class Cell(Serializable):
    """One direction of one layer. Tensors are stored as read-only copies, in their original dtype."""

    W: np.ndarray  # (4H, I). Here and below, a GRU has 3H for 4H, and a plain RNN has H.
    R: np.ndarray  # (4H, P)
    bias: np.ndarray | None = None  # (4H,)
    recurrent_bias: np.ndarray | None = None  # (4H,)
    peepholes: np.ndarray | None = None  # (3, H): p_i, p_f, p_o
    projection: np.ndarray | None = None  # (P, H)
    initial_h: np.ndarray | None = None  # (P,), or (B, P) where the file fixes the batch
    initial_c: np.ndarray | None = None  # (H,) or (B, H)
    forget_bias: float = 0.0
    gate_activation: Activation = SIGMOID  # F
    activation: Activation = TANH  # G
    output_activation: Activation = TANH  # Hact
    proj_activation: Activation = IDENTITY  # A
    gate_clip: float | None = None
    cell_clip: float | None = None
    proj_clip: float | None = None
    coupled: bool = False
    reverse: bool = False
    kind: Kind = Kind.LSTM
    reset_after: bool = True

    def __post_init__(self) -> None:
        normalized: dict[str, Any] = {
            "kind": Kind(self.kind),
            "forget_bias": _parse_finite_number(self.forget_bias, "forget_bias"),
        }
        for name in TENSOR_FIELDS:
            if name in ("W", "R") or getattr(self, name) is not None:
                normalized[name] = _to_immutable_array(getattr(self, name), name)
        normalized |= {name: activations.parse_activation(getattr(self, name), name) for name in ACTIVATION_FIELDS}
        normalized |= {name: _parse_clip(getattr(self, name), name) for name in CLIP_FIELDS}
        normalized |= {
            name: _parse_boolean(getattr(self, name), name) for name in ("coupled", "reverse", "reset_after")
        }
        self.__dict__.update(normalized)
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name not in self.kind.field_names and (isinstance(value, np.ndarray) or value != field.default):
                raise InputError(f"{field.name} does not apply to a cell of kind {self.kind!r}.")
        self._check_shapes()
        if self.projection is None and (self.proj_clip is not None or self.proj_activation != IDENTITY):
            raise InputError("proj_clip and proj_activation act on the projection, but this cell has none.")

    def _to_fields(self) -> dict[str, Any]:
        return super()._to_fields() | {"kind": str(self.kind)}

    def __repr__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self.options.items())
        return f"Cell({self.input_size} -> {self.hidden_size}{options})"

    @property
    def input_size(self) -> int:
        return int(self.W.shape[1])

    @property
    def hidden_size(self) -> int:
        return int(self.W.shape[0]) // len(self.kind.gates)

    @property
    def output_size(self) -> int:
        return int(self.R.shape[1])

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The width of each part in `kind.state_names`."""
        return tuple({"h": self.output_size, "c": self.hidden_size}[part] for part in self.kind.state_names)

    @property
    def tensors(self) -> dict[str, np.ndarray]:
        """The tensors that are not None, by field name."""
        return {name: getattr(self, name) for name in TENSOR_FIELDS if getattr(self, name) is not None}

    @property
    def options(self) -> dict[str, Any]:
        """The options that differ from a default forward LSTM, as JSON-serializable values."""
        options: dict[str, Any] = {}
        if self.peepholes is not None:
            options["peepholes"] = True
        if self.projection is not None:
            options["projection"] = self.output_size
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name not in TENSOR_FIELDS and value != field.default:
                options[field.name] = str(value) if isinstance(value, Activation | Kind) else value
        return options

    def compute_total_bias(self) -> np.ndarray:
        """The float64 sum of the constants added to W x: both biases and forget_bias, except `compute_inner_bias`."""
        H = self.hidden_size
        total = np.zeros(len(self.W))
        total[H : 2 * H] = self.forget_bias
        if self.bias is not None:
            total += self.bias.astype(np.float64)
        if self.recurrent_bias is not None:
            rows = slice(None if self.compute_inner_bias() is None else 2 * H)
            total[rows] += self.recurrent_bias[rows].astype(np.float64)
        return total

    def compute_inner_bias(self) -> np.ndarray | None:
        """rb_n in float64 for a `reset_after` GRU. The reset gate multiplies it, so it cannot be pre-summed."""
        if self.kind != Kind.GRU or not self.reset_after:
            return None
        H = self.hidden_size
        return np.zeros(H) if self.recurrent_bias is None else self.recurrent_bias[2 * H :].astype(np.float64)

    def _check_shapes(self) -> None:
        G = len(self.kind.gates)
        if self.W.ndim != 2 or self.W.shape[0] % G or not self.W.size:
            raise InputError(f"W must be ({G}H, I), with one block of rows for each gate, but it is {self.W.shape}.")
        H = P = self.hidden_size
        if self.projection is not None and self.projection.ndim == 2:
            P = max(len(self.projection), 1)
        expected_shapes = {
            "projection": ("(P, H)", (P, H)),
            "R": (f"({G}H, P)", (G * H, P)),
            "bias": (f"({G}H,)", (G * H,)),
            "recurrent_bias": (f"({G}H,)", (G * H,)),
            "peepholes": ("(3, H)", (3, H)),
            "initial_h": ("(P,)", (P,)),
            "initial_c": ("(H,)", (H,)),
        }
        for name, (symbolic_shape, shape) in expected_shapes.items():
            tensor = getattr(self, name)
            if tensor is None or tensor.shape == shape or (name.startswith("initial") and tensor.shape[1:] == shape):
                continue
            raise InputError(
                f"{name} must be {symbolic_shape} = {shape}, as W is {self.W.shape}, but it is {tensor.shape}."
            )


@dataclass(frozen=True, eq=False)
class Layer(Serializable):
    """One cell in either direction, or a forward and a reverse cell whose outputs are merged."""

    cells: tuple[Cell, ...]
    merge: str = "concat"
    flip_output: bool = False  # Keras's go_backwards: a reverse cell's output stays in processing order

    def __post_init__(self) -> None:
        object.__setattr__(self, "cells", tuple(self.cells))
        directions = [cell.reverse for cell in self.cells]
        if directions not in ([False], [True], [False, True]):
            raise InputError(f"A layer needs one cell, or a forward and a reverse cell, but reverse is {directions}.")
        if self.merge not in MERGE_MODES:
            raise InputError(f"merge is {self.merge!r}, but must be one of {', '.join(MERGE_MODES)}.")
        if self.flip_output and directions != [True]:
            raise InputError("flip_output applies only to a layer of one reverse cell.")
        first, last = self.cells[0], self.cells[-1]
        if first.kind != last.kind:
            raise InputError(f"Both directions must be of one kind, but they are {first.kind!r} and {last.kind!r}.")
        if first.input_size != last.input_size:
            sizes = f"{first.input_size} and {last.input_size}"
            raise InputError(f"Both directions must have the same input_size, but they have {sizes}.")
        if self.merge != "concat" and (not self.bidirectional or first.output_size != last.output_size):
            widths = [cell.output_size for cell in self.cells]
            raise InputError(f"merge={self.merge!r} needs two directions of one width, but the widths are {widths}.")

    @property
    def kind(self) -> Kind:
        return self.cells[0].kind

    @property
    def bidirectional(self) -> bool:
        return len(self.cells) == 2

    @property
    def input_size(self) -> int:
        return self.cells[0].input_size

    @property
    def output_size(self) -> int:
        """The width after the merge."""
        widths = [cell.output_size for cell in self.cells]
        return sum(widths) if self.merge == "concat" else widths[0]


def check_layer_stack(layers: Sequence[Layer]) -> None:
    """Raise InputError unless `layers` is non-empty and of one kind, and adjacent output and input sizes match."""
    if not layers:
        raise InputError("A model needs at least one layer, but layers is empty.")
    for k, (lower, upper) in enumerate(pairwise(layers)):
        if lower.kind != upper.kind:
            raise InputError(f"A stack is of one kind, but layer {k} is {lower.kind!r} and the next is {upper.kind!r}.")
        if lower.output_size != upper.input_size:
            raise InputError(
                f"Layer {k} has output_size {lower.output_size}, but layer {k + 1} has input_size {upper.input_size}."
            )


def get_cells(layers: Sequence[Layer]) -> list[Cell]:
    """Every cell, in the order of the state: layer by layer, forward first."""
    return [cell for layer in layers for cell in layer.cells]


def reorder_gates(tensor: np.ndarray, source: str, target: str = "ifgo") -> np.ndarray:
    """Rearrange the blocks of the first axis from one gate order, such as "iofg", to another."""
    if source == target:
        return tensor
    blocks = np.split(tensor, len(source))
    data = b"".join(np.ascontiguousarray(blocks[source.index(gate)]).view(np.uint8).data for gate in target)
    return np.ndarray(tensor.shape, tensor.dtype, data)  # read-only, so a cell can keep it without another copy


def _to_immutable_array(value: Any, name: str) -> np.ndarray:
    """An immutable copy of `value`. An array that is already immutable is returned without a copy."""
    array = to_host(value, name)
    # An unpickled array is also backed by a bytes object, but NumPy leaves it writeable.
    immutable = isinstance(array.base, bytes) and not array.flags.writeable
    if (
        immutable
        and array.flags.c_contiguous
        and array.flags.aligned
        and is_float(array.dtype)
        and array.dtype.isnative
    ):
        return array
    if not is_float(array.dtype):
        array = array.astype(np.float64)
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return np.ndarray(array.shape, array.dtype, array.tobytes())


def _parse_finite_number(value: Any, name: str) -> float:
    if isinstance(value, int | float | np.integer | np.floating) and math.isfinite(value):
        return float(value)
    raise InputError(f"{name} must be a finite number, but it is {value!r}.")


def _parse_clip(value: Any, name: str) -> float | None:
    if value is not None and _parse_finite_number(value, name) <= 0:
        raise InputError(f"{name} must be above 0, or None for no clip, but it is {value!r}.")
    return None if value is None else float(value)


def _parse_boolean(value: Any, name: str) -> bool:
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise InputError(f"{name} must be True or False, but it is {value!r}.")

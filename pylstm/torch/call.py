"""One description of a call, for all of torch's recurrent operators, and the checks of its shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from pylstm.cell import Cell, Layer
from pylstm.kind import Kind
from pylstm.torch.tensors import PLAIN_TYPES, UnsupportedCall, check_dense, find_unsupported_weight, view_as_array

type Structure = tuple[bool, int, bool]  # the operators' `has_biases`, `num_layers` and `bidirectional`

KINDS = (Kind.LSTM, Kind.GRU)  # whose operators are intercepted
WRONG_SHAPES = "weights of the wrong shapes"


@dataclass(slots=True)
class Call:
    """Unchecked arguments. The result is the operator's: `(y, *state)` for layers, and h or `(h, c)` for a cell."""

    kind: Kind
    is_cell: bool
    x: Any
    state: Any  # h for a GRU, (h, c) for an LSTM, or None for zeros
    weights: Sequence[Any]  # in torch's order
    structure: Structure
    dropout: float = 0.0  # between layers; 0 unless the module is in training mode
    batch_first: bool = False
    batch_sizes: Any = None  # of packed input, whose state is in order of decreasing length
    quantized_module: Any = None  # for a quantized operator, whose `weights` are opaque objects

    def get_state_parts(self) -> Sequence[Any]:
        state = self.state
        if self.kind is Kind.GRU:
            return (state,)
        if state is None:
            return None, None
        if not isinstance(state, (tuple, list)) or len(state) != 2 or state[0] is None or state[1] is None:
            raise UnsupportedCall
        return state

    def requires_grad(self) -> bool:
        for tensor in (*self.weights, self.x, *self.get_state_parts()):  # `any` would take twice as long
            if type(tensor) in PLAIN_TYPES and tensor.requires_grad:
                return True
        return False


def parse_layer_arguments(kind: Kind, x: Any, *arguments: Any) -> Call:
    """The arguments of `torch.lstm` or `torch.gru`, in either overload."""
    if isinstance(arguments[2], int):  # has_biases
        state, weights, has_bias, layer_count, dropout, is_training, bidirectional, batch_first = arguments
        batch_sizes = None
    else:
        batch_sizes, state, weights, has_bias, layer_count, dropout, is_training, bidirectional = arguments
        batch_first = False
    dropout = dropout if is_training and layer_count > 1 else 0.0
    return Call(
        kind, False, x, state, weights, (has_bias, layer_count, bidirectional), dropout, batch_first, batch_sizes
    )


def parse_cell_arguments(kind: Kind, x: Any, state: Any, W: Any, R: Any, input_bias: Any, recurrent_bias: Any) -> Call:
    """The arguments of `torch.lstm_cell` or `torch.gru_cell`."""
    has_bias = input_bias is not None or recurrent_bias is not None
    return Call(kind, True, x, state, (W, R, input_bias, recurrent_bias) if has_bias else (W, R), (has_bias, 1, False))


@dataclass(frozen=True, eq=False)
class Architecture:
    """The sizes of a stack of layers. `get_architecture` returns one object for equal sizes."""

    kind: Kind
    has_bias: bool
    layer_count: int
    direction_count: int
    input_size: int
    hidden_size: int
    output_size: int  # differs from hidden_size if there is a projection

    @cached_property
    def state_sizes(self) -> tuple[int, ...]:
        return (self.output_size, self.hidden_size)[: len(self.kind.state_names)]

    def get_cell_shapes(self, layer_index: int) -> dict[str, tuple[int, ...]]:
        """The shapes of one direction's weights, by the field names of `Cell`, in torch's order."""
        row_count = len(self.kind.gates) * self.hidden_size
        input_size = self.direction_count * self.output_size if layer_index else self.input_size
        shapes: dict[str, tuple[int, ...]] = {"W": (row_count, input_size), "R": (row_count, self.output_size)}
        if self.has_bias:
            shapes |= {"bias": (row_count,), "recurrent_bias": (row_count,)}
        if self.output_size != self.hidden_size:
            shapes["projection"] = self.output_size, self.hidden_size
        return shapes

    def create_layer(self, arrays: Sequence[np.ndarray]) -> Layer:
        """One layer, from its weights in torch's order."""
        names, remaining = self.get_cell_shapes(0), iter(arrays)
        cells: list[dict[str, Any]] = [{name: next(remaining) for name in names} for _ in range(self.direction_count)]
        return Layer(tuple(Cell(**fields, kind=self.kind, reverse=index == 1) for index, fields in enumerate(cells)))

    def split_by_layer[T](self, weights: Sequence[T]) -> list[Sequence[T]]:
        count = len(weights) // self.layer_count
        return [weights[start : start + count] for start in range(0, len(weights), count)]


@lru_cache(maxsize=256)
def get_architecture(kind: Kind, structure: Structure, shapes: tuple[tuple[int, ...], ...]) -> Architecture:
    """Raises `UnsupportedCall` unless the weights' `shapes` fit each other and the operator's other arguments."""
    has_bias, layer_count, bidirectional = structure
    if len(shapes) < 2 or len(shapes[0]) != 2 or len(shapes[1]) != 2 or 0 in (*shapes[0], *shapes[1]):
        raise UnsupportedCall(WRONG_SHAPES)
    (row_count, input_size), (_, output_size) = shapes[:2]
    hidden_size, direction_count = row_count // len(kind.gates), 1 + bool(bidirectional)
    output_size = output_size if kind is Kind.LSTM else hidden_size
    result = Architecture(kind, bool(has_bias), layer_count, direction_count, input_size, hidden_size, output_size)
    cells = [result.get_cell_shapes(index) for index in range(layer_count) for _ in range(direction_count)]
    if list(shapes) != [shape for cell in cells for shape in cell.values()]:
        raise UnsupportedCall(WRONG_SHAPES)
    return result


def check_weights(call: Call) -> Architecture:
    """Raises `UnsupportedCall` unless pylstm can read the weights, and they have one dtype and one device."""
    weights = call.weights
    if reason := find_unsupported_weight(weights):
        raise UnsupportedCall(reason)
    if len({(weight.dtype, weight.get_device()) for weight in weights}) != 1:
        raise UnsupportedCall("weights of several dtypes or devices")
    return get_architecture(call.kind, call.structure, tuple([weight.shape for weight in weights]))


class BatchShape(NamedTuple):
    step_count: int
    sequence_count: int
    row_count: int
    batch_sizes: bytes | None = None  # of packed input, as int64


def check_input(call: Call, architecture: Architecture, dtype: torch.dtype, device: torch.device) -> BatchShape:
    """Check x and the state, which must be batched."""
    check_dense(call.x, dtype, device)
    *axes, width = call.x.shape or (0,)
    if width != architecture.input_size or len(axes) != (1 if call.is_cell or call.batch_sizes is not None else 2):
        raise UnsupportedCall
    if call.batch_sizes is not None:
        batch = get_packed_shape(call.batch_sizes, axes[0])
    elif call.is_cell:
        batch = BatchShape(1, axes[0], axes[0])
    else:
        batch = BatchShape(axes[call.batch_first], axes[not call.batch_first], axes[0] * axes[1])
    if call.state is not None:
        cell_axis = () if call.is_cell else (architecture.layer_count * architecture.direction_count,)
        for part, size in zip(call.get_state_parts(), architecture.state_sizes, strict=True):
            check_dense(part, dtype, device)
            if part.shape != (*cell_axis, batch.sequence_count, size):
                raise UnsupportedCall
    return batch


def get_packed_shape(batch_sizes: Any, row_count: int) -> BatchShape:
    sizes = view_as_array(batch_sizes, torch.int64)
    if sizes.ndim != 1 or not len(sizes):
        raise UnsupportedCall
    return _check_batch_sizes(sizes.tobytes(), row_count)


@lru_cache(maxsize=4)  # the modules of a model run the same batch in turn
def _check_batch_sizes(batch_sizes: bytes, row_count: int) -> BatchShape:
    sizes = np.frombuffer(batch_sizes, np.int64)
    if sizes[-1] < 1 or (sizes[1:] > sizes[:-1]).any() or sizes.sum() != row_count:
        raise UnsupportedCall
    return BatchShape(len(sizes), int(sizes[0]), row_count, batch_sizes)

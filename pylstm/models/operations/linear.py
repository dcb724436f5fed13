"""Matrix products and embedding lookup."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pylstm.errors import InputError
from pylstm.models.operations.base import Context, Kernel, Operation, Shape, ShapeMismatchError, unify_shapes
from pylstm.support.arrays import Array, to_host

if TYPE_CHECKING:
    from pylstm.models.backend import Backend


@dataclass(frozen=True, eq=False)
class Dense(Operation):
    kernel: np.ndarray  # (in, out)
    bias: np.ndarray  # (out,)

    def bind(self, backend: Backend) -> Kernel:
        apply_affine = backend.pack_affine(self.kernel, self.bias)
        return lambda context, x: apply_affine(x)

    def infer_shape(self, *shapes: Shape) -> Shape:
        if shapes[0][-1:] != (len(self.kernel),):
            raise ShapeMismatchError(f"requires a last axis of size {len(self.kernel)}")
        return (*shapes[0][:-1], len(self.bias))

    def mixes_steps(self, *shapes: Shape) -> bool:
        return len(shapes[0]) == 1


@dataclass(frozen=True, eq=False)
class Dot(Operation):
    """Contracts one axis of each of two inputs, per sample. The first input's other axes precede the second's."""

    axes: tuple[int, int]

    def bind(self, backend: Backend) -> Kernel:
        batched_matmul, (left_axis, right_axis) = backend.batched_matmul, self.axes

        def run(context: Context, a: Array, b: Array) -> Array:
            a = a.transpose(*(axis for axis in range(a.ndim) if axis != left_axis), left_axis)
            b = b.transpose(0, right_axis, *(axis for axis in range(1, b.ndim) if axis != right_axis))
            (B, *rows, depth), columns = a.shape, b.shape[2:]
            y = batched_matmul(a.reshape(B, math.prod(rows), depth), b.reshape(B, depth, math.prod(columns)))
            return y.reshape(B, *(*rows, *columns) or (1,))

        return run

    def infer_shape(self, *shapes: Shape) -> Shape:
        operands = list(zip(shapes, self.axes, strict=True))
        unify_shapes(*(shape[axis - 1 : axis] for shape, axis in operands))
        return tuple(size for shape, axis in operands for size in shape[: axis - 1] + shape[axis:]) or (1,)

    def mixes_steps(self, *shapes: Shape) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Embedding(Operation):
    """An integer input is a graph input that has been validated. Any other is validated here."""

    table: np.ndarray  # (tokens, width)

    def bind(self, backend: Backend) -> Kernel:
        table, subject = backend.upload_weights(self.table), f"The input of layer {self.name!r}"

        def run(context: Context, x: Array) -> Array:
            if x.dtype.kind != "i":
                x = backend.device.to_device(parse_token_ids(x, len(table), subject), np.dtype(np.int64))
            return table.take(x, axis=0)

        return run

    def infer_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0], self.table.shape[1])


def parse_token_ids(x: Array, token_count: int, subject: str) -> np.ndarray:
    """Return x as int64 on the host. Keras would truncate a fraction, and may wrap or zero an index out of range."""
    x = to_host(x, subject)
    ids = x.astype(np.int64)
    if (is_invalid := (ids != x) | (ids.view(np.uint64) >= token_count)).any():
        raise InputError(f"{subject} must contain token ids from 0 to {token_count - 1}, but has {x[is_invalid][0]}.")
    return ids

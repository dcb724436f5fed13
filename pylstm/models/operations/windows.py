"""Convolution and pooling over one or two axes, with channels last."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import product
from operator import add
from typing import TYPE_CHECKING, Any

import numpy as np

from pylstm.models.operations.base import Context, Kernel, Operation, Shape, ShapeMismatchError
from pylstm.models.operations.shapes import pad_array
from pylstm.support.arrays import Array

if TYPE_CHECKING:
    from pylstm.models.backend import Backend


@dataclass(frozen=True)
class Window:
    """The input positions that one output position reads, along one axis."""

    size: int
    stride: int
    padding: str  # "valid", "same" or "causal"
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def get_padding(self, length: int) -> tuple[int, int]:
        """Return the padding before and after the input. "same" pads for ceil(length / stride) outputs."""
        if self.padding != "same":
            return (self.span - 1) * (self.padding == "causal"), 0
        total = max(self.span - 1 - (length - 1) % self.stride, 0)
        return total // 2, total - total // 2

    def get_output_length(self, length: int | None) -> int | None:
        if length is None:
            return None
        if (padded_length := length + sum(self.get_padding(length))) < self.span:
            raise ShapeMismatchError(f"requires at least {self.span if self.padding == 'valid' else 1} steps")
        return (padded_length - self.span) // self.stride + 1

    def get_tap_slices(self, padded_length: int) -> list[slice]:
        """For each offset in the window, return the positions that it reads."""
        start_count = padded_length - self.span + 1
        return [slice(offset, offset + start_count, self.stride) for offset in range(0, self.span, self.dilation)]


@dataclass(frozen=True, eq=False)
class _WindowOperation(Operation):
    windows: tuple[Window, ...]  # for axis 1, or for axes 1 and 2

    def infer_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        if len(shape) != len(self.windows) + 1:
            raise ShapeMismatchError(f"requires {len(self.windows)} spatial axes and a channel axis")
        return *map(Window.get_output_length, self.windows, shape), shape[-1]

    def mixes_steps(self, *shapes: Shape) -> bool:
        return True

    def _get_taps(self, xp: Any, x: Array, fill_value: float) -> list[Array]:
        """For each offset in the window, return the (B, *output lengths, C) view that it reads."""
        paddings, keys = _plan_taps(self.windows, x.shape[1:-1])
        x = pad_array(xp, x, paddings, fill_value) if paddings else x
        return [x[key] for key in keys]


@lru_cache(maxsize=1024)
def _plan_taps(windows: tuple[Window, ...], lengths: Shape) -> tuple[list[tuple[int, int]], list[tuple[slice, ...]]]:
    """Return each axis's padding, or [] if there is none, and each tap's index into the padded input."""
    paddings = list(map(Window.get_padding, windows, lengths))
    padded_lengths = [length + sum(padding) for length, padding in zip(lengths, paddings, strict=True)]
    keys = list(product([slice(None)], *map(Window.get_tap_slices, windows, padded_lengths)))
    return paddings if any(map(any, paddings)) else [], keys


@dataclass(frozen=True, eq=False)
class Convolution(_WindowOperation):
    kernel: np.ndarray  # (*window sizes, in, out)
    bias: np.ndarray  # (out,)

    def bind(self, backend: Backend) -> Kernel:
        xp, apply_affine = backend.xp, backend.pack_affine(self.kernel, self.bias)
        return lambda context, x: apply_affine(xp.concatenate(self._get_taps(xp, x, 0), axis=-1))

    def infer_shape(self, *shapes: Shape) -> Shape:
        *lengths, channel_count = super().infer_shape(*shapes)
        if channel_count != self.kernel.shape[-2]:
            raise ShapeMismatchError(f"requires {self.kernel.shape[-2]} channels")
        return *lengths, len(self.bias)

    def count_temporary_elements(self, *shapes: Shape) -> int:
        return math.prod(self.infer_shape(*shapes)[:-1]) * max(len(self.bias), self.kernel.size // len(self.bias))


@dataclass(frozen=True, eq=False)
class Pooling(_WindowOperation):
    is_average: bool  # otherwise the maximum. Both exclude the padding.

    def bind(self, backend: Backend) -> Kernel:
        xp = backend.xp

        def run_average(context: Context, x: Array) -> Array:
            ones = xp.ones((1, *x.shape[1:-1], 1), x.dtype)
            return reduce(add, self._get_taps(xp, x, 0)) / reduce(add, self._get_taps(xp, ones, 0))

        def run_maximum(context: Context, x: Array) -> Array:
            first, *others = self._get_taps(xp, x, -math.inf)
            return reduce(xp.maximum, others, first) if others else first.copy()

        return run_average if self.is_average else run_maximum

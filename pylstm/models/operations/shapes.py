"""Operations that rearrange elements, and reductions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pylstm.models.operations.base import (
    Context,
    Kernel,
    LengthAwareOperation,
    Operation,
    Shape,
    ShapeMismatchError,
    get_valid_steps,
    unify_shapes,
)
from pylstm.support.arrays import Array

if TYPE_CHECKING:
    from pylstm.models.backend import Backend

type SliceItem = tuple[int | None, int | None, int | None] | int | None  # (start, stop, step), an index, or a new axis

FULL_SLICE = None, None, None
REDUCTION_IDENTITIES = {"sum": 0, "mean": 0, "max": -math.inf, "min": math.inf, "any": False, "all": True}


@dataclass(frozen=True, eq=False)
class Reshape(Operation):
    target: tuple[int, ...]  # one entry may be -1

    returns_view = True

    def bind(self, backend: Backend) -> Kernel:
        return lambda context, x: x.reshape(len(x), *(self.target if x.size else self.infer_shape(x.shape[1:])))

    def infer_shape(self, *shapes: Shape) -> Shape:
        known_size = math.prod(size for size in self.target if size != -1)
        total = None if None in shapes[0] else math.prod(shapes[0])
        if total is not None and (total % known_size if -1 in self.target else total != known_size):
            raise ShapeMismatchError(f"reshapes to {self.target}")
        return tuple(size if size != -1 else total and total // known_size for size in self.target)

    def mixes_steps(self, *shapes: Shape) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Transpose(Operation):
    axes: tuple[int, ...]  # a permutation of the axes after the batch axis

    returns_view = True

    def bind(self, backend: Backend) -> Kernel:
        return lambda context, x: x.transpose(0, *self.axes)

    def infer_shape(self, *shapes: Shape) -> Shape:
        if sorted(self.axes) != list(range(1, len(shapes[0]) + 1)):
            raise ShapeMismatchError(f"permutes the axes {self.axes}")
        return tuple(shapes[0][axis - 1] for axis in self.axes)

    def mixes_steps(self, *shapes: Shape) -> bool:
        return self.axes[:1] != (1,)


@dataclass(frozen=True, eq=False)
class Slice(Operation):
    """NumPy's basic indexing. It also inserts, removes and reverses axes."""

    key: tuple[SliceItem, ...]  # one item for each axis after the batch axis, and a None for each new axis

    returns_view = True

    def bind(self, backend: Backend) -> Kernel:
        key = slice(None), *(slice(*item) if isinstance(item, tuple) else item for item in self.key)
        return lambda context, x: x[key]

    def infer_shape(self, *shapes: Shape) -> Shape:
        sizes, output_shape = iter(shapes[0]), list[Any]()
        for item in self.key:
            size = 1 if item is None else next(sizes)
            if not isinstance(item, int):
                output_shape.append(size and len(range(size)[slice(*item or FULL_SLICE)]))
            elif size is not None and not -size <= item < size:
                raise ShapeMismatchError(f"selects index {item} of an axis of size {size}")
        return tuple(output_shape)

    def mixes_steps(self, *shapes: Shape) -> bool:
        return self.key[:1] != (FULL_SLICE,)

    def keeps_steps(self, output_index: int) -> bool:
        return bool(self.key) and not isinstance(self.key[0], int)


@dataclass(frozen=True, eq=False)
class Repeat(Operation):
    """Repeats each element along an axis."""

    axis: int
    count: int

    def bind(self, backend: Backend) -> Kernel:
        return lambda context, x: backend.xp.repeat(x, self.count, axis=self.axis)

    def infer_shape(self, *shapes: Shape) -> Shape:
        return tuple(
            size and size * self.count if axis == self.axis else size for axis, size in enumerate(shapes[0], 1)
        )

    def mixes_steps(self, *shapes: Shape) -> bool:
        return self.axis == 1


@dataclass(frozen=True, eq=False)
class Pad(Operation):
    """Adds steps of zeros before and after a sequence."""

    before: int
    after: int

    def bind(self, backend: Backend) -> Kernel:
        return lambda context, x: pad_array(backend.xp, x, [(self.before, self.after)], 0)

    def infer_shape(self, *shapes: Shape) -> Shape:
        step_count, *sizes = shapes[0]
        return None if step_count is None else self.before + step_count + self.after, *sizes

    def mixes_steps(self, *shapes: Shape) -> bool:
        return True


def pad_array(xp: Any, x: Array, paddings: list[tuple[int, int]], fill_value: float) -> Array:
    """`paddings` has (before, after) for axes 1, 2 and so on."""
    axes = list(zip(x.shape[1:], paddings, strict=False))
    padded_shape = len(x), *(size + sum(padding) for size, padding in axes), *x.shape[1 + len(axes) :]
    padded = xp.full(padded_shape, fill_value, x.dtype)
    padded[:, *(slice(before, before + size) for size, (before, _) in axes)] = x
    return padded


@dataclass(frozen=True, eq=False)
class Concatenate(Operation):
    axis: int

    def bind(self, backend: Backend) -> Kernel:
        return lambda context, *arrays: backend.xp.concatenate(arrays, axis=self.axis)

    def infer_shape(self, *shapes: Shape) -> Shape:
        index = self.axis - 1
        unify_shapes(*((None,) * len(shape) for shape in shapes))
        common = unify_shapes(*(shape[:index] + shape[index + 1 :] for shape in shapes))
        sizes = [shape[index] for shape in shapes]
        return *common[:index], None if None in sizes else sum(sizes), *common[index:]

    def mixes_steps(self, *shapes: Shape) -> bool:
        return self.axis == 1


@dataclass(frozen=True, eq=False)
class Reduce(LengthAwareOperation):
    """An optional second input is a (B, T) mask of the steps to include."""

    function: str  # a key of `REDUCTION_IDENTITIES`
    axes: tuple[int, ...]
    keepdims: bool = False

    def bind(self, backend: Backend) -> Kernel:
        xp, options = backend.xp, {"axis": self.axes, "keepdims": self.keepdims}

        def run(context: Context, x: Array, mask: Array = None) -> Array:
            if (lengths := self.get_lengths(context)) is not None and 1 in self.axes:
                valid_steps = xp.asarray(get_valid_steps(lengths, x.shape[1]))
                mask = valid_steps if mask is None else mask & valid_steps
            if mask is not None:
                mask = mask.reshape(*mask.shape, *(1,) * (x.ndim - 2))
                x = xp.where(mask, x, REDUCTION_IDENTITIES[self.function])
            if self.function != "mean":
                return getattr(x, self.function)(**options)
            count = math.prod([x.shape[axis] for axis in self.axes if axis > 1 or mask is None])
            return x.sum(**options) / (count if mask is None else count * mask.astype(x.dtype).sum(**options))

        return run

    def infer_shape(self, *shapes: Shape) -> Shape:
        shape, *mask_shapes = shapes
        unify_shapes(shape[:1], *mask_shapes)
        if any(shape[axis - 1] == 0 for axis in self.axes):
            raise ShapeMismatchError("requires at least 1 step")
        sizes = enumerate(shape, 1)
        return tuple(1 if axis in self.axes else size for axis, size in sizes if self.keepdims or axis not in self.axes)

    def mixes_steps(self, *shapes: Shape) -> bool:
        return 1 in self.axes

    def keeps_steps(self, output_index: int) -> bool:
        return 1 not in self.axes

"""The interface of an operation: binding to a backend, shape inference, and its behavior along the time axis."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

if TYPE_CHECKING:
    from pylstm.models.backend import Backend

type Shape = tuple[Any, ...]  # of one sample, so without the batch axis. None is an axis of any length.
type Kernel = Callable[..., Any]  # (context, *input arrays) -> an array, or a list if there are several outputs


@dataclass(slots=True)
class Context:
    """The per-batch arguments of a run, besides its input arrays."""

    lengths: Sequence[np.ndarray | None] = ()  # per graph input: (B,) if it is padded. Padding values are undefined.
    state: list[Any] | None = None  # one entry per recurrent layer, replaced as the layer runs


class ShapeMismatchError(Exception):
    """An operation does not accept its input shapes. The message is a predicate whose subject is the layer."""


@dataclass(frozen=True, eq=False)
class Operation(ABC):
    """A layer, or a part of one such as its activation. Axis indices count the batch axis, as in Keras."""

    name: str  # of the layer

    returns_view: ClassVar[bool] = False  # an output may share memory with an input, another output or the state

    @abstractmethod
    def bind(self, backend: Backend) -> Kernel:
        """Upload the weights, and return the function that runs on `backend`. It never writes to its inputs."""

    def infer_shape(self, *shapes: Shape) -> Shape:
        """Return the shape of the first output, or raise `ShapeMismatchError`."""
        return shapes[0]

    def infer_shapes(self, *shapes: Shape) -> list[Shape]:
        """Return the shape of each output."""
        return [self.infer_shape(*shapes)]

    def mixes_steps(self, *shapes: Shape) -> bool:
        """Whether an output step depends on other steps or on its index, other than through a forward state."""
        return False

    def keeps_steps(self, output_index: int) -> bool:
        """Whether that output retains the time axis of the input."""
        return True

    def count_temporary_elements(self, *shapes: Shape) -> int:
        """Return the size, per sample, of the largest array that it allocates."""
        return max(map(math.prod, self.infer_shapes(*shapes)))


@dataclass(frozen=True, eq=False)
class LengthAwareOperation(Operation):
    """An operation that excludes padding, so that it may mix steps in a padded batch."""

    # For each input, the index of the graph input whose steps lie along its axis 1. The executor sets this.
    step_sources: tuple[int | None, ...] = field(default=(), kw_only=True)

    @property
    def supports_padding(self) -> bool:
        return True

    def get_lengths(self, context: Context, input_index: int = 0) -> np.ndarray | None:
        if not context.lengths or (source := self.step_sources[input_index]) is None:
            return None
        return context.lengths[source]


def get_valid_steps(lengths: np.ndarray, step_count: int) -> np.ndarray:
    """Return a (B, step_count) mask that is False in the padding."""
    return np.arange(step_count) < lengths[:, None]


def require_sequence(shape: Shape, width: int | None = None) -> None:
    if len(shape) != 2 or width not in (None, shape[1]):
        raise ShapeMismatchError(f"requires (steps, {width or 'features'})")


def unify_shapes(*shapes: Shape, broadcast: bool = False) -> Shape:
    """Return the one shape that all `shapes` describe. With `broadcast`, a size of 1 matches any size."""
    error = ShapeMismatchError(f"requires {'broadcastable' if broadcast else 'matching'} shapes")
    if len(set(map(len, shapes))) > 1:
        raise error
    unified = []
    for sizes in zip(*shapes, strict=True):
        known_sizes = set(sizes) - ({None, 1} if broadcast else {None})
        if len(known_sizes) > 1:
            raise error
        unified.append(known_sizes.pop() if known_sizes else None if None in sizes else 1)
    return tuple(unified)

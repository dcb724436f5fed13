"""Lazily loaded tensors."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common import limits, torch_names
from pylstm.formats.common.messages import format_names

# The weights that a cell may lack, in the layouts of Keras, MXNet and TensorFlow
_OPTIONAL_WEIGHT = re.compile(r"((^|[./])(bias|biases|vars/2|w_[ifo]_diag)|[ih]2h_bias)(:0)?$")
_LAST_COMPONENT = re.compile(r"(?<![^./])[^./]*$")


class OwnerModule(NamedTuple):
    """Information about a tensor's module that a state dict does not include."""

    problem: str | None = None  # why the module cannot be read
    is_standard: bool = False  # a torch recurrent module, so its other tensors do not belong to the cell
    custom_code: str | None = None  # describes user code that runs, or may run, with the module
    custom_code_is_wrapper: bool = False  # that code is known to call torch's forward
    time_major: bool | None = None  # None if the module does not record its axis order
    bidirectional: bool | None = None


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    owner: OwnerModule | None = None

    @staticmethod
    def from_array(array: np.ndarray) -> Tensor:
        return Tensor(array.shape, lambda: array)

    @staticmethod
    def make_unreadable(reason: str, shape: tuple[int, ...] = ()) -> Tensor:
        """A tensor whose `load` raises a `FormatError` with `reason`."""

        def load() -> np.ndarray:
            raise FormatError(reason)

        return Tensor(shape, load)

    def transpose_lazily(self) -> Tensor:
        return Tensor(self.shape[::-1], lambda: self.load().T, self.owner)


type Tensors = dict[str, Tensor]  # "/" joins the keys of nested dictionaries

PADDLE_NAME_TABLE = "StructuredToParameterName@@"  # not a tensor, but kept because it identifies a Paddle file
INVALID_WEIGHT = Tensor.make_unreadable("The value is not an array of numbers. A weight cannot be null or quoted.")


def find_invalid_weights(other_values: Mapping[str, Any], tensors: Tensors) -> Tensors:
    """Unreadable tensors for the non-array values that have a weight's name, and an array as a sibling.

    Otherwise an optional weight that is malformed, such as a JSON bias of quoted numbers, would count as absent.
    """
    names = [name for name, value in other_values.items() if _is_invalid_weight(name, value)]
    modules = {_LAST_COMPONENT.sub("", name) for name in tensors} if names else set()
    return {name: INVALID_WEIGHT for name in names if _LAST_COMPONENT.sub("", name) in modules}


def _is_invalid_weight(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool):  # an absent parameter, or an option such as bias=True
        return False
    return bool(torch_names.parse_name(name) or _OPTIONAL_WEIGHT.search(name))


def format_shapes(tensors: Tensors) -> str:
    """The first names and their shapes, for an error message."""
    return format_names(f"{name} {tensor.shape or ''}".strip() for name, tensor in tensors.items())


def parse_dtype(name: str) -> np.dtype:
    """A NumPy or ml_dtypes type of real numbers."""
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    if not name.lstrip("<>|=").isalnum() or np.dtype(name).kind not in "fiub":
        raise FormatError(f"A tensor has dtype {name!r}, but must hold real numbers.")
    return np.dtype(name)


def to_shortest_decimal(value: float) -> float:
    """The shortest decimal that rounds to the float32 `value` (0.2 for 0.20000000298), or exactly 1/6."""
    return 1 / 6 if np.float32(value) == np.float32(1 / 6) else float(str(np.float32(value)))


def parse_shape(extents: Iterable[Any]) -> tuple[int, ...]:
    shape = tuple(map(operator.index, islice(extents, limits.MAX_RANK + 1)))
    if len(shape) > limits.MAX_RANK or not all(0 <= extent < 2**63 for extent in shape):
        raise FormatError(
            f"A tensor's shape must have at most {limits.MAX_RANK} extents, each in the range [0, 2**63)."
        )
    return shape

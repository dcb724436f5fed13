"""Arrays as nested lists, which is how JSON stores them."""

from __future__ import annotations

import reprlib
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.tensors import Tensor


def to_tensor(values: list[Any]) -> Tensor | None:
    """Return None unless the first element is a number. The other elements are validated when the tensor is loaded."""
    shape: list[int] = []
    element: Any = values
    while isinstance(element, list) and element and len(shape) < limits.MAX_RANK:
        shape.append(len(element))
        element = element[0]
    return Tensor(tuple(shape), partial(_load_array, values)) if isinstance(element, Real) else None


def _load_array(values: list[Any]) -> np.ndarray:
    elements = np.array(values, object)
    types = set(map(type, elements.flat))
    if list in types:
        raise FormatError("The array's rows differ in length.")
    if invalid_types := {cls for cls in types if not issubclass(cls, Real) or (cls is bool and len(types) > 1)}:
        index = next(index for index, element in np.ndenumerate(elements) if type(element) in invalid_types)
        raise FormatError(f"Element {list(index)} is {reprlib.repr(elements[index])}, but must be a number.")
    # JavaScript writes 0.0 as 0, so a bias of zeros would otherwise be taken for quantized values.
    if types == {int} and not elements.any():
        return elements.astype(np.float64)
    return np.array(values, None if all(issubclass(cls, Integral) for cls in types) else np.float64)

"""The fast path: a call goes directly to the engine, if one group of layers is the whole model.

The general path takes several times as long as a small call itself. Nothing here raises: arguments that are not
recognized give None, and the general path then runs them or reports the error.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pylstm.engines.base import Engine, Group
from pylstm.runtime.state import map_arrays
from pylstm.support.arrays import HOST, is_tensor

_MAX_CONVERTED_ELEMENTS = 1 << 16  # above this, the general path's overhead is negligible


def _decline_call(*arguments: Any) -> None:
    return None


class FastPath:
    """`try_call` and `try_step` are those of `group`, or always decline if it is None."""

    def __init__(self, group: Group | None, engine: Engine, forward_only: bool) -> None:
        self.try_call: Callable[..., Any] = group.try_call if group else _decline_call
        self.try_step: Callable[..., Any] = group.try_step if group and forward_only else _decline_call
        self._can_convert, self._dtype = group is not None and engine.device is HOST, engine.dtype

    def try_converted(self, method: Callable[..., Any], x: Any, state: Any, *arguments: Any) -> Any:
        """`try_call` or `try_step` on the CPU, for small arrays or torch tensors of any real dtype and strides."""
        if not self._can_convert or (array := self._try_convert(x)) is None:
            return None
        if type(state) is tuple:
            state = tuple([self._try_convert(part) for part in state])
        elif state is not None and (state := self._try_convert(state)) is None:
            return None
        result = method(array, state, *arguments)
        if not result or type(x) is np.ndarray:
            return result
        from_numpy = sys.modules["torch"].from_numpy
        return None if result[0] is None else from_numpy(result[0]), map_arrays(from_numpy, result[1])

    def _try_convert(self, value: Any) -> np.ndarray | None:
        if type(value) is not np.ndarray:
            if not is_tensor(value) or not value.is_cpu:
                return None
            try:
                value = value.numpy(force=True)
            except (TypeError, RuntimeError):  # a sparse, nested or bfloat16 tensor, for example
                return None
        is_convertible = value.size <= _MAX_CONVERTED_ELEMENTS and value.dtype.kind in "fiu"
        return HOST.to_device(value, self._dtype) if is_convertible else None

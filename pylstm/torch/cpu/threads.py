"""Running the CPU engine on torch's OpenMP threads, which spin between operators and would compete with pylstm's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pylstm._cpu import borrow_openmp, find_openmp
from pylstm.torch.private_api import EXTENSION_PATH

find_openmp(EXTENSION_PATH)


def run_on_torch_threads[T](thread_count: int, function: Callable[..., T], *arguments: Any) -> T:
    try:
        borrow_openmp(thread_count)  # inside `try`, since a KeyboardInterrupt can follow any call
        return function(*arguments)
    finally:
        borrow_openmp(0)

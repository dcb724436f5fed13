"""Choosing the engine for a device and a precision."""

from __future__ import annotations

import re

from pylstm.engines.base import Engine
from pylstm.errors import InputError

PRECISIONS = {
    "cpu": ("float32", "float64", "int16", "int8"),
    "cuda": ("float32", "float64", "tf32", "float16", "bfloat16"),
}


def create_engine(device: str, precision: str, threads: int | None) -> Engine:
    """The engine for `device`: "cpu", "cuda" (the current GPU) or "cuda:N"."""
    match = re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", str(device))
    if match is None:
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', but it is {device!r}.")
    device_type = match[0].partition(":")[0]
    if precision not in PRECISIONS[device_type]:
        raise InputError(
            f"On {device_type}, precision must be one of {', '.join(PRECISIONS[device_type])}, but it is {precision!r}."
        )
    if threads is not None and (isinstance(threads, bool) or not hasattr(threads, "__index__") or threads < 1):
        raise InputError(f"threads must be a positive integer, or None for the default, but it is {threads!r}.")
    if device_type == "cpu":
        from pylstm.engines.cpu import CpuEngine

        return CpuEngine(precision, threads)
    from pylstm.engines.gpu import GpuEngine

    return GpuEngine(None if match[1] is None else int(match[1]), precision)

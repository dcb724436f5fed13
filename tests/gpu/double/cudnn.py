"""Builds the cuDNN double, and connects it to the machine."""

import ctypes
from ctypes import CFUNCTYPE, c_char_p, c_int, c_size_t
from functools import cache
from typing import NamedTuple

from tests.gpu.double import machine, native

ALGORITHMS = "standard", "static", "dynamic", "small_h"
LAYOUTS = "time_major", "packed"


class RecordedCall(NamedTuple):
    name: str  # workspace, forward, training, backward data or backward weights
    algorithm: str
    layout: str
    steps: int
    batch: int
    layers: int
    directions: int
    math: int
    stream: int


def _report_call(name, algorithm, layout, *numbers):
    call = RecordedCall(name.decode(), ALGORITHMS[algorithm], LAYOUTS[layout], *numbers)
    machine.current.calls.append(call)
    return machine.current.get_status(call)


def _check_access(address, size, write, stream):
    try:
        machine.Memory.find_range(address, size).record_access(write, machine.Queue.by_address[stream])
    except machine.Fault:
        return 0
    return 1


def _is_current(stream):
    return machine.Queue.by_address.get(stream) is machine.get_queue()


_HOOKS = [
    ctypes.pythonapi.PyGILState_Check,
    CFUNCTYPE(c_int)(lambda: machine.current.cudnn_version),
    CFUNCTYPE(c_int)(lambda: machine.thread.device),
    CFUNCTYPE(c_int, c_int)(lambda algorithm: algorithm * machine.current.layout_by_algorithm),
    CFUNCTYPE(c_int, c_char_p, *[c_int] * 7, c_size_t)(_report_call),
    CFUNCTYPE(c_int, c_size_t, c_size_t, c_int, c_size_t)(_check_access),
    CFUNCTYPE(c_int, c_size_t)(_is_current),
]


@cache
def get_path():
    library_path = native.build_shared_library((native.DIRECTORY / "cudnn.cpp").read_text(), "-O2", "-Wl,-Bsymbolic")
    hooks = [ctypes.cast(hook, ctypes.c_void_p) for hook in _HOOKS]
    ctypes.CDLL(library_path).doubleConnect((ctypes.c_void_p * len(hooks))(*hooks))
    return library_path

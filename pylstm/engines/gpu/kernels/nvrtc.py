"""Compilation with NVRTC, and a disk cache of the results. Neither needs a GPU or an array library."""

from __future__ import annotations

import ctypes
import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pylstm.errors import DeviceError

_DIGEST_BYTES = hashlib.sha256().digest_size


class Compilation(NamedTuple):
    cubin: bytes
    log: str


def get_cubin(source: str, capability: tuple[int, int]) -> bytes:
    """Compile `source`, unless the cache has it. A cache file starts with the SHA-256 digest of the cubin."""
    key = hashlib.sha256(repr((_get_version(), capability, source)).encode()).hexdigest()
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pylstm", "kernels", key)
    with suppress(OSError):
        contents = path.read_bytes()
        if hashlib.sha256(cubin := contents[_DIGEST_BYTES:]).digest() == contents[:_DIGEST_BYTES]:
            return cubin
    cubin = compile_source(source, capability).cubin
    with suppress(OSError):  # a read-only home directory only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(cubin).digest() + cubin)
    return cubin


def compile_source(source: str, capability: tuple[int, int], *extra_options: str) -> Compilation:
    nvrtc, program = load_nvrtc(), ctypes.c_void_p()
    options = ["-arch=sm_{}{}".format(*capability), "--std=c++17", "-ftz=true", *extra_options]

    def get_output(name: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, buffer)
        return buffer.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"pylstm.cu", 0, None, None)
    try:
        encoded_options = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), encoded_options)
        log = get_output("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise DeviceError(f"nvrtcCompileProgram failed with status {status} for {options[0]}: {log}")
        return Compilation(get_output("CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@cache
def load_nvrtc() -> ctypes.CDLL:
    """Load NVRTC with cuda-pathfinder, which CuPy and torch's CUDA builds both depend on."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"NVRTC cannot be loaded: {error}") from None


def _get_version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    load_nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value

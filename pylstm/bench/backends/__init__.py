"""The benchmark backends: pylstm, and the libraries (its peers) that it is timed against.

Each library has a module, which is imported only in that library's process. The module defines
`create_variants(backend, case, threads)`, which yields a `Variant` for each configuration and thread count, or raises
`FormatError` if the library does not support the case.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from pylstm.bench.case import FlatResult

PEERS = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


@dataclass(frozen=True)
class Backend:
    library: str  # "pylstm", or one of PEERS
    precision: str = "float32"
    reuse: bool = False  # whether a step writes into preallocated arrays
    threads: int | None = None  # the maximum thread count, or None for no limit

    @property
    def is_peer(self) -> bool:
        return self.library in PEERS

    @property
    def name(self) -> str:
        name = PEERS.get(self.library, self.library)
        return name if self.precision == "float32" else f"{name} {self.precision}"


@dataclass(frozen=True)
class Variant:
    """One configuration of a backend, bound to a case's input."""

    name: str
    threads: int | None  # None is the library's default
    call: Callable[[], Any]  # what is timed
    to_result: Callable[[Any], FlatResult]  # converts the call's return value to the common layout
    enter_context: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered before any call, and not timed


def get_installed_peers(precision: str = "float32", threads: int | None = None) -> list[Backend]:
    """The peers that are installed and have `precision`. OpenVINO has no dynamic int8 for an LSTM."""
    libraries = {"float32": list(PEERS), "int8": ["torch", "onnxruntime"]}.get(precision, [])
    return [Backend(library, precision, threads=threads) for library in libraries if find_spec(library)]

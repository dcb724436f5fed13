"""Finding cuDNN 9, and pooling its handles."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from pylstm import _cudnn
from pylstm.engines.gpu import installation
from pylstm.errors import DeviceError
from pylstm.support import cuda

CUDNN_VARIABLE = "PYLSTM_CUDNN"
_LIBRARY_NAME = "libcudnn.so.9"


class ObjectPool[T]:
    """Objects that serve one thread at a time. It grows to the peak number of concurrent users."""

    def __init__(self) -> None:
        self._idle: list[T] = []

    @contextmanager
    def borrow_object(self, create_object: Callable[[], T]) -> Iterator[T]:
        try:
            item = self._idle.pop()
        except IndexError:
            item = None
        item = create_object() if item is None else item
        try:
            yield item
        finally:
            self._idle.append(item)


@contextmanager
def borrow_handle(library: _cudnn.Library, index: int) -> Iterator[_cudnn.Handle]:
    """A handle for GPU `index`, set to the current stream. Its previous stream may no longer exist."""
    with _get_handle_pool(library, index).borrow_object(library.create_handle) as handle:
        handle.set_stream(cuda.get_cupy().cuda.get_current_stream().ptr)
        yield handle


@cache
def _get_handle_pool(library: _cudnn.Library, index: int) -> ObjectPool[_cudnn.Handle]:
    """All models share them: creating one is slow, and destroying one waits for the whole GPU."""
    return ObjectPool()


def load_library() -> _cudnn.Library:
    """The file that PYLSTM_CUDNN names, or else the cuDNN already loaded, NVIDIA's wheel, conda's or the system's."""
    return _find_library(os.environ.get(CUDNN_VARIABLE, ""))


def format_version(version: int) -> str:
    """91900 is "9.19.0"."""
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


@cache
def _find_library(explicit_path: str) -> _cudnn.Library:
    if explicit_path:
        try:
            return _cudnn.load(explicit_path)
        except _cudnn.CudnnError as error:
            raise DeviceError(
                f"{CUDNN_VARIABLE} must be the path of {_LIBRARY_NAME}, but that cannot be loaded: {error}"
            ) from None
    # A loaded copy comes first: cuDNN's parts find each other by name, so two versions in a process would mix.
    directories = [Path(entry, "nvidia", "cudnn", "lib") for entry in sys.path if entry] + [Path(sys.prefix, "lib")]
    files = [str(directory / _LIBRARY_NAME) for directory in directories if os.path.isfile(directory / _LIBRARY_NAME)]
    reasons = []
    for path, loaded_only in [(_LIBRARY_NAME, True), *((file, False) for file in files), (_LIBRARY_NAME, False)]:
        try:
            return _cudnn.load(path, loaded_only)
        except _cudnn.CudnnError as error:
            reasons.append(str(error))
    raise DeviceError(
        f"cuDNN 9 cannot be loaded ({'; '.join(reasons[1:])}). {installation.get_cudnn_advice()}; "
        f"or set {CUDNN_VARIABLE} to the path of {_LIBRARY_NAME}."
    )

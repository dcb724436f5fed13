"""The installed parts of CUDA, and installation advice that does not overwrite them."""

from __future__ import annotations

import ctypes
from importlib import metadata

from pylstm.support import cuda

_CUDA_MAJORS = 13, 12
CUDA_VERSIONS_PER_MAJOR = 1000  # CUDA 12.8 is 12080


def get_driver_version() -> int:
    """Return the newest CUDA version that the driver supports, or 0 with no driver, without initializing CUDA."""
    version = ctypes.c_int(0)
    try:
        cuda.load_driver().cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value


def get_cupy_advice() -> str:
    major = _find_installed_major("cupy-cuda{}x") or _choose_cuda_major()  # two builds of CuPy would conflict too
    cudnn = "" if _find_installed_major("nvidia-cudnn-cu{}") else f" nvidia-cudnn-cu{major}"
    return f"Install it with: pip install 'cupy-cuda{major}x[ctk]>=14'{cudnn}"


def get_cudnn_advice() -> str:
    if major := _find_installed_major("nvidia-cudnn-cu{}"):
        version = metadata.version(f"nvidia-cudnn-cu{major}")
        return f"nvidia-cudnn-cu{major} {version} is installed, but pylstm needs version 9 as the only cuDNN wheel"
    return f"Install it with: pip install nvidia-cudnn-cu{_choose_cuda_major()}"


def _choose_cuda_major() -> int:
    """Return the major version of the installed wheels, such as torch's, or else the newest that the driver supports.

    cuDNN's wheels for CUDA 12 and 13 install the same files, so adding one beside the other would replace it.
    """
    supported = 12 if 0 < get_driver_version() // CUDA_VERSIONS_PER_MAJOR < 13 else 13
    return _find_installed_major("nvidia-cudnn-cu{}") or _find_installed_major("cupy-cuda{}x") or supported


def _find_installed_major(pattern: str) -> int | None:
    """Return the CUDA major version for which the wheel named by `pattern` is installed, if there is one."""
    return next((major for major in _CUDA_MAJORS if any(metadata.distributions(name=pattern.format(major)))), None)

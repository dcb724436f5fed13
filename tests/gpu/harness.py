"""Two ways to make device="cuda" work in a test. In both, `pylstm.support.cuda.get_cupy()` is the array module.

Create models inside the block, and use them only there. PYLSTM_TEST_GPU=double redirects `use_real_gpu` to the
doubles, for a dry run of the tests that a GPU host runs.
"""

import os
from contextlib import contextmanager
from functools import cache

import pytest

from pylstm import DeviceError
from pylstm._cudnn import Algorithm
from pylstm.engines.gpu.availability import resolve_device_index
from pylstm.engines.gpu.cudnn import network
from pylstm.engines.gpu.kernels import nvrtc
from pylstm.engines.gpu.library import CUDNN_VARIABLE
from pylstm.engines.gpu.persistent.selection import ENGINE_VARIABLE
from pylstm.support import cuda
from tests import compare
from tests.gpu.double import cudnn, machine
from tests.gpu.double.driver import Driver

SMALL_H_TOLERANCE = 4e-5  # on an H200, the tests' results were off by up to 1.5e-5, and their gradients by 3.1e-5
IS_DRY_RUN = os.environ.get("PYLSTM_TEST_GPU") == "double"
_INITIAL_CUDNN_PATH = os.environ.get(CUDNN_VARIABLE)


@contextmanager
def use_doubles():
    """Run the real package on doubles of CuPy, cuDNN and the driver. Yield the `Machine`, which records their calls.

    Each persistent kernel is one more C++ compilation, so cuDNN is forced unless the environment names an engine.
    """
    with pytest.MonkeyPatch.context() as patch:
        driver = Driver()
        patch.setattr(cuda, "MODULE", "tests.gpu.double.cupy")
        patch.setattr(cuda, "load_driver", lambda: driver)
        patch.setattr(nvrtc, "get_cubin", lambda source, capability: source.encode())
        patch.setenv(CUDNN_VARIABLE, cudnn.get_path())
        patch.setenv(ENGINE_VARIABLE, os.environ.get(ENGINE_VARIABLE, "cudnn"))
        patch.setattr(machine, "current", machine.Machine())
        patch.setattr(machine.thread, "streams", {})
        yield machine.current
        assert not machine.current.faults


@contextmanager
def use_real_gpu():
    """Run on a real GPU, or skip the test."""
    assert (cuda.MODULE, os.environ.get(CUDNN_VARIABLE)) == ("cupy", _INITIAL_CUDNN_PATH), "a double is still installed"
    if IS_DRY_RUN:
        with use_doubles():
            yield
    elif get_skip_reason():
        pytest.skip(f"No GPU: {get_skip_reason()}")
    else:
        with _allow_small_h_error():
            yield


@contextmanager
def _allow_small_h_error():
    """Raise the float32 tolerance for the rest of the block once a call takes cuDNN's small-H algorithm."""
    get_algorithms = network.get_persistent_algorithms

    def record_algorithms(*arguments):
        if Algorithm.small_h in (algorithms := get_algorithms(*arguments)):
            patch.setattr(compare, "min_float32_tolerance", SMALL_H_TOLERANCE)
        return algorithms

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "get_persistent_algorithms", record_algorithms)
        yield


@cache
def get_skip_reason():
    """Return why no GPU is usable, or None if one is."""
    try:
        resolve_device_index(None)
    except DeviceError as error:
        return str(error).partition(". ")[0]
    return None

"""The CuPy double has only names that CuPy has, and the doubles detect incorrect use."""

import inspect
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from pylstm import DeviceError, _cudnn
from pylstm.engines.gpu import device as gpu_device
from pylstm.engines.gpu.kernels import launch
from pylstm.support import cuda
from tests import models
from tests.gpu.checks import find_real_cupy, load_on_gpu
from tests.gpu.double import cupy as cupy_double
from tests.gpu.double.machine import Fault
from tests.process import run_isolated


def get_public_members(owner):
    names = [name for name in dir(owner) if not name.startswith("_") and name not in dir(Exception)]
    return {name: getattr(owner, name) for name in names}


def get_parameter_names(function):
    try:
        results = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    names = [parameter.name for parameter in results if parameter.name != "self"]
    return None if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in results) else names


def find_differences(double, original, path):
    """Names that CuPy lacks, and parameters that it does not have in that place."""
    for name, member in get_public_members(double).items():
        if not hasattr(original, name):
            yield f"{path}.{name} does not exist"
        elif isinstance(member, ModuleType | SimpleNamespace | type):
            yield from find_differences(member, getattr(original, name), f"{path}.{name}")
        elif (
            callable(member)
            and (own := get_parameter_names(member))
            and (real := get_parameter_names(getattr(original, name)))
        ):
            if own[0] != real[0] or [name for name in real if name in own] != own:
                yield f"{path}.{name} takes {real}, not {own}"


def describe_views(array, as_strided):
    """Views of a (6, 4) array like those that the product takes: their shape, strides, place and contiguity."""
    grid = as_strided(array[1:], (2, 2, 2), (16, 32, 4))
    single = as_strided(array[:, :2], (1, 1, 2), (16, 0, 4))
    results = [
        grid,
        grid[::-1],
        grid.swapaxes(0, 1),
        single[::-1],
        array[:, 2:],
        array[2:3, 1:],
        array.reshape(3, 2, -1),
    ]
    results += [array.T, array[1], array.view("u4"), array[1, ...], array[None][:, :2]]
    return [
        (
            view.shape,
            [s for s, n in zip(view.strides, view.shape, strict=True) if n > 1],
            view.data.ptr - array.data.ptr,
            view.flags.c_contiguous,
        )
        for view in results
    ]


def compare_with_real_cupy(directory):
    """Without a GPU, CuPy can still be imported, and can make views of an address that it never reads."""
    sys.path.insert(0, directory)
    import cupy

    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, 96, None, device_id=0), 0)
    original = describe_views(cupy.ndarray((6, 4), "f4", memory), cupy.lib.stride_tricks.as_strided)
    assert describe_views(cupy_double.empty((6, 4), "f4"), cupy_double.lib.stride_tricks.as_strided) == original
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    runtime = cupy.cuda.runtime
    assert (runtime.streamLegacy, runtime.streamPerThread) == (cuda.LEGACY_STREAM, cuda.PER_THREAD_STREAM)
    elements = {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF"}
    assert gpu_device._DATA_TYPES == {name: getattr(runtime, f"CUDA_R_{code}") for name, code in elements.items()}
    attributes = runtime.cudaDevAttrMultiProcessorCount, runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin
    assert attributes == (launch._MULTIPROCESSOR_COUNT, launch._MAX_SHARED_BYTES)
    try:
        cublas = cupy.cuda.cublas
    except ImportError:  # it links to cuBLAS, which is too large to download for this
        del cupy_double.cuda.cublas
    else:
        arithmetic = cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_COMPUTE_64F, cublas.CUBLAS_COMPUTE_32F_FAST_TF32
        assert arithmetic == (gpu_device._COMPUTE_FLOAT32, gpu_device._COMPUTE_FLOAT64, gpu_device._COMPUTE_TF32)
    return list(find_differences(cupy_double, cupy, "cupy"))


def test_api_is_subset_of_cupy():
    assert run_isolated(compare_with_real_cupy, find_real_cupy()) == []


@pytest.mark.parametrize(
    "invalid_operation",
    [
        lambda cupy, a: np.asarray(a),
        lambda cupy, a: a + np.ones(3),
        lambda cupy, a: np.ones(3) * a,
        lambda cupy, a: a.__setitem__(..., np.ones(3)),
        lambda cupy, a: cupy.concatenate([a, np.ones(3)]),
        lambda cupy, a: a.set(np.ones(3, "f2")),
        lambda cupy, a: a.flags.writeable,
        lambda cupy, a: cupy.empty(3, ">f4"),
        lambda cupy, a: cupy.empty(3, np.longdouble),
        lambda cupy, a: cupy.from_dlpack(np.ones(3)),
    ],
)
def test_double_and_cupy_reject_same_operations(cupy, invalid_operation):
    with pytest.raises((TypeError, ValueError, AttributeError)):
        invalid_operation(cupy, cupy.zeros(3))


def test_double_detects_race(machine):
    with cupy_double.cuda.Stream(non_blocking=True) as stream:
        array = cupy_double.zeros(3)
    with pytest.raises(Fault, match="no order"):
        array.copy()
    machine.faults.clear()
    stream.synchronize()
    array.copy()
    del array
    assert "went back to one stream's pool" in str(machine.faults.pop())


def test_cudnn_double_detects_wrong_offsets(machine, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="2000"):
        patch.setattr(cupy_double.ndarray, "fill", lambda self, value: None)
        load_on_gpu(models.make_cell_k())(models.K_X)
    regions = _cudnn.Rnn.get_weight_blocks
    monkeypatch.setattr(
        _cudnn.Rnn,
        "get_weight_blocks",
        lambda *arguments: [(*r[:3], 4 * k, r[4]) for k, r in enumerate(regions(*arguments))],
    )
    with pytest.raises(DeviceError, match="2000"):
        load_on_gpu(models.make_cell_k())(models.K_X)

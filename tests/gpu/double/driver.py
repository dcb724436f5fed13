"""A double of the CUDA driver API. Its "cubin" is the kernel's source, which it compiles for emulator.cpp."""

import ctypes
import os
import threading
from dataclasses import dataclass
from functools import cache

import numpy as np

from pylstm.engines.gpu.kernels.source import read_source
from tests.gpu.double import machine, native

SANITIZER_VARIABLE = "PYLSTM_TEST_SANITIZE"  # a value for -fsanitize=, in a process that has preloaded its runtime
_INVALID_VALUE, _INVALID_CONTEXT, _COOPERATIVE_LAUNCH_TOO_LARGE = 1, 201, 720
_emulator_lock = threading.Lock()  # the emulator's state is global


@dataclass
class _Function:
    library: ctypes.CDLL
    device: int
    max_shared_bytes: int = 48 << 10
    allows_large_clusters: bool = False


@cache
def _compile_kernel(source):
    sanitizer = os.environ.get(SANITIZER_VARIABLE)
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "--param=asan-stack=0"] if sanitizer else []
    runtime = native.build_shared_library((native.DIRECTORY / "emulator.cpp").read_text(), "-O2")
    cluster_size = "kBlocks" if "#define EXCHANGE 1" in source else "1"
    source = source.replace(read_source("primitives.cuh"), '#include "emulator.h"')
    source += f'\nDEFINE_LAUNCHER({cluster_size})\nextern "C" int get_cluster_size() {{ return {cluster_size}; }}\n'
    options = "-Og", "-fno-gnu-unique", "-Wl,-Bsymbolic,--no-as-needed", runtime
    return ctypes.CDLL(native.build_shared_library(source, *flags, *options))


class Driver:
    """Each method takes ctypes arguments and returns a CUresult. A new thread has no context until it sets one."""

    def __init__(self):
        self._functions, self._thread = [None], threading.local()

    def cuInit(self, flags):
        return 0

    def cuDriverGetVersion(self, version):
        version._obj.value = machine.current.cuda_version

    def cuGetErrorName(self, status, name):
        name._obj.value = b"CUDA_ERROR"

    def cuDeviceGet(self, handle, index):
        handle._obj.value = index

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = 1 + device.value

    def cuCtxSetCurrent(self, context):
        assert context.value == 1 + machine.thread.device
        self._thread.has_context = True

    def cuDeviceGetAttribute(self, value, attribute, device):
        gpu = machine.current
        major, minor = divmod(int(gpu.capability), 10)
        value._obj.value = {16: gpu.multiprocessors, 75: major, 76: minor, 97: gpu.shared_bytes}[attribute]

    def cuStreamIsCapturing(self, stream, status):
        status._obj.value = machine.current.is_capturing

    def cuModuleLoadData(self, module, cubin):
        if not hasattr(self._thread, "has_context"):
            return _INVALID_CONTEXT
        machine.current.counts["compile"] += 1
        library = _compile_kernel(machine.current.edit_source(cubin.decode()))
        with _emulator_lock:
            module._obj.value = len(self._functions)
            self._functions.append(_Function(library, machine.thread.device))

    def cuModuleGetFunction(self, function, module, name):
        assert name == b"run_kernel"
        function._obj.value = module.value

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute == 8 and value > machine.current.shared_bytes:
            return _INVALID_VALUE
        setattr(self._functions[function.value], {8: "max_shared_bytes", 14: "allows_large_clusters"}[attribute], value)

    def cuLaunchKernel(self, *arguments):
        assert arguments[-1] is None
        return self._launch_kernel(*arguments[:-1], cooperative=False)

    def cuLaunchCooperativeKernel(self, *arguments):
        if arguments[1] * arguments[2] > machine.current.multiprocessors:
            return _COOPERATIVE_LAUNCH_TOO_LARGE
        return self._launch_kernel(*arguments, cooperative=True)

    def _launch_kernel(self, handle, *launch, cooperative):
        grid_x, grid_y, grid_z, threads, block_y, block_z, shared_bytes, stream, parameters = launch
        function = self._functions[handle.value]
        if not hasattr(self._thread, "has_context"):
            return _INVALID_CONTEXT
        assert function.device == machine.thread.device and grid_z == block_y == block_z == 1
        assert machine.Queue.by_address[stream.value or 0] is machine.get_queue()
        max_cluster_size = 1 if int(machine.current.capability) < 90 else 16 if function.allows_large_clusters else 8
        fits_block = shared_bytes <= function.max_shared_bytes and threads <= 1024
        fits_grid = grid_x > 0 and 0 < grid_y <= 65535 and function.library.get_cluster_size() <= max_cluster_size
        if not (fits_block and fits_grid) or machine.current.fails_launches:
            return _INVALID_VALUE
        machine.current.counts["launch"] += 1
        arguments = parameters._obj._objects  # the bytes that the pointer refers to
        assert len(arguments) == function.library.get_argument_bytes()
        # Any word of the struct that points into an allocation is a read of it, and a change of its bytes is a write.
        allocations = set(
            filter(None, map(machine.Memory.find_containing, np.frombuffer(arguments, np.uint64).tolist()))
        )
        with _emulator_lock:
            snapshots = [memory.bytes.copy() for memory in allocations]
            config = (ctypes.c_uint * 5)(grid_x, grid_y, threads, shared_bytes, cooperative)
            function.library.launch_kernel(config, arguments)
        for memory, snapshot in zip(allocations, snapshots, strict=True):
            memory.record_access(write=not np.array_equal(memory.bytes, snapshot))

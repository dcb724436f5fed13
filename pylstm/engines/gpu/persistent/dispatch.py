"""From the shape of a call to compiled and checked kernels, or to None if another implementation should run it."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from pylstm.engines.gpu.kernels.launch import Gpu, GpuProperties
from pylstm.engines.gpu.kernels.source import CellConfig
from pylstm.engines.gpu.persistent import selection
from pylstm.engines.gpu.persistent.backend import ArrayBackend
from pylstm.engines.gpu.persistent.layer import KernelLayer, PersistentLayer, StepLayer
from pylstm.engines.gpu.persistent.selection import CallShape
from pylstm.engines.gpu.persistent.self_check import check_layer
from pylstm.engines.gpu.persistent.tiling import Pass, Tiling, choose_tiling
from pylstm.errors import DeviceError
from pylstm.kind import Kind

_layers: dict[Hashable, KernelLayer | None] = {}  # by GPU and `KernelChoice`; None if the first use failed


class KernelChoice(NamedTuple):
    config: CellConfig
    forward: Tiling | None = None  # None for the step kernel
    backward: Tiling | None = None
    packed: bool = False


def prepare_layer(backend: ArrayBackend, shape: CallShape, forced_engine: str | None = None) -> KernelLayer | None:
    """Return the kernels for `shape`, or None if they cannot run it or are expected to be slower than cuDNN.

    The first use of a kernel compiles it, and compares a few steps with the portable engine. That synchronizes the
    stream, so during a graph capture an unused kernel gives None. `forced_engine` is from `get_forced_engine`.
    """
    gpu = backend.gpu
    choice = choose_kernels(gpu.properties, shape, forced_engine)
    if choice is None:
        return None
    try:
        return _layers[gpu, choice]
    except KeyError:
        if gpu.is_capturing(backend.get_stream()):
            return None
    return _layers.setdefault((gpu, choice), _create_checked_layer(backend, choice))


@lru_cache(maxsize=4096)
def choose_kernels(gpu: GpuProperties, shape: CallShape, forced_engine: str | None = None) -> KernelChoice | None:
    """Apply the selection rule, without compiling anything."""
    config = shape.config
    dtypes = ("float32",) if shape.training else ("float32", "float16")
    if forced_engine == "cudnn" or config.kind not in (Kind.LSTM, Kind.GRU) or config.dtype not in dtypes:
        return None
    if selection.prefers_step_kernel(shape):
        return KernelChoice(config)
    passes = (Pass.TRAINING, Pass.BACKWARD) if shape.training else (Pass.INFERENCE,)
    tilings = [choose_tiling(gpu, config, kernel_pass, shape.batch, shape.directions) for kernel_pass in passes]
    for tiling in tilings:
        if tiling is None or not (forced_engine or selection.prefers_persistent_kernel(gpu, shape, tiling)):
            return None
    return KernelChoice(config, tilings[0], tilings[1] if shape.training else None, shape.packed)


def create_layer(gpu: Gpu, choice: KernelChoice) -> KernelLayer:
    if choice.forward is None:
        return StepLayer(gpu, choice.config)
    return PersistentLayer(gpu, choice.forward, choice.backward, choice.packed)


def _create_checked_layer(backend: ArrayBackend, choice: KernelChoice) -> KernelLayer | None:
    try:
        layer = create_layer(backend.gpu, choice)
        check_layer(backend, layer, choice.forward.batch if choice.forward else 1, choice.packed)
    except DeviceError as error:
        description = f"{choice.config.kind.name} kernel for hidden_size={choice.config.hidden_size}"
        message = f"pylstm's {description} failed its first-use check, so another engine runs these calls. {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    return layer

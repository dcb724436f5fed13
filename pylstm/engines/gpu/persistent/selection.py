"""The fixed rule that assigns a call to pylstm's kernels or to cuDNN. Nothing is timed, so results are repeatable."""

from __future__ import annotations

import os
from typing import NamedTuple

from pylstm.engines.gpu.kernels.launch import GpuProperties
from pylstm.engines.gpu.kernels.source import CellConfig
from pylstm.engines.gpu.persistent.tiling import Exchange, Tiling
from pylstm.errors import InputError

ENGINE_VARIABLE = "PYLSTM_GPU_ENGINE"
_ENGINES = "cudnn", "persistent"
_MAX_WAVES, _MAX_WAVES_WITH_TF32, _MAX_WAVES_WITHOUT_CUDNN = 4, 2, 16
_MAX_STEP_MULTIPLICATIONS, _MAX_STEP_BATCH = 1 << 27, 1 << 16


class CallShape(NamedTuple):
    """What the choice of a kernel depends on."""

    config: CellConfig
    input_size: int  # the largest of the layers in the call
    directions: int
    batch: int
    single_step: bool = False  # x is (batch, input_size), one step of each sequence, and c is not traced
    training: bool = False
    packed: bool = False  # the rows come from `RowLayout.from_batch_sizes`
    allow_tf32: bool = False  # cuDNN would use TF32
    static_cudnn: bool = False  # cuDNN would use its static persistent algorithm
    has_cudnn: bool = True  # cuDNN can express the cell


def get_forced_engine() -> str | None:
    """Return "cudnn" or "persistent" if the environment forces that engine."""
    name = os.environ.get(ENGINE_VARIABLE) or None
    if name is not None and name not in _ENGINES:
        raise InputError(f"{ENGINE_VARIABLE} must be 'cudnn', 'persistent' or empty, but it is {name!r}.")
    return name


def prefers_step_kernel(shape: CallShape) -> bool:
    """The step kernel reads the weights once per few sequences, so cuBLAS is faster on large products."""
    config = shape.config
    weight_count = config.gate_count * config.hidden_size * (shape.input_size + config.hidden_size)
    is_small = max(shape.batch, 8) * weight_count <= _MAX_STEP_MULTIPLICATIONS and shape.batch <= _MAX_STEP_BATCH
    return shape.single_step and shape.directions == 1 and not shape.training and is_small


def prefers_persistent_kernel(gpu: GpuProperties, shape: CallShape, tiling: Tiling) -> bool:
    """Whether `tiling` is expected to be faster than the next implementation: cuDNN, or else the portable engine."""
    if tiling.exchange == Exchange.BLOCK:
        return True
    if shape.training:  # the backward kernel has not passed on hardware with more than one block
        return False
    wave_count = tiling.count_waves(gpu, shape.batch, shape.directions)
    if not shape.has_cudnn:
        return wave_count <= _MAX_WAVES_WITHOUT_CUDNN
    if tiling.tensor_cores:
        return wave_count <= _MAX_WAVES and (shape.config.hidden_size <= 512 or not shape.static_cudnn)
    uses_tensor_cores = shape.allow_tf32 or shape.config.dtype == "float16"
    return wave_count <= (_MAX_WAVES_WITH_TF32 if uses_tensor_cores else _MAX_WAVES)

"""Choosing between the persistent kernels and torch for a CUDA call, by the GPU engine's fixed rule."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import is_autocast_enabled, is_grad_enabled
from torch.cuda import current_device, set_device

from pylstm.engines.gpu.cudnn.algorithms import StackShape, uses_static_algorithm
from pylstm.engines.gpu.kernels.launch import GpuProperties
from pylstm.engines.gpu.persistent import CallShape, CellConfig, PersistentLayer, RowLayout, prepare_layer
from pylstm.engines.gpu.persistent.selection import get_forced_engine, prefers_step_kernel
from pylstm.torch.autograd import run_differentiable
from pylstm.torch.call import Architecture, BatchShape, Call, check_input, check_weights
from pylstm.torch.cuda.autocast import run_under_autocast
from pylstm.torch.cuda.backend import TorchBackend, get_backend
from pylstm.torch.cuda.passes import CudaPasses, run_inference
from pylstm.torch.private_api import is_cudnn_enabled, is_cudnn_rnn_tf32_allowed
from pylstm.torch.tensors import CUDA_PRECISIONS, SlowerCall, UnsupportedCall

_NO_FASTER_KERNEL = "no faster GPU kernel"


def run_cuda_call(call: Call) -> Any:
    index, previous_index = call.x.get_device(), current_device()
    if isinstance(backend := get_backend(index), str):
        raise UnsupportedCall(backend)
    try:
        if index != previous_index:
            set_device(index)
        if is_autocast_enabled(backend.device_type):
            return run_under_autocast(call, partial(_run_on_backend, backend=backend, is_autocast=True))
        return _run_on_backend(call, backend)
    finally:
        if index != previous_index:
            set_device(previous_index)


def _run_on_backend(call: Call, backend: TorchBackend, is_autocast: bool = False) -> Any:
    architecture, weight = check_weights(call), call.weights[0]
    if weight.device != backend.device:
        raise UnsupportedCall
    batch = check_input(call, architecture, weight.dtype, backend.device)
    is_training, is_packed = is_grad_enabled() and call.requires_grad(), batch.batch_sizes is not None
    if is_packed and backend.gpu.is_capturing(backend.get_stream()):
        raise UnsupportedCall("packed input in a CUDA graph")  # its table would have to be uploaded at each replay
    options = (
        is_training,
        is_packed,
        batch.step_count == 1,
        is_autocast,
        is_cudnn_rnn_tf32_allowed(),
        is_cudnn_enabled(),
    )
    shape = _get_call_shape(backend.gpu.properties, architecture, weight.dtype, batch.sequence_count, *options)
    if shape is None:
        raise SlowerCall(_NO_FASTER_KERNEL)
    if (layer := prepare_layer(backend, shape, get_forced_engine())) is None:
        raise UnsupportedCall(_NO_FASTER_KERNEL)
    if is_packed:
        rows = _upload_packed_layout(backend, backend.get_stream(), batch)
    else:
        rows = RowLayout.from_dense(batch.step_count, batch.sequence_count, True)
    if is_training:
        assert isinstance(layer, PersistentLayer)
        passes = [CudaPasses(backend, layer)] * architecture.layer_count
        return run_differentiable(call, architecture, batch, rows, passes)
    return run_inference(call, architecture, backend, layer, rows)


@lru_cache(maxsize=1024)
def _get_call_shape(
    gpu: GpuProperties,
    sizes: Architecture,
    dtype: torch.dtype,
    batch_size: int,
    is_training: bool,
    is_packed: bool,
    is_single_step: bool,
    is_autocast: bool,
    allow_tf32: bool,
    has_cudnn: bool,
) -> CallShape | None:
    """None for a projection, and for a single step that only a persistent kernel could run: it would load R in vain."""
    H, D, precision = sizes.hidden_size, sizes.direction_count, CUDA_PRECISIONS[dtype]
    stack = StackShape(sizes.kind, sizes.input_size, H, sizes.output_size, sizes.layer_count, D)
    shape = CallShape(
        CellConfig(sizes.kind, H, precision),
        max(sizes.input_size, D * H if sizes.layer_count > 1 else 0),
        D,
        batch_size,
        single_step=is_single_step,
        training=is_training,
        packed=is_packed,
        allow_tf32=allow_tf32 or is_autocast,  # either way, cuDNN would use tensor cores
        static_cudnn=not is_packed and uses_static_algorithm(stack, batch_size, precision, gpu),
        has_cudnn=has_cudnn,
    )
    return None if sizes.output_size != H or (is_single_step and not prefers_step_kernel(shape)) else shape


@lru_cache(maxsize=4)
def _upload_packed_layout(backend: TorchBackend, stream: int, batch: BatchShape) -> RowLayout:
    """Only the stream that uploaded a table reuses it, so no other needs to wait for it or to record its use."""
    assert batch.batch_sizes is not None
    return RowLayout.from_batch_sizes(backend, np.frombuffer(batch.batch_sizes, np.int64))

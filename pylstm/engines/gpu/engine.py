"""The GPU engine: pylstm's persistent kernels, cuDNN and the portable engine, in that order of preference."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pylstm.cell import Cell, Layer, get_cells
from pylstm.engines.base import DifferentiableLayer, Engine, Group
from pylstm.engines.gpu.availability import get_bfloat16_dtype, resolve_device_index
from pylstm.engines.gpu.cudnn.obstacles import cudnn_obstacle
from pylstm.engines.gpu.device import GpuDevice
from pylstm.engines.gpu.dispatch import DispatchingLayer, GpuSettings, get_common_config
from pylstm.engines.gpu.group import GpuGroup
from pylstm.engines.gpu.persistent.selection import get_forced_engine
from pylstm.engines.portable import PortableEngine
from pylstm.errors import InputError

_FLOAT16_MAX = int(np.finfo(np.float16).max)


class GpuEngine(Engine):
    """`index` is the GPU's device index, or None for the current device."""

    device: GpuDevice
    kinds, options = PortableEngine.kinds, PortableEngine.options

    def __init__(self, index: int | None, precision: str) -> None:
        forced_engine = get_forced_engine()
        self.device = GpuDevice(resolve_device_index(index), tf32=precision == "tf32")
        dtype_name = precision.replace("tf", "float")
        self.dtype = get_bfloat16_dtype(self.device.index) if precision == "bfloat16" else np.dtype(dtype_name)
        self._settings = GpuSettings(self.device, self.dtype, forced_engine)

    def can_fuse_layers(self, lower: Layer, upper: Layer) -> bool:
        return _fit_one_cudnn_call([lower, upper])

    def pack_layers(self, layers: Sequence[Layer], trace: bool) -> Group:
        if self.dtype == np.float16:
            _check_float16_range(get_cells(layers))
        paired = get_common_config(layers, self.dtype) is not None or (not trace and _fit_one_cudnn_call(layers))
        return GpuGroup(layers, self._settings, trace, paired)

    def create_differentiable_layer(self, layer: Layer) -> DifferentiableLayer:
        return DispatchingLayer(layer, self._settings)


def _fit_one_cudnn_call(layers: Sequence[Layer]) -> bool:
    return cudnn_obstacle(layers) is None and len({cell.R.shape for cell in get_cells(layers)}) == 1


def _check_float16_range(cells: list[Cell]) -> None:
    """A weight that overflowed to infinity would turn every zero input into NaN."""
    for cell in cells:
        for name, tensor in {**cell.tensors, "bias": cell.compute_total_bias()}.items():
            magnitudes = np.abs(tensor.astype(np.float64))
            max_magnitude = magnitudes.max(where=np.isfinite(magnitudes), initial=0)
            if max_magnitude > _FLOAT16_MAX:
                raise InputError(
                    f"precision is 'float16', whose maximum is {_FLOAT16_MAX}, but the model's {name} reaches "
                    f"{max_magnitude:.6g}. Use 'bfloat16' or 'float32'."
                )

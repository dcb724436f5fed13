"""Checks on tensors, and NumPy views of them. `Tensor.numpy` is avoided, because it forbids any later resize."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from pylstm.torch.private_api import is_any_autocast_enabled, to_writable_dlpack

CPU_PRECISIONS = {torch.float32: "float32", torch.float64: "float64"}
CUDA_PRECISIONS = {torch.float32: "float32", torch.float16: "float16"}
PLAIN_TYPES = (Tensor, Parameter)  # a subclass may override any operator


class UnsupportedCall(Exception):
    """torch must run the call. The argument is the reason that `Report.calls` shows."""

    def __init__(self, reason: str = "unusual arguments") -> None:
        self.reason = reason


class SlowerCall(UnsupportedCall):
    """An `UnsupportedCall` whose reason also holds for the module's later calls with the same `get_signature`."""


def get_signature(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.is_cpu, is_grad_enabled(), is_any_autocast_enabled()


def find_unsupported_weight(weights: Iterable[Any]) -> str | None:
    """The reason why pylstm cannot read one of the weights, or None."""
    for weight in weights:
        if type(weight) not in PLAIN_TYPES or weight.layout is not torch.strided or weight.is_neg():
            return f"a weight is not a plain dense tensor ({type(weight).__name__})"
        if not (weight.is_cpu or weight.is_cuda):
            return f"its weights are on {weight.device}"
        if weight.dtype not in (CPU_PRECISIONS if weight.is_cpu else CUDA_PRECISIONS):
            return f"its weights are {weight.dtype}"
        if not weight.data_ptr():
            return "a weight has no storage"
    return None


def check_dense(tensor: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Raise `UnsupportedCall` unless the tensor is plain and not empty, with this dtype and on this device."""
    try:
        is_plain = type(tensor) in PLAIN_TYPES and not (tensor.is_neg() or tensor.is_nested)
        if is_plain and tensor.dtype is dtype and tensor.device == device and tensor.data_ptr() and tensor.numel():
            return
    except RuntimeError:  # sparse, mkldnn and batched tensors have no address
        pass
    raise UnsupportedCall


class _DlpackExporter:
    """The DLPack protocol without the checks of `Tensor.__dlpack__`, which take longer than a small step."""

    __slots__ = ("tensor",)
    tensor: Tensor

    def __dlpack__(self, **options: Any) -> Any:
        return to_writable_dlpack(self.tensor)


def view_as_array(tensor: Any, dtype: torch.dtype) -> np.ndarray:
    """The tensor's memory. Raises `UnsupportedCall` unless it is a plain CPU tensor of `dtype`."""
    if type(tensor) in PLAIN_TYPES and tensor.dtype is dtype and tensor.is_cpu and not tensor.is_neg():
        try:
            exporter = _DlpackExporter()
            exporter.tensor = tensor
            return np.from_dlpack(exporter)  # type: ignore[arg-type]
        except (RuntimeError, BufferError):  # sparse, nested, mkldnn or batched
            pass
    raise UnsupportedCall

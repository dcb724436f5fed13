"""Copies of a module's weights, from which it is packed, and against which later calls detect a change."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from operator import is_
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from pylstm.torch.call import WRONG_SHAPES, Architecture, Call, check_weights, get_architecture
from pylstm.torch.private_api import get_version, is_unmodified, register_load_hook
from pylstm.torch.tensors import CPU_PRECISIONS, PLAIN_TYPES, UnsupportedCall

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t]


class Snapshot(Protocol):
    architecture: Architecture
    dtype: torch.dtype  # of the module's input and results
    precision: str  # in which it runs by default

    def get_arrays(self) -> list[np.ndarray]:
        """The weights, in torch's order."""

    def matches_weights(self, weights: Sequence[Any]) -> bool:
        """Whether a call with these weights computes the same."""


def take_snapshot(call: Call, frozen: bool) -> Snapshot:
    if call.quantized_module:
        return QuantizedSnapshot(call)
    return FrozenSnapshot(call) if frozen else FloatSnapshot(call)


class FloatSnapshot:
    """Compares every byte of every weight. A version counter misses writes through `.data` or NumPy."""

    def __init__(self, call: Call) -> None:
        self.architecture = check_weights(call)
        if not call.weights[0].is_cpu:
            raise UnsupportedCall
        self._copies = [_ByteCopy(weight) for weight in call.weights]
        self.dtype = call.weights[0].dtype
        self.precision = CPU_PRECISIONS[self.dtype]

    def get_arrays(self) -> list[np.ndarray]:
        return [copy.array for copy in self._copies]

    def matches_weights(self, weights: Sequence[Any]) -> bool:
        return len(weights) == len(self._copies) and all(map(_ByteCopy.matches_tensor, self._copies, weights))


class FrozenSnapshot(FloatSnapshot):
    """Compares the bytes only after an update, or if a tensor's identity, version or address has changed."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._record_fingerprints(call.weights)

    def matches_weights(self, weights: Sequence[Any]) -> bool:
        if not self._interval.has_ended and is_unmodified(weights, self._fingerprints):
            return True
        if is_equal := super().matches_weights(weights):
            self._record_fingerprints(weights)
        return is_equal

    def _record_fingerprints(self, weights: Sequence[Tensor]) -> None:
        # Keeping the storage prevents the reuse of its address.
        self._fingerprints = [
            (weight, get_version(weight), weight.data_ptr(), weight.untyped_storage()) for weight in weights
        ]
        self._interval = _get_update_tracker().get_interval()


@dataclass
class _UpdateInterval:
    has_ended: bool = False


class _UpdateTracker:
    """Detects optimizer steps and `load_state_dict`, which need not change a version counter.

    Fused optimizers and those that write to `.data` leave it unchanged, and an inference tensor has none.
    """

    def __init__(self) -> None:
        self._interval = _UpdateInterval()
        register_optimizer_step_post_hook(self._end_interval)
        register_load_hook(self._end_interval)

    def _end_interval(self, *arguments: Any) -> None:
        self._interval.has_ended = True  # a counter here would make torch.compile recompile at every step

    def get_interval(self) -> _UpdateInterval:
        if self._interval.has_ended:
            self._interval = _UpdateInterval()
        return self._interval


_get_update_tracker = cache(_UpdateTracker)


class QuantizedSnapshot:
    """torch keeps quantized matrices in immutable objects, so their identity shows any change.

    Those objects refer to ordinary tensors for the biases, which are compared in full.
    """

    dtype = torch.float32

    def __init__(self, call: Call) -> None:
        _, layer_count, bidirectional = call.structure
        if not call.is_cell and len(call.weights) != layer_count * (1 + bool(bidirectional)):
            raise UnsupportedCall(WRONG_SHAPES)
        matrices = list(call.quantized_module.get_weight().values())
        biases = [bias for bias in call.quantized_module.get_bias().values() if bias is not None]
        self._packed_objects, self._biases = list(call.weights), biases
        self._copies = [_ByteCopy(bias) for bias in biases]
        self._tensors = [t for k in range(0, len(matrices), 2) for t in (*matrices[k : k + 2], *biases[k : k + 2])]
        shapes = tuple(tensor.shape for tensor in self._tensors)
        self.architecture = get_architecture(call.kind, (bool(biases), layer_count, bidirectional), shapes)
        self.precision = "int8" if all(matrix.is_quantized for matrix in matrices) else "float32"

    def get_arrays(self) -> list[np.ndarray]:
        return [tensor.detach().dequantize().clone().numpy() for tensor in self._tensors]

    def matches_weights(self, weights: Sequence[Any]) -> bool:
        return (
            len(weights) == len(self._packed_objects)
            and all(map(is_, weights, self._packed_objects))
            and all(map(_ByteCopy.matches_tensor, self._copies, self._biases))
        )


class _ByteCopy:
    """A copy of the bytes that a tensor spans."""

    def __init__(self, tensor: Tensor) -> None:
        self._metadata = tensor.shape, tensor.stride(), tensor.dtype
        item_size = tensor.element_size()
        last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self._bytes = bytes((ctypes.c_char * ((last_offset + 1) * item_size)).from_address(tensor.data_ptr()))
        self._size = ctypes.c_size_t(len(self._bytes))
        strides = [stride * item_size for stride in tensor.stride()]
        self.array: np.ndarray = np.ndarray(tensor.shape, CPU_PRECISIONS[tensor.dtype], self._bytes, strides=strides)

    def matches_tensor(self, tensor: Any) -> bool:
        return (
            type(tensor) in PLAIN_TYPES
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and not tensor.is_neg()
            and (tensor.shape, tensor.stride(), tensor.dtype) == self._metadata
            and (address := tensor.data_ptr()) != 0
            and not _memcmp(address, self._bytes, self._size)
        )

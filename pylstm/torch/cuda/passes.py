"""A checked call on the persistent kernels. They read torch's weights in place, so nothing is packed or cached."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pylstm.engines.gpu.persistent import CellWeights, KernelLayer, PersistentLayer, RowLayout, StatePair
from pylstm.engines.gpu.persistent.layer import R_ALIGNMENT, Tape
from pylstm.torch.autograd import LayerCall
from pylstm.torch.call import Architecture, Call
from pylstm.torch.cuda.backend import TorchBackend
from pylstm.torch.tensors import check_dense


def run_inference(
    call: Call, architecture: Architecture, backend: TorchBackend, layer: KernelLayer, rows: RowLayout
) -> Any:
    """The operator's result. Unlike training, it reads and writes the state of all layers in place."""
    x, count, size = call.x, architecture.direction_count, architecture.hidden_size
    x = (x.transpose(0, 1) if call.batch_first else x).contiguous()
    state_shape = (rows.batch, size) if call.is_cell else (architecture.layer_count * count, rows.batch, size)
    initial = None if call.state is None else _make_contiguous(call.get_state_parts())
    final = [x.new_empty(*state_shape) for _ in architecture.state_sizes]
    if call.is_cell:
        layer.forward(backend, _group_weights(call.weights, 1), x, rows, StatePair(initial, final), None)
        return tuple(final) if len(final) > 1 else final[0]
    for index, weights in enumerate(architecture.split_by_layer(call.weights)):
        if index and call.dropout:
            x = torch.dropout(x, call.dropout, True)
        y, state = x.new_empty(*x.shape[:-1], count * size), StatePair(initial, final, index * count)
        layer.forward(backend, _group_weights(weights, count), x.flatten(0, -2), rows, state, y)
        x = y
    return x.transpose(0, 1) if call.batch_first else x, *final


class CudaPasses:
    """Implements `LayerPasses`."""

    def __init__(self, backend: TorchBackend, layer: PersistentLayer) -> None:
        self._backend, self._layer = backend, layer

    def forward(
        self, call: LayerCall, x: Tensor, state: Sequence[Any], weights: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        count, size = call.architecture.direction_count, call.architecture.hidden_size
        y, final = x.new_empty(*x.shape[:-1], count * size), [x.new_empty(*call.state_axes, size) for _ in state]
        cells = _group_weights(weights, count)
        tape = self._layer.forward(self._backend, cells, x.flatten(0, -2), call.layout, StatePair(state, final), y)
        assert tape is not None
        return (y, *final), tape

    def backward(
        self,
        call: LayerCall,
        x: Tensor,
        weights: Sequence[Tensor],
        tape: Sequence[Tensor],
        dy: Tensor | None,
        dstate: Sequence[Any],
        is_needed: Sequence[bool],
    ) -> list[Tensor | None]:
        for gradient in (dy, *dstate):
            if gradient is not None:
                check_dense(gradient, x.dtype, x.device)
        count, size = call.architecture.direction_count, call.architecture.hidden_size
        dinitial = [x.new_empty(*call.state_axes, size) for _ in dstate]
        dx, *dweights = (
            tensor.new_empty(*tensor.shape) if needed else None
            for tensor, needed in zip((x, *weights), (is_needed[0], *is_needed[1 + len(dstate) :]), strict=True)
        )
        self._layer.backward(
            self._backend,
            _group_weights(weights, count),
            x.flatten(0, -2),
            call.layout,
            Tape(*_make_contiguous(tape)),
            None if dy is None else dy.contiguous(),
            StatePair(_make_contiguous(dstate), dinitial),
            None if dx is None else dx.flatten(0, -2),
            [CellWeights(*cell) for cell in _split_by_direction(dweights, count)],
        )
        return [dx, *(part if is_needed[1 + index] else None for index, part in enumerate(dinitial)), *dweights]


def _group_weights(weights: Sequence[Tensor], direction_count: int) -> list[CellWeights]:
    return [
        CellWeights(W, R.clone() if R.data_ptr() % R_ALIGNMENT else R, *biases)
        for W, R, *biases in _split_by_direction(_make_contiguous(weights), direction_count)
    ]


def _split_by_direction(weights: list[Any], direction_count: int) -> list[list[Any]]:
    return [weights] if direction_count == 1 else [weights[: len(weights) // 2], weights[len(weights) // 2 :]]


def _make_contiguous(tensors: Sequence[Any]) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]

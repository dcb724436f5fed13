"""The CPU engine's `DifferentiableLayer`, on tensors. It reads the weights in place in each pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy, get_num_threads

from pylstm.engines import create_engine
from pylstm.engines.base import DIFFERENTIABLE_FIELDS
from pylstm.torch.autograd import LayerCall
from pylstm.torch.call import Architecture
from pylstm.torch.cpu.threads import run_on_torch_threads
from pylstm.torch.tensors import view_as_array


@lru_cache(maxsize=256)
def get_cpu_passes(architecture: Architecture, precision: str, thread_count: int) -> list[CpuPasses]:
    """One for each layer. They hold no weights, so all modules of an architecture share them."""
    first, *others = (
        CpuPasses(architecture, index, precision, thread_count) for index in range(min(architecture.layer_count, 2))
    )
    return [first, *others * (architecture.layer_count - 1)]


class CpuPasses:
    """Implements `LayerPasses`."""

    def __init__(self, architecture: Architecture, layer_index: int, precision: str, thread_count: int) -> None:
        shapes, directions = architecture.get_cell_shapes(layer_index), range(architecture.direction_count)
        layer = architecture.create_layer(
            [np.zeros(shape, np.float32) for _ in directions for shape in shapes.values()]
        )
        self._engine = create_engine("cpu", precision, thread_count)
        self._layer = self._engine.create_differentiable_layer(layer)
        self._weight_indices = [  # for each direction and field, its index among the layer's weights, or -1
            [
                direction * len(shapes) + [*shapes].index(name) if name in shapes else -1
                for name in DIFFERENTIABLE_FIELDS
            ]
            for direction in directions
        ]

    def forward(
        self, call: LayerCall, x: Tensor, state: Sequence[Any], weights: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        rows, architecture = _to_rows(_to_contiguous_array(x)), call.architecture
        y = self._engine.allocate_output((*x.shape[:-1], architecture.direction_count * architecture.output_size))
        final_state, engine_state = _copy_state(call, state, rows.dtype)
        arguments = self._group_by_cell([*map(_to_contiguous_array, weights)]), rows, call.layout, engine_state
        tape = run_on_torch_threads(get_num_threads(), self._layer.forward, *arguments, _to_rows(y))
        return [from_numpy(array) for array in (y, *final_state)], [from_numpy(tape)]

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
        rows, first_weight = _to_rows(_to_contiguous_array(x)), 1 + len(dstate)
        dy_rows = None if dy is None else _to_rows(_to_contiguous_array(dy.contiguous()))
        dinitial, engine_dstate = _copy_state(call, dstate, rows.dtype)
        # torch allocates the gradients, so that they can be resized.
        dx, *dweights = (
            torch.empty_like(tensor, memory_format=torch.contiguous_format) if needed else None
            for tensor, needed in zip((x, *weights), (is_needed[0], *is_needed[first_weight:]), strict=True)
        )
        run_on_torch_threads(
            get_num_threads(),
            self._layer.backward,
            self._group_by_cell([*map(_to_contiguous_array, weights)]),
            rows,
            call.layout,
            _to_contiguous_array(tape[0]),
            dy_rows,
            engine_dstate,
            None if dx is None else _to_rows(view_as_array(dx, x.dtype)),
            self._group_by_cell([None if each is None else view_as_array(each, x.dtype) for each in dweights]),
        )
        dparts = [from_numpy(part).clone() if is_needed[1 + index] else None for index, part in enumerate(dinitial)]
        return [dx, *dparts, *dweights]

    def _group_by_cell(self, arrays: list[Any]) -> list[list[np.ndarray | None]]:
        """From torch's flat list of weights to the engine's, which has an entry for every field."""
        arrays.append(None)
        return [[arrays[index] for index in indices] for indices in self._weight_indices]


def _copy_state(call: LayerCall, parts: Sequence[Any], dtype: np.dtype) -> tuple[list[np.ndarray], tuple[Any, ...]]:
    """Copies of a state or of its gradient for a pass to update, and views of them in the engine's shape."""
    copies = [
        np.zeros((*call.state_axes, size), dtype)
        if part is None
        else view_as_array(part, part.dtype).astype(dtype, "C")
        for part, size in zip(parts, call.architecture.state_sizes, strict=True)
    ]
    return copies, tuple([part.reshape(-1, call.batch.sequence_count, part.shape[-1]) for part in copies])


def _to_contiguous_array(tensor: Tensor) -> np.ndarray:
    array = view_as_array(tensor, tensor.dtype)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def _to_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])

"""A recurrent layer of a model. It runs on pylstm's engines, with Keras's output at masked steps.

The engines skip a masked step and output zero there. Keras, unless configured to output zero, repeats the output of
the previously processed step, and outputs zero until there is one.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pylstm.cell import Layer, get_cells
from pylstm.models.operations.base import (
    Context,
    Kernel,
    LengthAwareOperation,
    Shape,
    get_valid_steps,
    require_sequence,
    unify_shapes,
)
from pylstm.runtime.driver import merge_directions
from pylstm.support.arrays import Array, to_host

if TYPE_CHECKING:
    from pylstm.models.backend import Backend


@dataclass(frozen=True, eq=False)
class Recurrence(LengthAwareOperation):
    """The inputs are x, then a (B, T) mask if `is_masked`, then the state tensors if `takes_state`.

    The outputs are y, then the state tensors if `returns_state`. Those are (B, H): h and c of each cell in turn.
    """

    layers: tuple[Layer, ...]
    returns_sequences: bool  # y has every step, and not only the last one processed
    is_masked: bool = False
    zeroes_masked_steps: bool = False
    is_stateful: bool = False  # Keras keeps its state from one call to the next
    takes_state: bool = False
    returns_state: bool = False
    state_index: int | None = None  # its entry in `Context.state`, if the caller carries its state

    def bind(self, backend: Backend) -> Kernel:
        xp, to_device, dtype, top = backend.xp, backend.device.to_device, backend.dtype, self.layers[-1]
        # Unless the engine's y is the output as it is, the directions are flipped and merged here.
        is_direct = self.returns_sequences and not self.is_masked
        stack = backend.pack_recurrent(self.layers if is_direct else (*self.layers[:-1], Layer(top.cells)))
        needs_cast = stack.dtype != dtype

        def run(context: Context, x: Array, *inputs: Array) -> Any:
            lengths = self.get_lengths(context) if context.lengths else None
            mask = _combine_mask(inputs[0], lengths) if self.is_masked else None
            if self.takes_state:
                initial_state = self._pack_state(xp, inputs[self.is_masked :])
            else:
                initial_state = None if self.state_index is None else context.state[self.state_index]  # type: ignore[index]
            if self.returns_sequences:
                y, state = stack(x, initial_state, lengths=lengths, mask=mask)
                y = y if mask is None else self._fill_masked_steps(backend, y, mask, lengths, initial_state)
            else:
                state = stack.final(x, initial_state, lengths=lengths, mask=mask)
                y = self._get_last_output(xp, state, mask, lengths)
            if self.state_index is not None:
                context.state[self.state_index] = state  # type: ignore[index]
            if not self.returns_state:
                return to_device(y, dtype) if needs_cast else y
            outputs = [y, *self._unpack_state(state)]
            return [to_device(output, dtype) for output in outputs] if needs_cast else outputs

        return run

    @property
    def returns_view(self) -> bool:  # type: ignore[override]
        """The last output and the state tensors are views of the final state."""
        return self.returns_state or (self.state_index is not None and not self.returns_sequences)

    @cached_property
    def state_shapes(self) -> list[Shape]:
        return [(size,) for cell in get_cells(self.layers) for size in cell.state_sizes]

    def infer_shapes(self, *shapes: Shape) -> list[Shape]:
        x, *others = shapes
        require_sequence(x, self.layers[0].input_size)
        for shape, expected in zip(
            others, [x[:1]] * self.is_masked + self.state_shapes * self.takes_state, strict=True
        ):
            unify_shapes(shape, expected)
        return [(*x[: self.returns_sequences], self.layers[-1].output_size), *self.state_shapes * self.returns_state]

    def mixes_steps(self, *shapes: Shape) -> bool:
        return any(cell.reverse for cell in get_cells(self.layers))

    def keeps_steps(self, output_index: int) -> bool:
        return self.returns_sequences and output_index == 0

    def count_temporary_elements(self, *shapes: Shape) -> int:
        return max(shapes[0][0], 1) * max(layer.output_size for layer in self.layers)

    @cached_property
    def _has_cell_state(self) -> bool:
        return len(self.layers[0].kind.state_names) > 1

    def _pack_state(self, xp: Any, tensors: tuple[Array, ...]) -> Any:
        """Convert state tensors to the engine's state: (h, c) or h, each indexed by cell."""
        if self._has_cell_state:
            return _stack_cells(xp, tensors[::2]), _stack_cells(xp, tensors[1::2])
        return _stack_cells(xp, tensors)

    def _unpack_state(self, state: Any) -> list[Array]:
        groups = state if self._has_cell_state else (state,)
        return [group[index] for index in range(len(groups[0])) for group in groups]

    def _get_last_output(self, xp: Any, state: Any, mask: np.ndarray | None, lengths: np.ndarray | None) -> Array:
        top, h = self.layers[-1], state[0] if self._has_cell_state else state
        if top.bidirectional:
            y = _merge_outputs(xp, [h[-2], h[-1]], top.merge)
        else:
            y = h[-1]
        if mask is None or not mask.size or not (self.zeroes_masked_steps or self.is_stateful or self.takes_state):
            return y
        last_step = 0 if top.cells[0].reverse else -1 if lengths is None else lengths - 1
        has_output = mask[np.arange(len(mask)), last_step] if self.zeroes_masked_steps else mask.any(axis=1)
        return xp.where(xp.asarray(has_output)[:, None], y, 0)

    def _fill_masked_steps(
        self, backend: Backend, y: Array, mask: np.ndarray, lengths: np.ndarray | None, initial_state: Any
    ) -> Array:
        xp, top, (B, T) = backend.xp, self.layers[-1], mask.shape
        rows, width = np.arange(B)[:, None], top.cells[0].output_size
        outputs = [y[..., :width], y[..., width:]][: len(top.cells)]
        if not self.zeroes_masked_steps:
            pairs = zip(outputs, top.cells, strict=True)
            outputs = [output[rows, _get_repeated_steps(mask, cell.reverse)] for output, cell in pairs]
            if initial_state is not None and not (self.is_stateful or self.takes_state):
                # As in one long call, leading masked steps repeat the last output of the previous call.
                h = initial_state[0] if self._has_cell_state else initial_state
                previous = backend.device.to_device(h[-1], y.dtype)[:, None]
                outputs = [xp.where(xp.asarray(mask.cumsum(axis=1)[..., None] > 0), outputs[0], previous)]
        if top.flip_output:
            return outputs[0][rows, (T if lengths is None else lengths[:, None]) - 1 - np.arange(T)]
        return _merge_outputs(xp, outputs, top.merge) if top.bidirectional else outputs[0]


def _stack_cells(xp: Any, tensors: tuple[Array, ...]) -> Any:
    if len(tensors) == 1:
        return tensors[0][None]
    return xp.stack(tensors) if len({tensor.shape for tensor in tensors}) == 1 else list(tensors)


def _combine_mask(mask: Array, lengths: np.ndarray | None) -> np.ndarray:
    mask = to_host(mask, "mask")
    return mask if lengths is None else mask & get_valid_steps(lengths, mask.shape[1])


def _merge_outputs(xp: Any, directions: list[Array], merge: str) -> Array:
    y = xp.concatenate(directions, axis=-1)
    return y if merge == "concat" else merge_directions(y, merge)


def _get_repeated_steps(mask: np.ndarray, reverse: bool) -> np.ndarray:
    """For each step, return the latest unmasked step. Before any, that is the first step, whose output is zero."""
    if reverse:
        return mask.shape[1] - 1 - _get_repeated_steps(mask[:, ::-1], False)[:, ::-1]
    return np.maximum.accumulate(mask * np.arange(mask.shape[1]), axis=1)

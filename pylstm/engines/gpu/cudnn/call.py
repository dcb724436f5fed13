"""One cuDNN call: its workspace, and the copies between strided arrays and the contiguous buffers that it takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from pylstm import _cudnn
from pylstm.engines.base import LayerWeights, State
from pylstm.engines.gpu.cudnn.algorithms import Phase, StackShape
from pylstm.engines.gpu.cudnn.weight_space import WeightLayout, WeightSpaces, get_buffer
from pylstm.errors import DeviceError
from pylstm.support import cuda
from pylstm.support.arrays import Array

MAX_WORKSPACE_BYTES = 1 << 29  # beyond what cuDNN needs for one step of one sequence
_ALIGNMENT = 16  # bytes. cuDNN's vector loads may need it.
_SMALLEST_BATCH = np.ones(1, np.int32)


class WorkspaceLimitError(DeviceError):
    """The batch needs too much memory for one call. No output has changed: rerun it in `chunk_count` calls."""

    def __init__(self, message: str, chunk_count: int = 2) -> None:
        super().__init__(message)
        self.chunk_count = chunk_count

    @classmethod
    @contextmanager
    def wrap_memory_errors(cls) -> Iterator[None]:
        """For a block that changes no state. CuPy's pool fails only after freeing its idle blocks."""
        try:
            yield
        except MemoryError as error:
            raise cls(f"CuPy reports: {error}") from None


class Operands(NamedTuple):
    """Views with any strides."""

    x: Array  # (..., I)
    y: Array | None  # (..., D * P), or None to skip it
    state: State  # each part is (L * D, B, width). Empty for zeros.


class Recording(NamedTuple):
    """What a forward call in training mode saves for the backward calls, apart from x."""

    weights: WeightSpaces
    lengths: np.ndarray
    initial_state: State
    y: Array  # batch rows
    reserve: Array


class CudnnCall:
    """One set of descriptors, for one thread at a time."""

    def __init__(self, rnn: _cudnn.Rnn, layout: _cudnn.Layout, weight_layout: WeightLayout, shape: StackShape) -> None:
        self._rnn, self._layout, self.weight_layout, self._shape = rnn, layout, weight_layout, shape
        self._xp = cuda.get_cupy()
        self._state_sizes = (shape.output_size, shape.hidden_size)[: len(shape.kind.state_names)]
        self._batch_key: tuple[bytes, bool] | None = None  # the lengths that the descriptors hold, and the mode
        self._workspace_bytes = self._reserve_bytes = 0  # for that batch

    def run_inference(
        self, handle: _cudnn.Handle, weights: WeightSpaces, operands: Operands, lengths: np.ndarray
    ) -> State:
        """Write y, and return the final state."""
        workspace = self._allocate_workspace(handle, lengths, Phase.INFERENCE)
        x, *state = (array if is_aligned(array) else array.copy() for array in (operands.x, *operands.state))
        in_place = operands.y is not None and is_aligned(operands.y)
        buffers = Operands(x, operands.y if in_place else None, tuple(state))
        y, final_state = self._queue_forward(handle, weights, buffers, len(lengths), workspace)
        if operands.y is not None and not in_place:
            operands.y[...] = y
        return final_state

    def run_training(
        self, handle: _cudnn.Handle, weights: WeightSpaces, x: Array, state: State, lengths: np.ndarray
    ) -> tuple[Recording, State]:
        """Run aligned batch rows in training mode. The recording refers to `state`."""
        workspace = self._allocate_workspace(handle, lengths, Phase.TRAINING)
        reserve = self._xp.empty(self._reserve_bytes, np.uint8)
        buffers = Operands(x, None, state)
        y, final_state = self._queue_forward(handle, weights, buffers, len(lengths), workspace, reserve)
        return Recording(weights, lengths, state, y, reserve), final_state

    def run_backward(
        self, handle: _cudnn.Handle, recording: Recording, upstream: Operands, gradients: LayerWeights
    ) -> tuple[Array, State]:
        """Return the gradients of x and the initial state, and write those of the weights.

        `upstream` holds x, dy and the final state's gradient. If its x is None, `gradients` is not written.
        """
        xp, rnn, (x, dy, d_final) = self._xp, self._rnn, upstream
        assert dy is not None
        space = recording.weights.get_space(self.weight_layout)
        workspace = self._allocate_workspace(handle, recording.lengths, Phase.BACKWARD)
        reserve = recording.reserve.copy()  # cuDNN writes to it, and the recording may be used again
        dx, d_initial = xp.empty((len(dy), self._shape.input_size), dy.dtype), tuple(map(xp.empty_like, d_final))
        y, scratch = recording.y.data.ptr, (get_buffer(workspace), get_buffer(reserve))
        initial = _get_addresses(recording.initial_state)
        state_gradients = _get_addresses(d_final), _get_addresses(d_initial)
        rnn.backward_data(handle, y, dy.data.ptr, dx.data.ptr, initial, *state_gradients, get_buffer(space), *scratch)
        if x is not None:
            d_space = xp.zeros_like(space)  # cuDNN can only add to it
            rnn.backward_weights(handle, x.data.ptr, y, initial, get_buffer(d_space), *scratch)
            self.weight_layout.unpack_gradients(d_space, gradients)
        return dx, d_initial

    def _queue_forward(
        self,
        handle: _cudnn.Handle,
        weights: WeightSpaces,
        buffers: Operands,
        batch: int,
        workspace: Array,
        reserve: Array | None = None,
    ) -> tuple[Array, State]:
        """Return y and the final state. cuDNN always writes y, and does not document in-place state updates."""
        (x, y, state), shape, empty = buffers, self._shape, self._xp.empty
        y = empty((*x.shape[:-1], shape.directions * shape.output_size), x.dtype) if y is None else y
        cell_count = shape.layer_count * shape.directions
        final_state = tuple([empty((cell_count, batch, size), x.dtype) for size in self._state_sizes])
        states = _get_addresses(state) or [0] * len(final_state), _get_addresses(final_state)
        spaces = get_buffer(weights.get_space(self.weight_layout)), get_buffer(workspace)
        self._rnn.forward(
            handle, x.data.ptr, y.data.ptr, *states, *spaces, None if reserve is None else get_buffer(reserve)
        )
        return y, final_state

    def _allocate_workspace(self, handle: _cudnn.Handle, lengths: np.ndarray, phase: Phase) -> Array:
        """Set the descriptors for a batch, and return its workspace. A forward pass may exceed the limit."""
        training = phase != Phase.INFERENCE
        size = self._set_batch(handle, lengths, training)
        if size > MAX_WORKSPACE_BYTES and phase != Phase.BACKWARD and self._shape.can_split(lengths[0], len(lengths)):
            excess = size - self._set_batch(handle, _SMALLEST_BATCH, training)  # no split reduces the rest
            if excess > MAX_WORKSPACE_BYTES:
                message = f"cuDNN requires a workspace of {size:,} bytes."
                raise WorkspaceLimitError(message, -(-excess // MAX_WORKSPACE_BYTES))
            self._set_batch(handle, lengths, training)
        return self._xp.empty(_round_up_size(size), np.uint8)  # CuPy's pool reuses a block only on its own stream

    def _set_batch(self, handle: _cudnn.Handle, lengths: np.ndarray, training: bool) -> int:
        """Set the descriptors, unless they already describe this batch, and return its workspace size in bytes."""
        key = lengths.tobytes(), training
        if self._batch_key != key:
            self._batch_key = None
            self._rnn.set_batch(self._layout, lengths)
            self._workspace_bytes, self._reserve_bytes = self._rnn.get_space_bytes(handle, training)
            self._batch_key = key
        return self._workspace_bytes


def is_aligned(array: Array) -> bool:
    """Whether cuDNN can use `array` in place. A slice may start at any address."""
    return array.flags.c_contiguous and not array.data.ptr % _ALIGNMENT


def _get_addresses(arrays: Sequence[Array]) -> list[int]:
    return [array.data.ptr for array in arrays]


def _round_up_size(size: int) -> int:
    """Add at most an eighth. CuPy's pool keeps every block, and would otherwise gain one for each new shape."""
    unit = 1 << max(size.bit_length() - 4, 0)
    return max(-(-size // unit) * unit, 1)

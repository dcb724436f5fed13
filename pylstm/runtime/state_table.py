"""The array that holds the states of live streams, and the map from stream id to slot."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from pylstm.runtime.state import flatten_arrays, map_arrays
from pylstm.support import cuda
from pylstm.support.arrays import Array

_MIN_GROWTH = 16  # slots. Larger tables grow by an eighth, which bounds unused memory and amortizes the copies.


class _PendingWrite(NamedTuple):
    slots: np.ndarray
    parts: list[Array]
    new_slots: dict[Hashable, int]  # the slots of the new streams
    free_count: int


class _Storage(NamedTuple):
    """The table's memory. It is replaced in one assignment, so an interrupt cannot leave it inconsistent."""

    buffer: Array
    state: Any  # views of `buffer`, in the model's form of a state, with the slots as the batch axis
    parts: list[Array]  # the same views, as a flat list
    capacity: int


class _SlotMap(dict[Hashable, int]):
    def __missing__(self, id: Hashable) -> int:
        return 0


class StateTable:
    """One array that holds every state. Slot 0 holds the initial state, which an unknown id reads.

    A write is recorded before it is applied. If it is interrupted, the next use of the table completes it. An interrupt
    anywhere else can at worst leave some slots unused.
    """

    def __init__(self, initial_state: Any, xp: Any) -> None:
        self.slots = _SlotMap()
        self.pending_write: _PendingWrite | None = None
        self._free_slots: list[int] = []
        self._xp = xp
        self._stream_order = nullcontext() if xp is np else _CudaStreamOrder()
        self.storage = _Storage(None, initial_state, flatten_arrays(initial_state), 1)
        self._add_slots(_MIN_GROWTH - 1)

    def __del__(self) -> None:
        """The buffer returns to the memory pool of its CUDA stream, while another stream may still write to it."""
        if isinstance(self._stream_order, _CudaStreamOrder):
            self._stream_order.last_queue[1].synchronize()

    def read_states(self, ids: Sequence[Hashable]) -> tuple[Any, np.ndarray]:
        """A copy of the states, and the slots that they came from."""
        self.apply_pending_write()
        slots = np.fromiter(map(self.slots.__getitem__, ids), np.intp, len(ids))
        with self._stream_order:
            index = self._xp.asarray(slots)
            return map_arrays(methodcaller("take", index, -2), self.storage.state), slots

    def write_states(self, ids: Sequence[Hashable], slots: np.ndarray, state: Any) -> None:
        """Store the states of `ids`, and allocate slots to those for which `read_states` returned slot 0."""
        self.apply_pending_write()
        new_slots: dict[Hashable, int] = {}
        if np.count_nonzero(slots) < len(slots):
            new_indices = np.flatnonzero(slots == 0).tolist()
            if (missing_count := len(new_indices) - len(self._free_slots)) > 0:
                self._add_slots(max(missing_count, self.storage.capacity // 8, _MIN_GROWTH))
            slots[new_indices] = allocated = self._free_slots[: -len(new_indices) - 1 : -1]
            new_slots = {ids[k]: slot for k, slot in zip(new_indices, allocated, strict=True)}
        self.pending_write = _PendingWrite(
            slots, flatten_arrays(state), new_slots, len(self._free_slots) - len(new_slots)
        )
        self.apply_pending_write()

    def apply_pending_write(self) -> None:
        """Apply the recorded write, if there is one. Every statement is idempotent."""
        if (write := self.pending_write) is None:
            return
        with self._stream_order:
            index = self._xp.asarray(write.slots)
            for part, values in zip(self.storage.parts, write.parts, strict=True):
                part[..., index, :] = values
        self.slots.update(write.new_slots)
        del self._free_slots[write.free_count :]
        self.pending_write = None

    def remove_stream(self, id: Hashable) -> bool:
        self.apply_pending_write()
        slot = self.slots.pop(id, 0)
        if slot:
            self._free_slots.append(slot)
        return bool(slot)

    def _add_slots(self, slot_count: int) -> None:
        old_capacity = self.storage.capacity
        with self._stream_order:
            self.storage = self._copy_storage(old_capacity + slot_count)
        self._free_slots.extend(reversed(range(old_capacity, old_capacity + slot_count)))

    def _copy_storage(self, capacity: int) -> _Storage:
        _, old_state, old_parts, old_capacity = self.storage
        slot_size = sum(part.size for part in old_parts) // old_capacity
        buffer = remaining = self._xp.empty(slot_size * capacity, old_parts[0].dtype)

        def copy_part(part: Array) -> Array:
            nonlocal remaining
            size = part.size // old_capacity * capacity
            copy, remaining = remaining[:size].reshape(*part.shape[:-2], capacity, part.shape[-1]), remaining[size:]
            copy[..., :old_capacity, :] = part
            return copy

        state = map_arrays(copy_part, old_state)
        if self._xp is not np:  # the old buffer returns to the memory pool of the CUDA stream that allocated it
            cuda.get_cupy().cuda.get_current_stream().synchronize()
        return _Storage(buffer, state, flatten_arrays(state), capacity)


class _CudaStreamOrder:
    """Makes each GPU access to the table wait for the previous one, if that was queued on another CUDA stream."""

    last_queue: Any = None

    def __enter__(self) -> None:
        queue = cuda.get_queue_key()
        if self.last_queue is not None and self.last_queue != queue:
            self.last_queue[1].synchronize()
        self.last_queue = queue  # only now, so that an interrupted wait is repeated

    def __exit__(self, *error: object) -> None:
        _, stream, per_thread = self.last_queue
        if per_thread:  # no other thread could name this stream to wait for it
            stream.synchronize()

"""Many live streams on one copy of the weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from operator import is_
from typing import Any

import numpy as np

from pylstm.errors import InputError
from pylstm.runtime.executor import Executor
from pylstm.runtime.state import map_arrays
from pylstm.runtime.state_table import StateTable
from pylstm.runtime.stream_locks import RESIZE_KEY, TABLE_KEY, Access, create_pool_lock, forking_threads
from pylstm.support import arrays
from pylstm.support.arrays import Array

_PRIMITIVE_ID_TYPES = frozenset({int, str})


class Streams:
    """The states of live streams, by id. Each stream's result equals its offline run.

    It is thread-safe. Calls on different streams run concurrently, and calls that share a stream run in arrival order.
    A call with invalid arguments changes no stream. An interrupted call changes all of its streams or none.
    """

    def __init__(self, executor: Executor) -> None:
        if not executor.forward_only:
            raise InputError("streams needs a forward-only model, but this one has a reverse direction.")
        self._executor, self._device, self._input_size = executor, executor.device, executor.weights.input_size
        self._lock = create_pool_lock()
        with self._device.use_context():
            self._empty_input = self._device.xp.zeros((1, 0, self._input_size), executor.dtype)
            self._table = StateTable(executor.run_call(self._empty_input)[1], self._device.xp)

    def __len__(self) -> int:
        return len(self._get_open_slots())

    def __contains__(self, id: Hashable) -> bool:
        return _normalize_id(id) in self._get_open_slots()

    def __iter__(self) -> Iterator[Hashable]:
        return iter(list(self._get_open_slots()))

    def __repr__(self) -> str:
        return f"Streams({len(self)} open, {self._executor.weights!r})"

    @property
    def nbytes(self) -> int:
        """The size of the state buffer in bytes, including unused slots."""
        return int(self._table.storage.buffer.nbytes)

    def step(self, ids: Iterable[Hashable], frames: Any) -> Any:
        """Advance each stream by one frame: (B, I) in, (B, width) out. A new id opens a stream."""
        ids = ids if type(ids) is list else _parse_id_list(ids)
        if (y := self._try_step_in_place(ids, frames)) is not None:
            return y
        with self._device.use_context(frames):
            x = self._parse_frames(frames, "frames")
            if len(x) != len(ids):
                raise InputError(f"frames must have one row for each of the {len(ids)} ids, but it is {x.shape}.")
            return arrays.get_result_converter(frames)(self._update_states(ids, partial(self._executor.run_step, x)))

    def feed(self, chunks: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Advance each stream by any number of frames: {id: (T, I)} in, {id: (T, width)} out."""
        if not isinstance(chunks, Mapping):
            raise InputError(f"chunks must map each id to its frames, but it is a {type(chunks).__name__}.")
        chunks_by_id = dict(chunks)
        with self._device.use_context(list(chunks_by_id.values())):
            xs = [self._parse_frames(chunk, f"chunks[{id!r}]") for id, chunk in chunks_by_id.items()]
            ys = self._update_states(list(chunks_by_id), partial(self._executor.run_call, xs)) if xs else []
            return {
                id: arrays.get_result_converter(chunk)(y)
                for (id, chunk), y in zip(chunks_by_id.items(), ys, strict=True)
            }

    def state(self, id: Hashable) -> Any:
        """A copy of a stream's unbatched state, in NumPy arrays, which any process and device can restore."""
        with self._device.use_context():
            state, slots = self._run_on_streams([id], self._read_states)
            if not slots[0]:
                raise InputError(f"No stream is open under the id {id!r}.")
            return map_arrays(lambda part: arrays.to_host(part[..., 0, :], "state"), state)

    def restore(self, id: Hashable, state: Any) -> None:
        """Open a stream, or overwrite one, with an unbatched state. None stands for the initial state."""
        with self._device.use_context(state):
            parsed_state = map_arrays(
                lambda part: part[..., None, :], self._executor.run_call(self._empty_input[0], state)[1]
            )
            self._update_states([id], lambda _: (None, parsed_state))

    def close(self, id: Hashable) -> bool:
        """Remove a stream, and return whether it was open. Reusing its id starts from the initial state."""
        with self._device.use_context():
            return self._run_on_streams(
                [id], lambda ids: self._lock.run(self._table.remove_stream, *ids, key=TABLE_KEY)
            )

    def _get_open_slots(self) -> Mapping[Hashable, int]:
        if self._table.pending_write:
            with self._device.use_context():
                self._lock.run(self._table.apply_pending_write, key=TABLE_KEY)
        return self._table.slots

    def _parse_frames(self, value: Any, name: str) -> Array:
        x = arrays.as_array(value, name)
        self._device.check_device(x, name)
        if x.ndim != 2 or x.shape[1] != self._input_size:
            raise InputError(f"{name} must be (frames, {self._input_size}) for this model, but it is {x.shape}.")
        return self._device.to_device(x, self._executor.dtype)

    def _try_step_in_place(self, ids: list[Hashable], frames: Any) -> Any:
        """The fast path, for streams that are open and unlocked. It returns y, or None if it declines."""
        try:
            id_set = set(ids)
        except TypeError:
            return None
        if len(id_set) < len(ids):
            return None
        return self._lock.try_run(self._step_table_rows, ids, frames, key=(Access.IN_PLACE, id_set))

    def _step_table_rows(self, ids: list[Hashable], frames: Any) -> Any:
        table = self._table
        if table.pending_write or forking_threads:
            return None
        result = self._executor.fast_path.try_step(frames, table.storage.state, None, list(map(table.slots.get, ids)))
        return result and result[0]

    def _update_states(self, ids: list[Hashable], run: Callable[[Any], tuple[Any, Any]]) -> Any:
        """Call `run` on a copy of the streams' states, with the table unlocked, and store the states it returns."""

        def update_locked_streams(ids: list[Hashable]) -> Any:
            state, slots = self._read_states(ids)
            result, state = run(state)
            opens_stream = np.count_nonzero(slots) < len(slots)
            self._lock.run(self._table.write_states, ids, slots, state, key=RESIZE_KEY if opens_stream else TABLE_KEY)
            return result

        return self._run_on_streams(ids, update_locked_streams)

    def _read_states(self, ids: list[Hashable]) -> tuple[Any, np.ndarray]:
        return self._lock.run(self._table.read_states, ids, key=TABLE_KEY)

    def _run_on_streams[T](self, ids: list[Hashable], function: Callable[[list[Hashable]], T]) -> T:
        """Validate and normalize `ids`, and call `function(ids)` with those streams locked."""
        if not _PRIMITIVE_ID_TYPES.issuperset(map(type, ids)):
            ids = list(map(_normalize_id, ids))
        return self._lock.run(function, ids, key=(Access.STREAMS, _to_unique_set(ids)))


def _parse_id_list(ids: Any) -> list[Hashable]:
    ids = _to_python_values(ids) if arrays.is_array(ids) else ids
    if isinstance(ids, str | bytes | set | frozenset) or not isinstance(ids, Iterable):
        raise InputError(f"ids must be a list with one id for each frame, but it is a {type(ids).__name__}.")
    return list(ids)


def _to_python_values(array: Any) -> Any:
    """As `tolist`, except for datetime64 and timedelta64, which `tolist` can turn into integers."""
    if isinstance(array, np.ndarray) and array.dtype.kind in "mM":
        return list(array) if array.ndim else array[()]
    return array.tolist()


def _normalize_id(id: Any) -> Hashable:
    """An id that compares equal across calls. A tensor hashes by identity, so it is replaced by its value."""
    if isinstance(id, tuple):
        parts = tuple(map(_normalize_id, id))
        return id if all(map(is_, parts, id)) else parts
    if arrays.is_array(id) and not isinstance(id, np.generic):
        if id.ndim:
            raise InputError(f"A stream's id must be a single value, but one is an array of shape {tuple(id.shape)}.")
        id = _to_python_values(id)
    if isinstance(unequal := id != id, bool | np.bool_) and unequal:
        raise InputError(f"A stream's id must equal itself, as NaN and NaT do not, but one is {id!r}.")
    return id


def _to_unique_set(ids: list[Hashable]) -> set[Hashable]:
    try:
        id_set = set(ids)
    except TypeError as error:
        raise InputError(f"A stream's id must be hashable, but one is not: {error}.") from None
    if len(id_set) < len(ids):
        id, occurrence_count = Counter(ids).most_common(1)[0]
        raise InputError(
            f"ids must be unique, but {id!r} occurs {occurrence_count} times. To pass several frames, call feed."
        )
    return id_set

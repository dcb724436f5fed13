"""The locking rules of a stream pool: which of its calls exclude each other, and what a fork waits for."""

from __future__ import annotations

import os
from collections.abc import Hashable, Set
from enum import Enum, auto
from threading import get_ident
from weakref import WeakValueDictionary

from pylstm.support.locks import CallLock


class Access(Enum):
    """What a call does while it holds the lock. The lock's key is `(access, stream ids)`."""

    STREAMS = auto()  # owns some streams, and makes nested calls to read or write the table
    IN_PLACE = auto()  # owns some streams, and writes their rows of the table directly. It must not wait for the lock.
    TABLE = auto()  # reads or writes the table
    RESIZE = auto()  # the same, and may reallocate the table's buffer


type LockKey = tuple[Access, Set[Hashable]]

TABLE_KEY: LockKey = Access.TABLE, frozenset()
RESIZE_KEY: LockKey = Access.RESIZE, frozenset()
_CONFLICTS = {
    Access.STREAMS: (),
    Access.IN_PLACE: (Access.RESIZE,),
    Access.TABLE: (Access.TABLE, Access.RESIZE),
    Access.RESIZE: (Access.IN_PLACE, Access.TABLE, Access.RESIZE),
}

forking_threads: set[int] = set()  # while this is not empty, no step may start in place
_pool_locks: WeakValueDictionary[int, CallLock] = WeakValueDictionary()


def create_pool_lock() -> CallLock:
    lock = CallLock(_keys_conflict)
    _pool_locks[id(lock)] = lock
    return lock


def _keys_conflict(first: LockKey, second: LockKey) -> bool:
    return second[0] in _CONFLICTS[first[0]] or not first[1].isdisjoint(second[1])


def _wait_for_in_place_steps() -> None:
    """A step in place would leave partly written states in a forked child."""
    forking_threads.add(get_ident())
    for reference in _pool_locks.valuerefs():
        if (lock := reference()) is not None:
            lock.run(lambda: None, key=RESIZE_KEY)


os.register_at_fork(
    before=_wait_for_in_place_steps,
    after_in_parent=lambda: forking_threads.discard(get_ident()),
    after_in_child=forking_threads.clear,
)

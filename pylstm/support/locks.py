"""A lock that KeyboardInterrupt cannot leave held.

The interpreter can raise KeyboardInterrupt between `Lock.__enter__` and the body of a `with` statement, and inside
any `finally` block, so clean-up code may never run. `CallLock` does not depend on it. Each critical section runs in a
generator, and holds the lock only while that generator's `gi_running` is true. The interpreter itself clears that
flag, however the generator exits.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from threading import Lock
from typing import Any

_POLL_INTERVAL_SECONDS = 0.05  # how long a waiter takes to notice a holder that exited without waking it
_process_token = object()  # replaced in a forked child, where the other threads' calls never finish


class _Request:
    """One call that holds a `CallLock` or waits for it."""

    __slots__ = ("generator", "key", "process_token", "wakeup")

    generator: Any
    key: Any
    process_token: object
    wakeup: Lock  # released when the call finishes. It only spares waiters the poll interval.

    def is_active(self) -> bool:
        return self.generator.gi_running and self.process_token is _process_token

    def wait_until_finished(self) -> None:
        while self.is_active():
            if self.wakeup.acquire(timeout=_POLL_INTERVAL_SECONDS):
                self.wakeup.release()
                return


class CallLock:
    """Runs calls one at a time, in arrival order. It is not reentrant, and it is unlocked in a forked child.

    If `keys_conflict` is given, two calls exclude each other only if it is true of their keys.
    """

    def __init__(self, keys_conflict: Callable[[Any, Any], bool] = lambda first, second: True) -> None:
        self._keys_conflict = keys_conflict
        self._queue: dict[_Request, None] = {}  # an ordered set, whose operations are each atomic

    def run[T](self, function: Callable[..., T], *arguments: Any, key: Any = None) -> T:
        """Wait for the earlier conflicting calls, and return `function(*arguments)`."""
        request = _Request()
        request.generator = self._hold_and_call(request, key, True, function, arguments)
        (result,) = request.generator
        return result

    def try_run[T](self, function: Callable[..., T], *arguments: Any, key: Any = None) -> T | None:
        """As `run`, but return None without calling `function` if an earlier call conflicts."""
        request = _Request()
        request.generator = self._hold_and_call(request, key, False, function, arguments)
        (result,) = request.generator
        return result

    def _hold_and_call(
        self, request: _Request, key: Any, blocking: bool, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Iterator[Any]:
        queue = self._queue
        request.key, request.process_token, request.wakeup = key, _process_token, Lock()
        request.wakeup.acquire()
        try:
            queue[request] = None
            is_acquired = len(queue) == 1 or self._wait_for_earlier(request, blocking)
            result = function(*arguments) if is_acquired else None
        finally:
            queue.pop(request, None)
            request.wakeup.release()
        yield result

    def _wait_for_earlier(self, request: _Request, blocking: bool) -> bool:
        """Wait until no earlier request conflicts. If one does and `blocking` is false, return False instead."""
        for earlier in self._queue.copy():
            if earlier is request:
                break
            if not earlier.is_active():
                self._queue.pop(earlier, None)
            elif self._keys_conflict(earlier.key, request.key):
                if not blocking:
                    return False
                earlier.wait_until_finished()
        return True


def _replace_process_token() -> None:
    global _process_token
    _process_token = object()


os.register_at_fork(after_in_child=_replace_process_token)

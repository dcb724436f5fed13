"""`CallLock`: mutual exclusion that survives KeyboardInterrupt at any instruction."""

import ast
import itertools
import threading
import time
from concurrent.futures import Future, wait

import pytest

from pylstm.support import locks
from pylstm.support.locks import CallLock
from tests.interrupts import call_with_interrupt
from tests.process import ROOT

TIMEOUT = 60


def submit_to_daemon_thread(function, *arguments):
    """A future of `function(*arguments)`. Unlike an executor's, a deadlocked call does not block interpreter exit."""
    future = Future()
    threading.Thread(target=lambda: future.set_result(function(*arguments)), daemon=True).start()
    return future


def wait_until_queued(lock, request_count):
    while len(lock._queue) < request_count:
        time.sleep(0)


def test_calls_run_one_at_a_time_in_arrival_order():
    lock, release, order = CallLock(), threading.Event(), []
    futures = [submit_to_daemon_thread(lock.run, release.wait, TIMEOUT)]
    for index in range(5):
        wait_until_queued(lock, index + 1)
        futures.append(submit_to_daemon_thread(lock.run, order.append, index))
    assert lock.try_run(pytest.fail) is None
    assert not wait(futures, 3 * locks._POLL_INTERVAL_SECONDS).done
    release.set()
    assert not wait(futures, TIMEOUT).not_done
    assert order == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("queue_position", ["first", "middle"])
def test_interrupt_at_any_instruction_does_not_block_waiters(monkeypatch, queue_position):
    monkeypatch.setattr(locks, "_POLL_INTERVAL_SECONDS", 1e-3)
    for instruction_index in itertools.count():
        lock, waiters = CallLock(), []
        if queue_position == "middle":
            holder = submit_to_daemon_thread(lock.run, time.sleep, 2e-3)
            while not (lock._queue or holder.done()):
                time.sleep(0)

        def start_waiter(lock=lock, waiters=waiters):
            waiters.append(submit_to_daemon_thread(lock.run, int))
            time.sleep(1e-3)

        interrupt = call_with_interrupt(lambda: lock.run(start_waiter), instruction_index, [locks])  # noqa: B023
        for waiter in [*waiters, submit_to_daemon_thread(lock.run, int)]:
            assert waiter.result(TIMEOUT) == 0
        if interrupt is None:
            break
    assert instruction_index > 50


def test_package_uses_no_other_blocking_lock():
    """`with threading.Lock()` can stay locked after Ctrl-C."""
    primitives = {"Lock", "RLock", "Condition", "Semaphore", "BoundedSemaphore"}
    users = {
        path.name
        for path in (ROOT / "pylstm").rglob("*.py")
        if "threading" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix("threading.") in primitives
    }
    assert users == {"locks.py"}

"""Process-level events: fork, interpreter exit, SIGINT, and failure to allocate memory or threads."""

import contextlib
import itertools
import os
import resource
import signal
import threading
import time
import traceback

import numpy as np
import pytest

import pylstm
from tests import models
from tests.compare import assert_identical
from tests.process import linux_only, read_process_status, run_isolated, unsanitized

WEIGHTS = models.make_model(64, 260, 2)
X = models.random_normal(12, 10, 64)


def run_call_variants(lstm):
    return lstm(X), lstm(X[0]), lstm(X, lengths=np.arange(12) % 10), lstm.trace(X[:2])


def run_in_child_process(check):
    pid = os.fork()
    if not pid:
        try:
            signal.alarm(120)
            check()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def start_call_loops(call, count):
    """Start daemon threads that call `call` in an infinite loop. Returns when each has completed one call."""
    ready = threading.Barrier(count + 1)

    def loop():
        call()
        ready.wait()
        while True:
            call()

    for _ in range(count):
        threading.Thread(target=loop, daemon=True).start()
    ready.wait()


def fork_after_use():
    lstm = pylstm.LSTM(WEIGHTS, threads=2)
    expected = run_call_variants(lstm)

    def check(generations):
        assert_identical(run_call_variants(lstm), expected)
        assert read_process_status("Threads") == 2, "the child process starts its own worker"
        if generations:
            run_in_child_process(lambda: check(generations - 1))

    run_in_child_process(lambda: check(1))
    assert_identical(run_call_variants(lstm), expected)


def fork_during_use(forks):
    lstm = pylstm.LSTM(WEIGHTS, threads=3)
    expected, lengths = run_call_variants(lstm), np.random.default_rng(0).integers(0, 9, 50_000)
    start_call_loops(lambda: run_call_variants(lstm), 2)
    start_call_loops(lambda: pylstm.SequencePlan.from_lengths(lengths).order, 1)  # sorts without the GIL
    start_call_loops(lambda: pylstm.LSTM(WEIGHTS).trace(X[0]), 1)
    for _ in range(forks):
        run_in_child_process(
            lambda: assert_identical([run_call_variants(lstm), run_call_variants(pylstm.LSTM(WEIGHTS))], [expected] * 2)
        )


@linux_only
@unsanitized
def test_fork_after_use():
    run_isolated(fork_after_use)


@unsanitized
def test_fork_during_use():
    run_isolated(fork_during_use, 6)


class SlowFinalizer:
    """Delays interpreter shutdown, so that native calls return during finalization."""

    def __del__(self, sleep=time.sleep):
        sleep(0.1)


def exit_during_calls(steps):
    lstm, x = pylstm.LSTM(WEIGHTS, threads=2), models.random_normal(4, steps, 64)
    start_call_loops(lambda: lstm(x), 2)
    start_call_loops(lambda: lstm(list(x)), 1)
    np.last_to_go = SlowFinalizer()


def exit_during_callbacks():
    """The native module calls back into Python for packed weights, and for the strategies of each new shape."""
    lstm, x, sizes = (
        pylstm.LSTM(models.make_model(1, 2, 30), threads=8),
        models.random_normal(2000, 1, 1),
        itertools.count(),
    )
    start_call_loops(lambda: pylstm.LSTM(WEIGHTS), 3)
    start_call_loops(lambda: lstm(x[: 1 + next(sizes) % len(x)]), 3)
    np.last_to_go = SlowFinalizer()


def test_exit_during_callbacks():
    run_isolated(exit_during_callbacks)


@pytest.mark.parametrize("steps", [2, 400])
def test_exit_with_calls_in_flight(steps):
    run_isolated(exit_during_calls, steps)


def measure_cpu_time_after_sigint(sizes, shape):
    """The calling thread's CPU time after SIGINT, which is independent of other load on the machine."""
    lstm, signal_times = pylstm.LSTM(models.make_model(*sizes), threads=1), []
    x, expected = np.zeros((*shape, sizes[0]), np.float32), lstm(models.random_normal(3, sizes[0]))
    clock = time.pthread_getcpuclockid(threading.get_ident())

    def interrupt(start):
        while time.clock_gettime(clock) < start + 0.05:
            time.sleep(0.01)
        signal_times.append(time.clock_gettime(clock))
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, args=[time.clock_gettime(clock)]).start()
    with pytest.raises(KeyboardInterrupt):
        lstm(x) if len(shape) == 1 else lstm.final(x)
    cpu_seconds = time.clock_gettime(clock) - signal_times[0]
    assert_identical(lstm(models.random_normal(3, sizes[0])), expected)
    return cpu_seconds


@linux_only
@unsanitized
@pytest.mark.parametrize(
    ("sizes", "shape"),
    [((1, 1), (200_000_000,)), ((1, 600, 2, "both"), (100_000,)), ((1, 512), (20_000, 200))],
    ids=["a tiny cell", "large cells", "a large batch"],
)
def test_sigint_interrupts_long_call(sizes, shape):
    assert run_isolated(measure_cpu_time_after_sigint, sizes, shape) < 1


@contextlib.contextmanager
def limit_additional_memory(size):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (read_process_status("VmSize") + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def count_failures_under_rising_limits():
    """As the limit rises, allocation fails in turn for packing, results, scratch memory and the workers' stacks."""
    weights, x = models.make_cell(8, 600), models.random_normal(100, 2, 8)
    lstm, expected, failures = pylstm.LSTM(weights, threads=3), None, []
    for action in (lambda: lstm, lambda: pylstm.LSTM(weights)):
        failures.append(0)
        for size in [0, *np.geomspace(1 << 18, 1 << 27, 14).astype(int).tolist()]:
            try:
                with limit_additional_memory(size):
                    result = action()(x)
            except MemoryError:
                failures[-1] += 1
                continue
            expected = expected or pylstm.LSTM(weights, threads=1)(x)
            assert_identical(result, expected)
    return failures


@linux_only
@unsanitized
def test_model_is_usable_after_memory_error():
    failures = run_isolated(count_failures_under_rising_limits, environment={"MALLOC_MMAP_THRESHOLD_": "65536"})
    assert all(0 < count < 15 for count in failures)


def step_without_memory():
    lstm, frame = pylstm.LSTM(models.make_cell(8, 600), threads=1), models.random_normal(100, 8)
    y, h, c = np.ones((100, 600), np.float32), *np.ones((2, 1, 100, 600), np.float32)
    with pytest.raises(MemoryError), limit_additional_memory(0):
        lstm.step(frame, (h, c), out=(y, (h, c)))
    assert all((array == 1).all() for array in (y, h, c))
    expected = lstm.step(frame, (h, c))
    assert_identical(lstm.step(frame, (h, c), out=(y, (h, c))), expected)


@linux_only
@unsanitized
def test_memory_error_in_step_leaves_state_unchanged():
    run_isolated(step_without_memory, environment={"MALLOC_MMAP_THRESHOLD_": "65536"})

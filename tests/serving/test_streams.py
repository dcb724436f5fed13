import gc
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pylstm
from pylstm.lstm import Recurrent
from pylstm.runtime import state_table, streams
from pylstm.runtime.state import flatten_arrays
from pylstm.support import locks
from tests.compare import assert_close
from tests.gpu import harness
from tests.interrupts import call_with_interrupt
from tests.serving.common import MODELS, make_bidirectional, make_cell, make_frames


def assert_same_state(a, b):
    for actual, expected in zip(flatten_arrays(a), flatten_arrays(b), strict=True):
        assert_array_equal(actual, expected)


@pytest.fixture
def lstm():
    return pylstm.LSTM(make_cell(3, 5))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("precision", ["float32", "float64", "int16"])
def test_any_interleaving_equals_offline_run(model, precision):
    lstm, rng = Recurrent.from_weights(MODELS[model](), precision=precision), np.random.default_rng(0)
    pool, x = lstm.streams(), make_frames(40, 90, 3)
    ys = {id: [] for id in range(40)}
    for iteration in range(30):
        ids = rng.permutation(40)[: rng.integers(0, 30)].tolist()
        if iteration % 3:
            chunk = np.array([x[id, len(ys[id])] for id in ids]).reshape(-1, 3)
            results = dict(zip(ids, pool.step(ids, chunk)[:, None], strict=True))
        else:
            results = pool.feed({id: x[id, len(ys[id]) :][: rng.integers(0, 4)] for id in ids})
        for id, y in results.items():
            ys[id].extend(y)
    for id, y in ys.items():
        expected, state = lstm(x[id, : len(y)])
        assert_array_equal(y, expected)
        assert_same_state(pool.state(id), state)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("resident", [False, True])
def test_on_every_engine(engine, model, resident):
    pool, x = engine.load(MODELS[model]()).streams(), make_frames(20, 4, 3)
    expected, on_host = Recurrent.from_weights(MODELS[model]())(x)[0], Recurrent.from_weights(MODELS[model]()).streams()
    to_device = engine.to_device if resident else np.asarray
    assert isinstance(pool._table.storage.buffer, type(engine.to_device(x)))
    assert_close(pool.step(range(3), to_device(x[:3, 0])), expected[:3, 0])
    ys = pool.feed({id: to_device(x[id, int(id < 3) : 2].copy()) for id in range(20)})
    assert type(ys[0]) is type(to_device(x))
    assert_close(list(ys.values()), [expected[id, int(id < 3) : 2] for id in range(20)])
    on_host.restore("moved", pool.state(7))
    assert_close(on_host.step(["moved"], x[7:8, 2]), expected[7:8, 2])
    pool.restore("back", on_host.state("moved"))
    assert_close(pool.step(["back", 2], to_device(x[[7, 2], [3, 2]])), expected[[7, 2], [3, 2]])


def test_deleting_pool_waits_for_cuda_stream():
    with harness.use_doubles():  # which fails if memory is freed too early
        cupy, pool = pylstm.support.cuda.get_cupy(), pylstm.LSTM(make_cell(3, 5), device="cuda").streams()
        with cupy.cuda.Stream(non_blocking=True):
            pool.step([0], cupy.zeros((1, 3), "f4"))
        del pool
        gc.collect()


@pytest.mark.parametrize("gpu", [harness.use_doubles, harness.use_real_gpu])
def test_calls_on_different_cuda_streams_are_ordered(gpu):
    x = make_frames(40, 4, 3)
    expected = pylstm.LSTM(make_cell(3, 5))(x)[0]
    with gpu():
        cupy, pool = pylstm.support.cuda.get_cupy(), pylstm.LSTM(make_cell(3, 5), device="cuda").streams()
        queues, ys = [cupy.cuda.Stream(non_blocking=True) for _ in range(4)], []
        for t, queue in enumerate(queues):
            with queue:
                ys.append(pool.step(range(40), cupy.asarray(x[:, t])))
        with queues[-1]:
            assert_close(ys[-1], expected[:, -1])


def test_hashable_ids_and_result_array_type(lstm):
    torch = pytest.importorskip("torch")
    pool, x = lstm.streams(), make_frames(4, 3)
    y = pool.step([None, ("a", 1), 0, "0"], torch.from_numpy(x))
    assert isinstance(y, torch.Tensor)
    assert_array_equal(y, lstm.step(x)[0])
    pool.step(np.array([0, 7]), x[:2].tolist())
    assert list(pool) == [None, ("a", 1), 0, "0", 7]
    ys = pool.feed({0: torch.from_numpy(x), 7: x})
    assert isinstance(ys[0], torch.Tensor) and isinstance(ys[7], np.ndarray)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pool: pool.step(["new", "a", "a"], make_frames(3, 3)), "'a' occurs 2 times"),
        (lambda pool: pool.step(["new", "a"], make_frames(2, 4)), r"\(frames, 3\).*\(2, 4\)"),
        (lambda pool: pool.step(["new", "a"], make_frames(3, 3)), "each of the 2 ids"),
        (lambda pool: pool.step(["new", "a"], [["x"] * 3] * 2), "real numbers"),
        (lambda pool: pool.step(["new", []], make_frames(2, 3)), "hashable"),
        (lambda pool: pool.step(["new", np.ones(1)], make_frames(2, 3)), "single value"),
        (lambda pool: pool.step(np.array([1, np.nan]), make_frames(2, 3)), "NaN"),
        (lambda pool: pool.step([1, np.array(1)], make_frames(2, 3)), "1 occurs 2 times"),
        (lambda pool: pool.step("ab", make_frames(2, 3)), "it is a str"),
        (lambda pool: pool.step({"a", "new"}, make_frames(2, 3)), "it is a set"),
        (lambda pool: pool.step(np.array(1), make_frames(1, 3)), "ids must be a list"),
        (lambda pool: pool.feed({"a": make_frames(2, 3), "new": make_frames(3)}), r"chunks\['new'\]"),
        (lambda pool: pool.feed([make_frames(2, 3)]), "must map"),
        (lambda pool: pool.restore("a", (make_frames(1, 5), make_frames(1, 4))), "state's c"),
        (lambda pool: pool.restore("new", make_frames(1, 5)), "pair"),
        (lambda pool: pool.state("new"), "No stream is open"),
    ],
)
def test_invalid_call_changes_no_stream(lstm, call, message):
    pool = lstm.streams()
    pool.step(["a"], make_frames(1, 3))
    before = pool.state("a")
    with pytest.raises(pylstm.InputError, match=message):
        call(pool)
    assert list(pool) == ["a"]
    assert_same_state(pool.state("a"), before)


def test_scalar_array_id_equals_its_value(lstm):
    torch = pytest.importorskip("torch")
    pool, x = lstm.streams(), make_frames(4, 3)
    for t, wrap in enumerate([torch.tensor, np.array, np.int64]):
        pool.step([wrap(7), ("a", wrap(7))], x[[t, t]])
    ys = pool.feed({(id := torch.tensor(7)): x[3:]})
    assert_array_equal(ys[id], lstm(x)[0][3:])
    assert list(pool) == [7, ("a", 7)] and torch.tensor(7) in pool
    assert_same_state(pool.state(np.array(7)), lstm.final(x))
    pool.restore(torch.tensor(7), None)
    assert pool.close(torch.tensor(7)) and list(pool) == [("a", 7)]


def get_pool_states(pool):
    ids = list(pool)
    return ids, [part.tobytes() for part in flatten_arrays(pool._read_states(ids)[0])]


CALLS = {
    "step in place": lambda pool: pool.step([0, 1], make_frames(2, 3)),
    "step and open": lambda pool: pool.step([0, "new", 1, "other"], make_frames(4, 3)),
    "feed and grow": lambda pool: pool.feed(dict.fromkeys([1, *"abcdefghijklmnop"], FRAMES)),
    "restore": lambda pool: pool.restore(0, None),
    "close": lambda pool: pool.close(0),
}
FRAMES = make_frames(2, 3)


@pytest.mark.parametrize("call", CALLS)
def test_interrupt_at_any_instruction_is_atomic_and_leaves_no_lock(lstm, monkeypatch, call):
    monkeypatch.setattr(locks._Request, "wait_until_finished", lambda self: pytest.fail("a lock is still held"))

    def create_pool():
        pool = lstm.streams()
        pool.step([0, 1], FRAMES)
        return pool

    def continue_streams(pool):
        pool.step([1, 0], FRAMES)
        pool.step(["later", "new"], FRAMES)
        return get_pool_states(pool)

    modules = [streams, state_table, *[locks] * (call in ("step in place", "close"))]  # `locks` is the same for all
    CALLS[call](completed := create_pool())
    outcomes, observed = [continue_streams(create_pool()), continue_streams(completed)], set()
    for instruction_index in itertools.count():
        pool = create_pool()
        interrupt = call_with_interrupt(partial(CALLS[call], pool), instruction_index, modules)
        if interrupt is None:
            break
        observed.add(outcomes.index(continue_streams(pool)))
    assert observed == {0, 1}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("in_place", [False, True])
def test_forked_child_can_use_locked_stream(lstm, monkeypatch, in_place):
    """The fork waits for a step in place. Any other call has not happened in the child."""
    pool, inside, forked, x = lstm.streams(), threading.Event(), threading.Event(), make_frames(3, 3)
    pool.step(["a"], x[:1])
    owner, name = (lstm.executor.fast_path, "try_step") if in_place else (lstm.executor, "run_call")
    original = getattr(owner, name)

    def delayed_call(*arguments):
        monkeypatch.undo()
        inside.set()
        forked.wait(0.05 if in_place else 60)
        return original(*arguments)

    expected = lstm(x if in_place else x[[0, 2]])[0][-1:]
    monkeypatch.setattr(owner, name, delayed_call)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(pool.step, ["a"], x[1:2]) if in_place else thread.submit(pool.feed, {"a": x[1:2]})
        inside.wait(60)
        if not (child := os.fork()):
            try:
                signal.alarm(60)
                os._exit(0 if np.array_equal(pool.step(["a"], x[2:]), expected) else 1)
            finally:
                os._exit(2)
        forked.set()
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(pool.step(["a"], x[2:]), lstm(x)[0][2:])


@pytest.mark.parametrize("weights", [make_bidirectional(), make_cell(3, 5, reverse=True)])
def test_rejects_reverse_direction(weights):
    with pytest.raises(pylstm.InputError, match="reverse"):
        pylstm.LSTM(weights).streams()


def test_reused_slot_starts_from_initial_state(lstm):
    pool, x = lstm.streams(), make_frames(1, 3)
    pool.step(["a"], x * np.nan)
    assert pool.close("a") and not pool.close("a") and len(pool) == 0
    assert_array_equal(pool.step(["b", "a"], x.repeat(2, 0)), lstm.step(x)[0].repeat(2, 0))


@pytest.mark.parametrize("model", MODELS)
def test_saved_states_are_copies(model):
    pool, x = Recurrent.from_weights(MODELS[model]()).streams(), make_frames(6, 3)
    first = pool.feed({"a": x})["a"]
    saved = pool.state("a")
    second = pool.feed({"a": x})["a"]
    pool.restore("b", saved)
    flatten_arrays(saved)[0][...] = 9
    pool.restore("a", None)
    ys = pool.feed({"a": x, "b": x})
    assert_array_equal(ys["a"], first)
    assert_array_equal(ys["b"], second)


def test_state_is_restorable_in_another_process(lstm):
    pool, x = lstm.streams(), make_frames(8, 3)
    pool.feed({"a": x[:5]})
    script = """
import pickle, sys
lstm, saved, x = pickle.load(sys.stdin.buffer)
pool = lstm.streams()
pool.restore("b", saved)
pickle.dump(pool.feed({"b": x})["b"], sys.stdout.buffer)
"""
    reply = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps((lstm, pool.state("a"), x[5:])))
    assert_array_equal(pickle.loads(reply), lstm(x)[0][5:])


def test_concurrent_steps_during_table_growth():
    lstm = pylstm.LSTM(pylstm.from_arrays(np.zeros((4, 1)), np.zeros((4, 1)), [99, 99, 99, 0]))  # c counts the steps
    pool = lstm.streams()

    def run_steps(thread):
        for iteration in range(100):
            pool.step([(thread, iteration), thread, *(["shared"] * (iteration % 2))], np.zeros((2 + iteration % 2, 1)))
            if iteration % 3 == 0:
                pool.close((thread, iteration))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(run_steps, range(4)))
    finally:
        sys.setswitchinterval(interval)
    counts = {id: pool.state(id)[1].item() for id in pool}
    assert [counts.pop(id) for id in ("shared", 0, 1, 2, 3)] == [200, 100, 100, 100, 100]
    assert list(counts.values()) == [1] * 4 * 66


def test_calls_on_different_streams_overlap(lstm, monkeypatch):
    pool, step, both_inside = lstm.streams(), lstm.executor.run_step, threading.Barrier(2)

    def wait_then_step(*arguments, **options):
        both_inside.wait(120)
        return step(*arguments, **options)

    monkeypatch.setattr(lstm.executor, "run_step", wait_then_step)
    with ThreadPoolExecutor(2) as threads:
        a, b = threads.map(lambda id: pool.step([id], make_frames(1, 3)), "ab")
    assert_array_equal(a, b)


def test_table_growth_waits_for_in_place_step(lstm, monkeypatch):
    pool, step, x = lstm.streams(), lstm.executor.fast_path.try_step, make_frames(2, 3)
    pool.step(["a"], x[:1])
    with ThreadPoolExecutor(2) as threads:
        others = []

        def slow_step(*arguments):
            monkeypatch.undo()
            others.append(threads.submit(pool.feed, dict.fromkeys(range(99), x)))
            others.append(threads.submit(pool.state, "a"))
            assert not wait(others, 0.1).done
            return step(*arguments)

        monkeypatch.setattr(lstm.executor.fast_path, "try_step", slow_step)
        pool.step(["a"], x[1:])
    assert len(pool) == 100
    assert_same_state(pool.state("a"), lstm.final(x))
    assert_same_state(others[1].result(), lstm.final(x))


def test_memory_overhead_of_many_streams():
    lstm, x = pylstm.LSTM(make_cell(4, 128)), make_frames(100, 4)
    tracemalloc.start()
    try:
        pool = lstm.streams()
        for start in range(0, 10_000, 100):
            pool.step(range(start, start + 100), x)
        used = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 10_000 * 2 * 128 * 4 <= pool.nbytes <= used < 1.25 * 10_000 * 2 * 128 * 4
    size = pool.nbytes
    for id in range(2000):
        pool.close(id)
    pool.step(range(-2000, 0), make_frames(2000, 4))
    assert pool.nbytes == size


def test_idle_streams_use_no_cpu():
    pool = pylstm.LSTM(make_cell(128, 128), threads=2).streams()
    pool.step(range(64), make_frames(64, 128))
    time.sleep(0.2)  # for other libraries' threads to fall asleep
    start = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - start < 0.04 * 0.5


def test_datetime_ids():
    pool, times = pylstm.LSTM(make_cell(3, 5)).streams(), np.array(["2020-01-01", "2020-01-02"], "datetime64[ns]")
    pool.step(times, make_frames(2, 3))
    assert pool.close(times[0]) and list(pool) == [times[1]]
    with pytest.raises(pylstm.InputError, match="NaT"):
        pool.step([np.datetime64("NaT", "ns")], make_frames(1, 3))

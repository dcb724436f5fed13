"""The operations and allocations of a call, as the doubles count them."""

import gc

import pytest

import pylstm
from tests import models, oracle
from tests.compare import assert_close
from tests.gpu.checks import load_on_gpu, pop_forward_calls
from tests.gpu.double.machine import Memory


def count_operations(machine, lstm, x, *arguments, **layout):
    """Count the operations of one call on GPU input."""
    x = pylstm.support.cuda.get_cupy().asarray(x)
    machine.counts.clear(), machine.allocations.clear(), machine.calls.clear()
    lstm(x, *arguments, **layout)
    return +machine.counts


@pytest.mark.parametrize("direction", ["forward", "reverse", "both"])
@pytest.mark.parametrize("time_major", [False, True])
def test_dense_input_needs_no_sync_upload_or_gather(machine, direction, time_major):
    assert (
        count_operations(
            machine,
            load_on_gpu(models.make_model(3, 5, 2, direction)),
            models.random_normal(4, 6, 3),
            time_major=time_major,
        )
        == {}
    )
    assert pop_forward_calls(machine, "layers") == [2]


def test_time_major_input_is_not_copied(machine):
    count_operations(machine, load_on_gpu(models.make_model(3, 5)), models.random_normal(70, 2, 3), time_major=True)
    assert 70 * 2 * 3 * 4 not in machine.allocations and machine.allocations.count(70 * 2 * 5 * 4) == 1


@pytest.mark.parametrize("batch", [(), (7,)])
def test_step_allocates_only_results_and_workspace(machine, batch):
    lstm, cupy = load_on_gpu(models.make_model(3, 5, 2)), pylstm.support.cuda.get_cupy()
    x, state = models.random_normal(*batch, 1, 3), models.random_state(lstm.weights, *batch)
    frame, arguments = cupy.asarray(x[..., 0, :]), tuple(map(cupy.asarray, state))
    lstm.step(frame, arguments)
    machine.allocations.clear()
    y, last = lstm.step(frame, arguments)
    assert len(machine.allocations) == 4
    expected = oracle.run_reference(lstm.weights, x, state)
    assert_close((y, last, arguments), (expected[0][..., 0, :], expected[1], state))


@pytest.mark.parametrize(
    ("shape", "state", "message"),
    [
        ((2, 4, 2), None, "x must be"),
        ((3,), None, "x must be"),
        ((2, 4, 3), [(1, 3, 5), (1, 2, 5)], "state's h must be"),
        ((4, 3), [(1, 5), (1, 1, 5)], "state's c must be"),
        ((4, 3), [(1, 5)] * 3, "must be the pair"),
    ],
)
def test_fast_path_declines_invalid_input(cupy, shape, state, message):
    with pytest.raises(pylstm.InputError, match=message):
        load_on_gpu(models.make_model(3, 5))(
            cupy.zeros(shape, "f4"), state and tuple(cupy.zeros(part, "f4") for part in state)
        )


@pytest.mark.parametrize(("engine_name", "options"), [("cudnn", {}), ("cudnn", {"coupled": True}), ("", {})], ids=str)
def test_ragged_plan_is_uploaded_once(machine, force_engine, engine_name, options):
    force_engine(engine_name)
    lstm, plan = load_on_gpu(models.make_model(5, [5, 4], **options)), pylstm.SequencePlan.from_lengths([3, 0, 6])
    lstm(models.random_normal(9, 5), offsets=[0, 3, 3, 9])  # the first use of a kernel runs its check
    first, second = (count_operations(machine, lstm, models.random_normal(9, 5), plan=plan) for _ in range(2))
    assert (first["upload"], first["synchronize"], second["upload"], second["synchronize"]) == (1, 0, 0, 0)


def test_descriptors_are_cached_by_shape(machine):
    lstm = load_on_gpu(models.make_model(3, 5))
    for T in (4, 4, 4, 5, 5):
        lstm(models.random_normal(2, T, 3))
    assert [call.steps for call in machine.calls if call.name == "workspace"] == [4, 5]


def get_allocated_bytes():
    gc.collect()
    return sum(size for size, _ in Memory._live.values())


def test_memory_is_bounded_and_freed_with_model(machine):
    pylstm.sequence.plan._get_cached_dense_plan.cache_clear()  # these keep the uploads of earlier tests
    cupy, before = pylstm.support.cuda.get_cupy(), get_allocated_bytes()
    lstm, plan = load_on_gpu(models.make_model(3, 5)), pylstm.SequencePlan.from_lengths([1, 2])
    lstm(models.random_normal(3, 3), plan=plan)
    loaded = get_allocated_bytes()
    for T in range(1, 30):
        with cupy.cuda.Stream():
            lstm(models.random_normal(2, T, 3))
            lstm(models.random_normal(3, 3), plan=plan)
    assert get_allocated_bytes() == loaded
    del lstm, plan
    assert sum(size for size, _ in Memory._live.values()) == before  # without the garbage collector

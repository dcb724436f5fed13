"""Results are bitwise independent of the parallel strategy, including strategies that the planner never selects."""

import threading

import numpy as np
import pytest

from pylstm.engines.cpu.strategy import CellWorkload, CpuInfo, Schedule, StrategyPlanner
from pylstm.lstm import Recurrent
from pylstm.runtime.state import map_arrays
from tests import models, oracle
from tests.compare import assert_close, assert_identical
from tests.core.test_determinism import TOLERANCE
from tests.native.guard_pages import copy_with_guard_pages

PATCH_LOCK = threading.Lock()
OPTIONS = [{}, {}, {"peepholes": True, "cell_clip": 1}, {"P": 5}, {"P": 90, "proj_clip": 0.5}]
OPTIONS += [{"kind": "gru"}, {"kind": "gru", "gate_clip": 1}, *[{"kind": "gru", "reset_after": False}] * 2]


def create_random_case(rng, options=OPTIONS):
    """Weights, x, a state and a call's other arguments. Half of the models have layers of different widths."""
    I, *widths = (int(rng.choice([1, 7, 29, 49, 70, 150])) + int(rng.integers(4)) for _ in range(rng.integers(2, 6)))
    widths = widths if rng.integers(2) else widths[:1] * len(widths)
    direction = str(rng.choice(["forward", "forward", "reverse", "both"]))
    weights = models.make_model(I, widths, direction=direction, **options[rng.integers(len(options))])
    B, T = int(rng.choice([1, 1, 2, 5, 19])), int(rng.integers(1, 24))
    layouts = [{}, {"lengths": rng.integers(rng.integers(2), T + 1, B)}, {"mask": rng.random((B, T)) < 0.7}]
    layouts += [{"reset": rng.random((B, T)) < 0.15}]
    return weights, models.random_normal(B, T, I), models.random_state(weights, B), layouts[rng.integers(len(layouts))]


def create_random_strategy(rng):
    threads = int(rng.choice([1, 2, 2, 3, 4, 7]))
    return {
        "thread_count": threads,
        "slice_count": int(rng.choice([1, min(2, threads), threads])),
        "max_sequences": int(rng.choice([1, 2, 7, 50])),
        "max_chunk_rows": int(rng.choice([1, 3, 7, 24, 500])),
        "prefetch_threshold_bytes": int(rng.choice([0, 1 << 30])),
        "schedule": int(rng.choice([*Schedule, Schedule.INTERLEAVED])),
        "serial_seconds": 1.0,
    }


def load_with_strategy(weights, precision, fields):
    class Fixed(StrategyPlanner):
        def get_candidates(self, *shape):
            return [super().get_candidates(*shape)[0]._replace(**fields)]

    with PATCH_LOCK, pytest.MonkeyPatch.context() as patch:
        patch.setattr("pylstm.engines.cpu.engine.StrategyPlanner", Fixed)
        return Recurrent.from_weights(weights, precision=precision)


def check_random_strategies(precision, seed, options=OPTIONS):
    rng = np.random.default_rng(seed)
    weights, x, state, layout = create_random_case(rng, options)
    serial_model = Recurrent.from_weights(weights, precision=precision, threads=1)
    expected = serial_model(x, state, **layout)
    assert_close(expected, oracle.run_reference(weights, x, state, **layout), TOLERANCE[precision])
    for at_end in (True, False):
        guarded_x, guarded_state = map_arrays(
            lambda a, at_end=at_end: copy_with_guard_pages(a.astype(serial_model.dtype), at_end), (x, state)
        )
        lstm = load_with_strategy(weights, precision, create_random_strategy(rng))
        assert_identical(lstm(guarded_x, guarded_state, **layout), expected)
        assert_identical(lstm.final(guarded_x, guarded_state, **layout), expected[1])


@pytest.mark.parametrize("seed", range(14))
def test_results_are_bitwise_independent_of_strategy(cpu, precision, seed):
    check_random_strategies(precision, [seed, *(cpu.name + precision).encode()])


@pytest.mark.parametrize("seed", range(3))
def test_rnn_results_are_bitwise_independent_of_strategy(cpu, precision, seed):
    check_random_strategies(precision, [seed, *(cpu.name + precision).encode()], [{"kind": "rnn"}])


@pytest.mark.parametrize("cores", [1, 2, 3, 6, 7, 24, 64, 256])
def test_planner_returns_valid_strategies_for_any_cpu(cores):
    rng = np.random.default_rng(cores)
    for _ in range(60):
        I, H, B, T = np.exp(rng.random(4) * np.log([4000, 4000, 100_000, 100_000])).astype(int).tolist()
        cpu_info = CpuInfo(cores, int(rng.choice([16, 32, 64])), 32 << 10, 256 << int(rng.integers(10, 16)))
        workload = CellWorkload(16 * I * H, 16 * H * H, -(-4 * H // cpu_info.vector_bytes))
        planner = StrategyPlanner((workload,) * int(rng.integers(1, 5)), int(rng.integers(1, 3)), cpu_info)
        for strategy in planner.get_candidates(B, T, int(rng.integers(T + B - 1, B * T + 1))):
            assert (
                1 <= strategy.slice_count <= strategy.thread_count <= cores
                and min(strategy.max_chunk_rows, strategy.max_sequences) >= 1
            )

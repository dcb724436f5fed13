"""The autotuner selects a strategy by timing. These tests simulate the timings of a 64-core machine."""

import numpy as np
import pytest

from pylstm import _cpu
from pylstm.engines.cpu.strategy import CellWorkload, CpuInfo, StrategyPlanner, _CostModel

CPU_INFO = CpuInfo(thread_count=64, vector_bytes=64, l1_bytes=48 << 10, l2_bytes=1 << 20)


def simulate_calls(seconds, calls, autotuner=None, seed=0, noise=0.02):
    """Each call's candidate and time. Sizes vary, 2% of calls are preempted, and a switch causes cache misses."""
    rng, autotuner = np.random.default_rng(seed), autotuner or _cpu.Autotuner(len(seconds))
    chosen, times = np.zeros(calls, int), np.zeros(calls)
    factors = rng.lognormal(0, noise, calls) * np.where(rng.random(calls) < 0.02, 3, 1)
    for call, work in enumerate(rng.uniform(1, 1.3, calls)):
        k = chosen[call] = autotuner.get_candidate_index()
        times[call] = seconds[k] + (min(0.3 * seconds[k], 3e-4) if call and k != chosen[call - 1] else 0)
        autotuner.record_timing(times[call] * work * factors[call], work)
    return chosen, times


@pytest.mark.parametrize("scale", [2e-6, 1e-4, 3e-3, 0.1])
@pytest.mark.parametrize("best", range(6))
def test_converges_to_fastest_candidate(scale, best):
    seconds = scale * np.roll([1, 1.15, 4, 1.3, 2, 1.1], best)
    chosen, times = simulate_calls(seconds, calls := 60_000 if scale < 1e-5 else 6000, seed=best)
    assert np.mean(chosen[calls // 2 :] == best) > 0.94
    assert times[calls // 2 :].mean() < 1.02 * scale


@pytest.mark.parametrize("scale", [1e-3, 0.1])
@pytest.mark.parametrize("rivals", [[1.02] * 5, [1.25] * 5, [3] * 5])
def test_exploration_overhead_is_bounded(scale, rivals):
    """The cumulative overhead is at most six calls, plus 2% of the elapsed time, plus the current trial."""
    _, times = simulate_calls(scale * np.array([1, *rivals]), 5000)
    overhead, calls = np.cumsum(times / scale - 1), np.arange(5000)
    assert (overhead <= 1.3 * (6 + 2.3 * max(rivals)) + 0.022 * calls).all()


def test_first_calls_use_best_estimate():
    assert not simulate_calls([1e-3, 1e-4], 4)[0].any()


@pytest.mark.parametrize("after", [[2e-3, 1.2e-3, 3e-3], [0.7e-3, 0.4e-3, 3e-3]])
def test_retunes_when_timings_drift(after):
    autotuner = _cpu.Autotuner(3)
    assert np.mean(simulate_calls([1e-3, 1.5e-3, 3e-3], 30_000, autotuner)[0] == 0) > 0.99
    assert np.mean(simulate_calls(after, 300, autotuner)[0][100:] == 1) > 0.9


def test_detects_speedup_of_inactive_candidate():
    autotuner = _cpu.Autotuner(2)
    simulate_calls([1e-3, 1.5e-3], 1000, autotuner)
    assert np.mean(simulate_calls([1e-3, 0.5e-3], 6000, autotuner)[0][5000:] == 1) > 0.9


@pytest.mark.parametrize("transfer", [120, 300, 800, 1400])
def test_tuned_strategy_is_near_optimal(transfer):
    """The simulated machine has its own transfer latency, and deviates from the cost model by about 5% per strategy."""
    rng, ratios = np.random.default_rng(transfer), []
    for _ in range(25):
        I, H, B, T = np.exp(rng.uniform(np.log([1, 16, 1, 1]), np.log([1000, 2000, 500, 1000]))).astype(int).tolist()
        layers, D = (
            (CellWorkload(16 * I * H, 16 * H * H, -(-H // 16)),) * int(rng.integers(1, 4)),
            int(rng.integers(1, 3)),
        )
        true_seconds = {
            configuration: (cycles + transfer * transfers) / 3e9 * rng.lognormal(0, 0.05)
            for configuration, (cycles, transfers) in _CostModel(layers, D, CPU_INFO).enumerate_strategies(B, T, B * T)
        }
        candidates = StrategyPlanner(layers, D, CPU_INFO).get_candidates(B, T, B * T)
        _, times = simulate_calls(
            [
                true_seconds[strategy.thread_count, strategy.slice_count, strategy.schedule, strategy.max_chunk_rows]
                for strategy in candidates
            ],
            3000,
        )
        ratios.append(times[2000:].mean() / min(true_seconds.values()))
    assert np.mean(ratios) < 1.04 and max(ratios) < 1.25

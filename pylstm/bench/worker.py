"""The code that runs in a backend's process: create its variants, check their results, and time the fastest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from pylstm.bench import timing
from pylstm.bench.backends import Backend, Variant
from pylstm.bench.case import BenchmarkCase, FlatResult

# One short measurement is noisy, so every variant within this factor of the fastest is timed in all rounds.
MAX_SLOWDOWN = 1.3

_variants: list[Variant] = []  # for the current case


def create_variants(backend: Backend, case: BenchmarkCase, threads: Sequence[int]) -> Iterator[Variant]:
    """Each configuration in which the backend can run the case. Only that backend's library is imported."""
    match backend.library:
        case "pylstm":
            from pylstm.bench.backends.pylstm import create_variants
        case "torch":
            from pylstm.bench.backends.torch import create_variants
        case "onnxruntime":
            from pylstm.bench.backends.onnxruntime import create_variants
        case "openvino":
            from pylstm.bench.backends.openvino import create_variants
    return create_variants(backend, case, threads)


def prepare_variants(
    backend: Backend, case: BenchmarkCase, expected: FlatResult, threads: list[int], tolerance: float, seconds: float
) -> dict[str, Any]:
    """Retain and warm up the fastest correct variants. Return their descriptions, or the reason for skipping."""
    _variants.clear()
    trials = []
    for variant in create_variants(backend, case, threads):
        with variant.enter_context():
            error, state_error = variant.to_result(variant.call()).compute_errors(expected)
            if error <= tolerance and state_error <= 10 * tolerance:  # NaN fails
                trials.append((timing.measure_median(variant.call, seconds / 3), error, variant))
        timing.wait_until_idle()
    if not trials:
        return {"skipped": f"wrong result: the error is {error:.1e} in y and {state_error:.1e} in the state"}
    fastest = min(time for time, _, _ in trials)
    kept = [(error, variant) for time, error, variant in trials if time <= MAX_SLOWDOWN * fastest]
    _variants.extend(variant for _, variant in kept)
    for variant in _variants:
        with variant.enter_context():
            timing.warm_up(variant.call)
        timing.wait_until_idle()
    described = [{"form": variant.name, "threads": variant.threads, "error": error} for error, variant in kept]
    return {"variants": described}


def time_round(seconds: float) -> list[float]:
    """The time of each retained variant. All threads are idle on return."""
    times = []
    for variant in _variants:
        with variant.enter_context():
            times.append(timing.measure_median(variant.call, seconds))
        timing.wait_until_idle()
    return times

"""The benchmark is fair: every backend computes the same result, and an incorrect one is never timed."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.measurement import count_case_flops
from benchmarks.workloads import MAX_FLOPS, WORKLOADS, Workload, create_random_workloads
from pylstm.bench import worker
from pylstm.bench.backends import Backend
from pylstm.bench.case import BenchmarkCase
from pylstm.bench.comparison import find_fastest_peer
from tests import models, oracle

SMALL = [
    Workload("step", "", 5, 6, 1, 3, 1, step=True),
    Workload("stacked step", "", 5, 6, 2, 1, 1, step=True),
    Workload("dense", "", 5, 6, 2, 3, 4),
    Workload("ragged", "", 5, 6, 2, 5, 9, "both", ragged=True),
    Workload("reverse", "", 5, 6, 2, 5, 9, "reverse", ragged=True),
]


@pytest.mark.parametrize("library", ["pylstm", "torch", "onnxruntime", "openvino"])
@pytest.mark.parametrize("workload", SMALL, ids=lambda workload: workload.name)
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_every_variant_matches_expected_result(library, workload, kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    module = pytest.importorskip(library)
    threads = module.get_num_threads() if library == "torch" else 1
    weights = models.make_model(workload.I, workload.H, workload.layers, workload.direction, kind=kind)
    case = BenchmarkCase.create_random(weights, workload.create_lengths(1), np.random.default_rng(1), workload.step)
    for variant in worker.create_variants(Backend(library, reuse=workload.step), case, [threads]):
        with variant.enter_context():
            assert max(variant.to_result(variant.call()).compute_errors(case.compute_expected())) < 1e-5, variant.name


def test_expected_result_matches_oracle():
    case = SMALL[3].create_case(seed=1)
    y = [oracle.run_reference(case.weights, x)[0] for x in np.split(case.x, case.offsets[1:-1])]
    np.testing.assert_allclose(case.compute_expected().y, np.concatenate(y).ravel(), atol=1e-12)


@pytest.mark.parametrize("part", ["y", "h", "c"])
@pytest.mark.parametrize("change", [0.01, np.nan])
def test_incorrect_variant_is_not_timed(part, change):
    case = BenchmarkCase.create_random(models.make_model(3, 4), np.array([2, 5]), np.random.default_rng(0))
    expected = case.compute_expected()
    expected = replace(expected, **{part: getattr(expected, part) + change})
    assert "wrong result" in worker.prepare_variants(Backend("pylstm"), case, expected, [1], 1e-4, 0.001)["skipped"]
    assert worker.time_round(0.001) == []


def test_fastest_peer_excludes_pylstm_and_skipped_peers():
    times = {
        "pylstm": {"peer": False, "seconds": 2.0},
        "slow": {"peer": True, "seconds": 9.0},
        "fast": {"peer": True, "seconds": 5.0},
        "broken": {"peer": True, "skipped": "no"},
    }
    assert find_fastest_peer(times) == "fast" and find_fastest_peer({"pylstm": times["pylstm"]}) is None


def test_random_shapes_are_seeded_bounded_and_varied():
    shapes = create_random_workloads(200, seed=3)
    assert shapes[:20] == create_random_workloads(20, seed=3) != create_random_workloads(20, seed=4)
    assert max(shape.count_flops(3) for shape in shapes) <= MAX_FLOPS
    assert sum(shape.H % 16 == 0 for shape in shapes) < 30
    assert len({(shape.layers, shape.direction, shape.ragged) for shape in shapes}) == 4 * 3 * 2


def test_flop_counts_and_lengths():
    assert WORKLOADS["bulk"].count_flops(0) == 2 * 64 * 50 * 4 * 512 * (512 + 512)
    step, _, dense, *_ = SMALL
    assert (
        count_case_flops(step.create_case(0)) == step.count_flops(0)
        and count_case_flops(dense.create_case(0)) == dense.count_flops(0) - 2 * 3 * 2 * 24 * 6
    )
    lengths = WORKLOADS["events"].create_lengths(0)
    assert lengths.min() >= 1 and lengths.max() == 200 and 50 < np.median(lengths) < 65

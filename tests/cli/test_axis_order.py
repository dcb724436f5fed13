"""`--time-major` and `--batch-major`."""

import re

import numpy as np
import pytest

import pylstm
from pylstm import datasets
from pylstm.bench import worker
from pylstm.bench.backends import Backend
from pylstm.bench.case import BenchmarkCase
from tests import models
from tests.compare import assert_close


@pytest.fixture
def lstm(command):
    """The model in m.npz, a state dict, which does not store the axis order."""
    np.savez("m.npz", **models.make_model(3, 4).export("torch"))
    return pylstm.load("m.npz")


@pytest.mark.parametrize("arrays", [{}, {"lengths": [5, 1, 2, 5, 3]}], ids=["dense", "square with lengths"])
def test_run_error_advice_works(command, lstm, arrays):
    x = np.random.default_rng(0).standard_normal((5, 5, 3))
    np.savez("in.npz", x=x, **arrays)
    status, _, err = command("run", "m.npz", "in.npz", "y.npy")
    assert status == 1 and re.findall(r"--[\w-]+", err) == ["--time-major", "--batch-major"]
    for flag, time_major in {"--time-major": True, "--batch-major": False, "--no-time-major": False}.items():
        assert command("run", "m.npz", "in.npz", "y.npy", "--force", flag).status == 0
        assert_close(np.load("y.npy"), lstm(x, time_major=time_major, **arrays)[0])


@pytest.mark.parametrize(("flags", "time_major"), [([], None), (["--time-major"], True), (["--batch-major"], False)])
def test_convert_stores_the_axis_order_in_a_native_file(command, lstm, flags, time_major):
    assert command("convert", "m.npz", "m.pylstm", *flags).status == 0
    assert pylstm.read("m.pylstm").time_major is time_major
    assert command("convert", "m.npz", "m.pdparams", *flags).status == bool(flags)


def test_flags_are_mutually_exclusive(command):
    assert command("run", "m.npz", "in.npz", "y.npy", "--time-major", "--batch-major").status == 2


@pytest.mark.parametrize("time_major", [None, True])
def test_stored_axis_order_does_not_affect_other_layouts(lstm, time_major):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    weights, rng = pylstm.read("m.npz", time_major=time_major), np.random.default_rng(0)
    x = rng.standard_normal((2, 5, 3))
    expected = lstm(x, time_major=False)[0]
    pq.write_table(pa.table({"x": x.tolist()}), "in.parquet")
    datasets.run(weights, "in.parquet", "out.parquet")
    assert_close(np.float32(pq.read_table("out.parquet")["y"].to_pylist()), expected)
    assert pylstm.verify(weights, lambda x: expected, x, time_major=False)
    case = BenchmarkCase.create_random(weights, np.array([5, 5]), rng)
    (variant,) = worker.create_variants(Backend("pylstm"), case, [1])
    assert max(variant.to_result(variant.call()).compute_errors(case.compute_expected())) < 1e-5

"""The comparison with another build runs that build, on the same model, and rejects a wrong result."""

from pathlib import Path

import pytest

import pylstm
from benchmarks.baseline import Build
from benchmarks.workloads import Workload

CHECKOUT = Path(pylstm.__file__).parents[1]
SMALL = [
    Workload("step", "", 5, 6, 2, 3, 1, step=True),
    Workload("dense", "", 5, 6, 2, 3, 4, "reverse"),
    Workload("ragged", "", 5, 6, 2, 5, 9, "both", ragged=True),
]


def test_a_build_is_checked_against_float64():
    with Build(CHECKOUT) as build:
        for case in (workload.create_case(0) for workload in SMALL):
            build.prepare_case(case, "float32", case.compute_expected().y)
            with pytest.raises(pylstm.Error, match=r"wrong result in int16: the error in y is 1\.0e-01"):
                build.prepare_case(case, "int16", case.compute_expected().y + 0.1)


def test_rejects_directory_without_a_build(tmp_path):
    case = SMALL[0].create_case(0)
    with Build(tmp_path) as build, pytest.raises(pylstm.Error, match=r"must be a built checkout|Is it compiled"):
        build.prepare_case(case, "float32", case.compute_expected().y)

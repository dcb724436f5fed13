"""Files that the real frameworks saved give the numbers that those frameworks computed."""

import subprocess
import sys

import numpy as np
import pytest

import pylstm
from tests.formats.common import CASES, GOLDEN, get_source_path
from tests.process import ROOT


@pytest.mark.parametrize("case", CASES)
def test_golden_case(case):
    for check in CASES[case]["checks"]:
        lstm = pylstm.load(get_source_path(case), **check["load"], assume_defaults=True)
        e = np.load(GOLDEN / case / check["expected"])
        state = tuple(e[f"{part}0"] for part in lstm.weights.kind.state_names if f"{part}0" in e) or None
        gru = lstm.weights.kind == "gru"
        y, final = lstm(e["x"], state and state[0] if gru else state, lengths=e["lengths"])
        results = zip((y, final) if gru else (y, *final), ("y", "h_n", "c_n"), strict=False)
        for actual, key in list(results)[: 3 if "h_n" in e else 1]:
            np.testing.assert_allclose(actual, e[key], rtol=0, atol=1e-5, err_msg=key)


def test_imports_no_framework_and_libraries_lazily():
    script = f"""
import sys, pylstm
pylstm.read({str(get_source_path("torch_basic"))!r})
assert not {{"onnx", "h5py", "pyfive", "msgpack", "safetensors"}} & sys.modules.keys()
for source in {[str(get_source_path(case)) for case in CASES]!r}:
    pylstm.inspect(source)
assert "h5py" not in sys.modules
assert not {{"torch", "keras", "tensorflow", "paddle", "mxnet", "flax", "jax", "onnxruntime"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)

"""Checks pylstm's declarations of ONNX Runtime's C API against the official header, which the wheel omits."""

from tests.deep.tree import BUILD_DIRECTORY, require_programs, run_command
from tests.process import ROOT

PACKAGE = "onnxruntime-cpp=1.24.2=*cpu"  # the latest CPU build on conda-forge


def test_onnxruntime_header():
    require_programs("g++", "micromamba")
    prefix = BUILD_DIRECTORY / "onnxruntime"
    include = prefix / "include/onnxruntime/core/session"
    if not include.exists():
        run_command("micromamba", "create", "--yes", "--quiet", "--no-deps", "-c", "conda-forge", "-p", prefix, PACKAGE)
    run_command("g++", "-std=c++17", "-fsyntax-only", "-isystem", include, ROOT / "tests/deep/onnxruntime_header.cpp")

"""The slow checks of the GPU kernels that need no GPU."""

import os
import subprocess
import sys

from tests.process import ROOT


def run_python(*arguments, **environment):
    subprocess.run([sys.executable, *arguments], cwd=ROOT, env=os.environ | environment, check=True)


def test_kernels_compile_for_each_architecture():
    run_python("tests/gpu/nvidia.py")
    run_python("-m", "tests.gpu.compile_sweep")


def test_kernels_run_the_whole_interface():
    directories = "tests/core", "tests/gradients", "tests/whole"
    options = "-q", "-k", "double", "-W", "error:pylstm's:RuntimeWarning"
    run_python("-m", "pytest", *options, *directories, PYLSTM_GPU_ENGINE="persistent")


def test_kernels_under_address_sanitizer():
    runtime = subprocess.check_output(["c++", "-print-file-name=libasan.so"], text=True).strip()
    environment = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYLSTM_TEST_SANITIZE": "address,undefined"}
    run_python("-m", "tests.gpu.tilings", PYLSTM_TEST_GPU="double", **environment)

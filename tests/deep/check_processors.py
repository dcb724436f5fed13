"""The kernels for processors that this machine may not have, under emulation."""

import shlex

import pytest

from tests.deep import bochs, guest
from tests.deep.tree import (
    GRADIENT_TESTS,
    KERNEL_TESTS,
    PYTEST,
    build_project,
    require_programs,
    run_program,
    run_tests,
)
from tests.process import ROOT

# Emulated arithmetic is slow. These still reach every tile, activation, option and precision.
REDUCED_TESTS = "(every_tile and not 141) or its_range or near_one or propagate_nan or (each_option and not float64)"
REDUCED_TESTS += " or of_strategy or random_splits"
MINIMAL_TESTS = "test_cell_k or of_strategy or random_splits or its_range or (every_tile and 67)"
# NumPy's own AVX2 tanh, which the oracle calls, crashes under QEMU 7.2.
BASELINE_NUMPY = {"OPENBLAS_CORETYPE": "Prescott", "NPY_DISABLE_CPU_FEATURES": "AVX2 FMA3"}


@pytest.mark.parametrize(
    ("model", "isas", "tests"),
    [
        ("Nehalem", ["sse2"], REDUCED_TESTS),  # the oldest that NumPy supports
        ("SandyBridge", ["sse2"], MINIMAL_TESTS),  # AVX alone
        ("Opteron_G5", ["sse2"], MINIMAL_TESTS),  # FMA without AVX2
        # QEMU 7.2 reads the lanes that a masked load disables, and so faults on guarded arrays: those of
        # integer rows, and of gradients.
        ("Haswell", ["avx2", "sse2"], f"({REDUCED_TESTS}) and not (of_strategy and int) and not random_splits"),
    ],
    ids=["nehalem", "sandybridge", "piledriver", "haswell"],
)
def test_older(model, isas, tests):
    tree, python = guest.build_for_guest("amd64"), guest.get_python_command("amd64", f"{model},check=off")
    run_program(tree, "isas", *isas, python=python, **BASELINE_NUMPY)
    run_tests(tree, *KERNEL_TESTS, "-k", f"{isas[0]} and ({tests})", python=python, **BASELINE_NUMPY)


def test_neon():
    tree, python = (
        guest.build_for_guest("arm64"),
        guest.get_python_command("arm64", "cortex-a53"),
    )  # base ARMv8.0
    run_program(tree, "isas", "neon", python=python)
    run_tests(tree, *KERNEL_TESTS, "-k", "neon and not (thread_count or or_chunked or 141)", python=python)
    run_program(tree, "fuzz", python=python)


def test_simde():
    """The same sources, with SIMDe's portable intrinsics in place of the instructions."""
    require_programs("/usr/include/simde/x86/avx512.h")
    tree = build_project("simde", str(ROOT / "tests/deep/simde/compiler"))
    run_program(tree, "isas", "avx512vnni", "avx512", "avxvnni", "avx2", "sse2")
    run_tests(tree, "tests/core", "tests/native", GRADIENT_TESTS, "-k", "avx512 or avxvnni")


@pytest.mark.parametrize(
    ("model", "isas"),
    [
        ("corei7_skylake_x", ["avx512", "avx2", "sse2"]),
        ("tigerlake", ["avx512vnni", "avx512", "avx2", "sse2"]),
    ],
    ids=["skylake", "tigerlake"],
)
def test_bochs(model, isas):
    """The released machine code, selected by the module's own CPUID detection."""
    tree, selection = guest.build_for_guest("amd64"), [*KERNEL_TESTS, "-k", f"{isas[0]} and ({MINIMAL_TESTS})"]
    # This caches Python's bytecode, which saves the slower emulator a minute.
    run_tests(tree, *KERNEL_TESTS, "-k", "test_cell_k and sse2", python=guest.get_python_command("amd64"))
    commands = [["python3", "-m", "tests.deep.programs", "isas", *isas], ["python3", *PYTEST, *selection]]
    bochs.run_shell(model, tree, " && ".join(map(shlex.join, commands)))

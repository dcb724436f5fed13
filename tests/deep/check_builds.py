"""The tests on native builds: with sanitizers, with each compiler, and as packages."""

import sys

from tests.deep.tree import (
    GRADIENT_TESTS,
    build_project,
    get_output,
    require_programs,
    run_command,
    run_program,
    run_tests,
)
from tests.process import ROOT

ENGINE_TESTS = ["tests/core", "tests/native", GRADIENT_TESTS, "--ignore=tests/core/test_docs.py", "-k", "not portable"]
ONNX_OPERATOR = "tests/serving/test_onnx_operator.py"


def get_sanitized_python(sanitizer):
    """Python itself is not instrumented, so the sanitizer and the C++ library that it hooks are loaded first."""
    libraries = [get_output("g++", f"-print-file-name={name}") for name in (f"lib{sanitizer}.so", "libstdc++.so")]
    require_programs(*libraries, "setarch")
    # The sanitizers of older compilers are incompatible with the address randomization of newer kernels.
    return "setarch", "-R", "env", f"LD_PRELOAD={' '.join(libraries)}", sys.executable


def test_asan():
    python = get_sanitized_python("asan")
    tree = build_project(
        "asan", flags="-g1 -fsanitize=address,undefined -fno-sanitize-recover=all -Wno-maybe-uninitialized"
    )
    settings = {"ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    run_tests(tree, *ENGINE_TESTS, python=python, **settings)
    run_program(tree, "strategies", 400, python=python, **settings)
    run_program(tree, "gradients", 200, python=python, **settings)
    run_program(tree, "fuzz", python=python, **settings)
    run_tests(tree, ONNX_OPERATOR, python=python, **settings)


def test_tsan():
    python, tree = get_sanitized_python("tsan"), build_project("tsan", flags="-g1 -fsanitize=thread")
    settings = {"TSAN_OPTIONS": "halt_on_error=1 suppressions=tests/deep/tsan.supp", "OPENBLAS_NUM_THREADS": 1}
    run_program(tree, "strategies", 400, python=python, **settings)
    run_program(tree, "gradients", 200, python=python, **settings)
    shared_models = "tests/native/test_threads.py", GRADIENT_TESTS, "-k", "(share or concurrent) and not sse2"
    run_tests(tree, *shared_models, python=python, **settings)
    # ONNX Runtime is not instrumented, so the synchronization of its parallel mode would look like a race.
    settings["TSAN_OPTIONS"] = f"{settings['TSAN_OPTIONS']} ignore_noninstrumented_modules=1"
    run_tests(tree, ONNX_OPERATOR, "-k", "concurrent_runs and SEQUENTIAL", python=python, **settings)


def check_compiler(compiler):
    tree = build_project(compiler, compiler)
    print(get_output(compiler, "--version").splitlines()[0])
    run_tests(tree, *ENGINE_TESTS)


def test_gcc():
    check_compiler("g++")


def test_clang():
    check_compiler("clang++")


def test_packages():
    run_command(ROOT / "scripts/package_check")

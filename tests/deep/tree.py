"""Copies of the project under build/deep, each with its own compiler and flags, for `scripts/deep_check`."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.process import ROOT

BUILD_DIRECTORY = ROOT / "build" / "deep"
SOURCES = ["pylstm", "cpp", "tests", "setup.py", "pyproject.toml", "README.md", "LICENSE"]
# Only Python's own output is captured, so that a sanitizer's report survives the abort that follows it.
PYTEST = ["-m", "pytest", "-q", "-rfE", "--tb=short", "--capture=sys", "--color=no", "-p", "no:cacheprovider"]
GRADIENT_TESTS = "tests/gradients/test_cpu.py"
# The tests of the kernels' results. They start no other process, so they also run under an emulator.
KERNEL_TESTS = [
    *(f"tests/core/test_{name}.py" for name in ("known_values", "determinism", "numerics", "options", "quantised")),
    *(f"tests/core/test_{name}.py" for name in ("step", "affine", "small_cells", "simple_rnn")),
    "tests/native/test_strategies.py",
    GRADIENT_TESTS,
]


def require_programs(*programs):
    missing = [program for program in programs if not shutil.which(program) and not os.path.exists(program)]
    if missing:
        pytest.skip(f"NOT RUN: {', '.join(missing)} is missing. See `scripts/deep_check --help`.")


def run_command(*command, cwd=None, **environment):
    """Run a command with its output shown, and fail unless it succeeds."""
    merged = {**os.environ, "PYTHONPATH": "", **{name: str(value) for name, value in environment.items()}}
    subprocess.run(list(map(str, command)), cwd=cwd, env=merged, check=True)


def get_output(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout.strip()


def build_project(name, compiler="g++", flags="", python=(sys.executable,)):
    """A fresh copy with its native modules built in place. A warning fails the build."""
    require_programs(compiler)
    tree = BUILD_DIRECTORY / name
    shutil.rmtree(tree, ignore_errors=True)
    tree.mkdir(parents=True)
    for source in SOURCES:
        if (ROOT / source).is_dir():
            shutil.copytree(ROOT / source, tree / source, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        elif (ROOT / source).exists():
            shutil.copy(ROOT / source, tree)
    settings = {"CC": compiler, "CXX": compiler, "LDSHARED": f"{compiler} -shared", "LDFLAGS": flags}
    settings |= {"LDCXXSHARED": settings["LDSHARED"], "CFLAGS": f"-Werror {flags}", "CXXFLAGS": f"-Werror {flags}"}
    run_command(*python, "setup.py", "-q", "build_ext", "--inplace", cwd=tree, **settings)
    return tree


def run_tests(tree, *selection, python=(sys.executable,), **environment):
    run_command(*python, *PYTEST, *selection, cwd=tree, **environment)


def run_program(tree, *arguments, python=(sys.executable,), **environment):
    """One of the functions of `tests.deep.programs`."""
    run_command(*python, "-m", "tests.deep.programs", *arguments, cwd=tree, **environment)

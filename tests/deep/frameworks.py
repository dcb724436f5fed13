"""Environments with the frameworks that the tests do not install. Each is created once, in the user's cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deep.tree import run_command
from tests.process import ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "pylstm"
READER_DEPENDENCIES = ["ml_dtypes", "pyfive", "google-crc32c", "safetensors", "joblib"]
CURRENT_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# The packages of each environment, and its Python version. Under an older Python, pylstm's native modules are absent.
# TensorFlow 2.22 fails to import with NumPy 2.6.
ENVIRONMENTS = {
    "tensorflow": (["tensorflow-cpu", "numpy<2.6", "keras", "tf-keras", "tf2onnx", "onnxruntime"], CURRENT_PYTHON),
    "tensorflow216": (["tensorflow-cpu==2.16.2", "keras==3.3.3", "tf-keras==2.16.0"], "3.12"),
}


def find_python(version):
    command = ["bash", "-c", f"source scripts/environment.sh && find_python {version}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode:
        pytest.skip(f"NOT RUN: {result.stderr.strip()}")
    return result.stdout.strip()


def get_interpreter(name):
    """The interpreter of an environment, which is installed on first use."""
    packages, version = ENVIRONMENTS[name]
    directory, requirements = CACHE / f"{name}-python{version}", [*packages, *READER_DEPENDENCIES]
    marker, interpreter = directory / "installed", directory / "bin" / "python"
    if not marker.exists() or marker.read_text().split() != requirements:
        run_command(find_python(version), "-m", "venv", directory)
        run_command(interpreter, "-m", "pip", "install", "--quiet", "--no-compile", *requirements)
        marker.write_text(" ".join(requirements))
    return interpreter


def run_module(name, module, *arguments):
    """Run one of the project's modules in an environment, where it imports this checkout of pylstm."""
    run_command(
        get_interpreter(name), "-m", module, *arguments, cwd=ROOT, TF_CPP_MIN_LOG_LEVEL=3, KERAS_BACKEND="tensorflow"
    )

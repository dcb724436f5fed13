"""Programs written with real libraries give the same results after `accelerate` or `enable`."""

import json
import sys

import pytest

from tests.deep.frameworks import CACHE
from tests.deep.tree import get_output, run_command
from tests.process import ROOT

PACKAGES = ["lightning", "darts[torch]", "sb3-contrib", "opacus", "captum", "speechbrain", "ptflops"]
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--quiet"]


@pytest.fixture(scope="module")
def library_directory():
    """A directory with what the test environment lacks, so that torch is not installed a second time."""
    directory = CACHE / f"torch-libraries-{sys.implementation.cache_tag}"
    marker = directory / "installed"
    if not marker.exists() or marker.read_text() != " ".join(PACKAGES):
        missing = json.loads(get_output(*PIP_INSTALL, "--dry-run", "--report", "-", *PACKAGES))["install"]
        requirements = ["{name}=={version}".format_map(package["metadata"]) for package in missing]
        run_command(*PIP_INSTALL, "--no-deps", "--no-compile", "--upgrade", "--target", directory, *requirements)
        marker.write_text(" ".join(PACKAGES))
    return directory


@pytest.mark.parametrize("name", ["lightning", "darts", "sb3_contrib", "opacus", "captum", "speechbrain", "ptflops"])
def test_torch_libraries(name, library_directory, tmp_path):
    run_command(
        sys.executable, "-m", "tests.deep.torch_programs", name, cwd=tmp_path, PYTHONPATH=f"{ROOT}:{library_directory}"
    )

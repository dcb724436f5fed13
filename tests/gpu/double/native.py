"""Compiles the doubles' C++, once for each distinct source."""

import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from tests.gpu.nvidia import CACHE

DIRECTORY = Path(__file__).parent
COMPILER = shlex.split(os.environ.get("CXX", "c++"))


def build_shared_library(source, *flags):
    """Return the path of a library built from `source`, which may include the files of this directory."""
    flags = (
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-pthread",
        "-fno-strict-aliasing",
        "-Wall",
        "-Wno-unknown-pragmas",
        *flags,
    )
    headers = [path.read_text() for path in sorted(DIRECTORY.glob("*.h"))]
    target = CACHE / "doubles" / f"{hashlib.sha256(repr((COMPILER, flags, headers, source)).encode()).hexdigest()}.so"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as staging:
            output_path = Path(staging, target.name)
            command = [*COMPILER, *flags, f"-I{DIRECTORY}", "-x", "c++", "-", "-o", output_path]
            environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
            subprocess.run(command, input=source, text=True, check=True, env=environment)
            output_path.replace(target)
    return str(target)

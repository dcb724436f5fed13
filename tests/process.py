"""Runs a test's body in a subprocess, to isolate crashes, hangs and process-wide limits from other tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SANITIZED = "san.so" in os.environ.get("LD_PRELOAD", "")

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
unsanitized = pytest.mark.skipif(SANITIZED, reason="a sanitizer has its own allocator")


def build_command(function, *arguments):
    """The command that calls a module-level function and prints its result as JSON."""
    call = f"{function.__name__}(*{arguments!r})"
    return [sys.executable, "-c", f"import json, {function.__module__} as m; print(json.dumps(m.{call}))"]


def run_isolated(function, *arguments, environment=None, timeout=300):
    """The function's result in a fresh interpreter. In `environment`, None removes a variable."""
    merged = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **(environment or {})}
    completed = subprocess.run(
        build_command(function, *arguments),
        env={name: value for name, value in merged.items() if value is not None},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert completed.returncode == 0, (
        f"exit status {completed.returncode}\n{completed.stdout[-2000:]}\n{completed.stderr}"
    )
    return json.loads(completed.stdout.splitlines()[-1])


def read_process_status(field):
    """A number from /proc/self/status. Sizes, such as VmRSS and its peak VmHWM, are in bytes."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    number, *unit = fields[field].split()
    return int(number) * (1024 if unit else 1)

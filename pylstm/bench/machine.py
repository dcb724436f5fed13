"""The processor, its core count, and the versions of the installed libraries."""

from __future__ import annotations

import os
import platform
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import pylstm
from pylstm.bench.backends import PEERS


def get_core_count() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_thread_counts(max_threads: int | None = None) -> list[int]:
    """The thread counts to try: `max_threads` (default: all cores) and the powers of two below it."""
    max_threads = max_threads or get_core_count()
    return sorted({max_threads, *(2**k for k in range(max_threads.bit_length()))})


def get_processor_name() -> str:
    """The CPU name, with the family and model, because a hypervisor may shorten the name."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" in fields and "cpu family" in fields:
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.processor() or platform.machine()


def get_versions() -> dict[str, str]:
    """The versions of pylstm, Python, NumPy and each installed peer."""
    versions = {"pylstm": pylstm.__version__, "Python": platform.python_version(), "NumPy": metadata.version("numpy")}
    return versions | {title: _get_version(library) for library, title in PEERS.items() if find_spec(library)}


def _get_version(library: str) -> str:
    """A distribution may have another name than its package, as onnxruntime-gpu does."""
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return import_module(library).__version__

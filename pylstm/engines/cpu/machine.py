"""Detects the CPU's instruction sets, core count and cache sizes."""

import math
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pylstm import _cpu
from pylstm.errors import DeviceError

ELEMENT_TYPES = ("float32", "float64", "int16", "int8")  # in the order of the native module
_SYSFS_CPU_DIRECTORY = Path("/sys/devices/system/cpu")


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    panel_vectors: int  # the width of a panel of packed weights, in vectors
    pairs_saturate: bool  # the int8 kernel adds adjacent products in saturating 16-bit arithmetic
    supports_residual: bool  # it has the faster int8 kernel that `residual` describes


def get_supported_isas() -> list[str]:
    """The instruction sets that this CPU supports, fastest first."""
    return list(_cpu.get_instruction_sets())


def get_instruction_set() -> InstructionSet:
    """The instruction set that PYLSTM_ISA names, or else the fastest supported one."""
    supported = _cpu.get_instruction_sets()
    name = os.environ.get("PYLSTM_ISA") or next(iter(supported))
    if name not in supported:
        raise DeviceError(f"PYLSTM_ISA is {name!r}, but this CPU supports only {', '.join(supported)}.")
    return InstructionSet(name, *supported[name])


def get_default_thread_count() -> int:
    """The number of physical cores available to this process, limited by its cgroup quota and OMP_NUM_THREADS."""
    limits = [
        len(
            {
                _read_text_or_empty(_SYSFS_CPU_DIRECTORY / f"cpu{cpu}/topology/thread_siblings_list") or cpu
                for cpu in _get_allowed_cpus()
            }
        )
    ]
    limits += [max(1, math.floor(cores)) for cores in read_cgroup_quotas()]
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested):
        limits.append(int(requested))
    return min(*limits, _cpu.MAX_THREADS)


def resolve_thread_count(threads: int | None) -> int:
    """The maximum number of threads per call, for the argument `threads`."""
    return min(int(threads or get_default_thread_count()), _cpu.MAX_THREADS)


def read_cgroup_quotas(root: Path = Path("/")) -> Iterator[float]:
    """The CPU quotas, in cores, of this process's cgroup and of its ancestors."""
    for line in _read_text_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for level in (Path(group), *Path(group).parents):
            directory = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # version 1, or 2
            fields = " ".join(_read_text_or_empty(directory / name) for name in files).split()
            if len(fields) == 2 and fields[0].isdecimal():
                yield int(fields[0]) / int(fields[1])


@cache
def get_cache_bytes(level: int) -> int:
    """The size of a core's L1 data cache or L2 cache, or a conservative default if sysfs does not report it."""
    for directory in (_SYSFS_CPU_DIRECTORY / f"cpu{min(_get_allowed_cpus())}/cache").glob("index*"):
        size = _read_text_or_empty(directory / "size")
        if (
            _read_text_or_empty(directory / "level") == str(level)
            and _read_text_or_empty(directory / "type") != "Instruction"
            and size.endswith("K")
        ):
            return int(size[:-1]) << 10
    return 32 << 10 if level == 1 else 512 << 10


def measure_peak_flops(precision: str = "float32", threads: int | None = None) -> float:
    """Measure the peak multiply-add throughput of the kernel with no memory access, in operations per second."""
    isa, thread_count = get_instruction_set().name, threads or get_default_thread_count()
    barrier = threading.Barrier(thread_count)

    def measure_rate(_: int) -> float:
        rates = []
        for _ in range(9):
            barrier.wait()
            start = time.perf_counter()
            rates.append(
                _cpu.run_peak_loop(isa, ELEMENT_TYPES.index(precision), 1 << 23) / (time.perf_counter() - start)
            )
        return sorted(rates)[-2]

    with ThreadPoolExecutor(thread_count) as pool:
        return sum(pool.map(measure_rate, range(thread_count)))


def _get_allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
